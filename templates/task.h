// A block's share of a phase.
#pragma once

#include "base.h"

namespace kog {

struct Rows {
  int begin, count, base;  // `base` of this block's rows come before `begin`
};

template <int ROW_SETS>
struct Task {
  u32 item;  // the flat index over the phase's task axes
  Rows rows[ROW_SETS];
};

}  // namespace kog
