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
};

}  // namespace kog
