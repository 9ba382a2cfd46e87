// The product that templates/gpu/attention.h asks for, on MFMA.
#pragma once

#include "tile.h"

namespace kog {

// Lane 16 q + n has line n and quarter q.
KOG_DEVICE u32 line_of(u32 lane) { return lane % 16; }
KOG_DEVICE u32 quarter_of(u32 lane) { return lane / 16; }
template <class Op>
KOG_DEVICE float across_quarters(float x) {
  return across_groups<Op, 16>(x);
}

// The terms are operand B, the high ones and then the low ones.
struct Products {
  static constexpr int PAIR_WORDS = 1, TERM_WORDS = 2;
  Floats4 sums[2] = {};

  KOG_DEVICE void add(const Quad& terms, u32 first, u32 second) {
    KOG_UNROLL for (int i = 0; i < 2; ++i) sums[i] = mfma_f16(u64(second) << 32 | first, half_of(terms, i), sums[i]);
  }
  KOG_DEVICE float operator[](int i) const { return fused(high_unit(f16()), sums[0][i], sums[1][i]); }
};

}  // namespace kog
