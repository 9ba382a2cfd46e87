// A block's share of a phase.
#pragma once

#include "base.h"

namespace kog {

struct Rows {
  int begin, count, base;  // `base` of this block's rows come before `begin`
};

// A table of these starts with each block's first.
constexpr u32 NO_TASK = ~0u;
template <int ROW_SETS>
struct alignas(16) Task {
  u32 item;  // the flat index over the phase's task axes, or NO_TASK
  Rows rows[ROW_SETS];
  u32 number;  // among the phase's tasks
  u32 next;    // where the block's next task is in the table, or NO_TASK
};

}  // namespace kog
