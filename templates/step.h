// Each block's own copy of what the current step is to do.
#pragma once

#include "abi.h"
#include "config.h"

namespace kog {

struct alignas(16) Token {
  Sequence sequence;
  TokenSlot slot;
};

struct CurrentStep {
  StepRange range;
  u32 count;  // of its tokens
  Token tokens[STEP_TOKENS];
  // For each token's copy of the channels, the steps that have written it, modulo 4. From SAMPLED_SHIFT on, the same
  // for the channels that only a step that samples writes.
  u32 writes[STEP_TOKENS];
};

}  // namespace kog
