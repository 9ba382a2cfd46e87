// All that a phase may call, and what a model's generated code defines in return.
#pragma once

#include "attention.h"
#include "lanes.h"
#include "matvec.h"
#include "receive.h"
#include "sample.h"
#include "search.h"
#include "state.h"
#include "top_rows.h"
#include "wide_matvec.h"

namespace kog {

KOG_DEVICE const Stream& stream_of(u32 block);
KOG_DEVICE void run_phase(Block& b, int phase);
KOG_DEVICE Choice sample(Block& b);  // a step's last phase

KOG_DEVICE void run_wide_phase(Block& b, int phase);
KOG_DEVICE bool end_wide_step(Block& b);  // true if the kernel is to stop

}  // namespace kog
