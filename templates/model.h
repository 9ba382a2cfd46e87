// All that a phase may call, and what a model's generated code defines in return.
#pragma once

#include "attention.h"
#include "carry.h"
#include "dispatch.h"
#include "lanes.h"
#include "matmul.h"
#include "phases.h"
#include "receive.h"
#include "sample.h"
#include "search.h"
#include "state.h"
#include "top_rows.h"
#include "windows.h"

namespace kog {

KOG_DEVICE const Stream& stream_of(u32 block, bool drafting);

// For each program. `run_some` tries each kind of phase once. `logits_of` starts a step's last phase, for the token
// whose turn it is.
KOG_DEVICE void run_some(Phases<Decode>& phases);
KOG_DEVICE Logits logits_of(Decode, Block& b);
KOG_DEVICE void run_some(Phases<MultiToken>& phases);
KOG_DEVICE Logits logits_of(MultiToken, Block& b);
KOG_DEVICE void run_some(Phases<DraftDecode>& phases);
KOG_DEVICE Logits logits_of(DraftDecode, Block& b);
KOG_DEVICE void run_some(Phases<DraftMultiToken>& phases);
KOG_DEVICE Logits logits_of(DraftMultiToken, Block& b);

}  // namespace kog
