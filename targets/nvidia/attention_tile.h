// The product that templates/gpu/attention.h asks for, on mma.sync.
#pragma once

#include "tile.h"

namespace kog {

// Lane 4 n + q has line n and quarter q.
KOG_DEVICE u32 line_of(u32 lane) { return lane / 4; }
KOG_DEVICE u32 quarter_of(u32 lane) { return lane % 4; }
template <class Op>
KOG_DEVICE float across_quarters(float x) {
  return across_lanes<Op, 4>(x);
}

// The terms are operand A, whose rows from 8 on are the low terms.
struct Products {
  static constexpr int PAIR_WORDS = 2, TERM_WORDS = 1;
  float sums[4] = {};

  KOG_DEVICE void add(const Quad& terms, u32 first, u32 second) { mma_f16(sums, terms, first, second); }
  KOG_DEVICE float operator[](int i) const { return fused(high_unit(f16()), sums[i], sums[i + 2]); }
};

}  // namespace kog
