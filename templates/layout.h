// How weights are stored. Quantised formats have headers of their own, in formats/.
#pragma once

#include "base.h"

namespace kog {

struct bf16 {
  u16 bits;
};
struct f16 {
  u16 bits;
};
using f32 = float;
using u8 = unsigned char;

KOG_DEVICE float to_float(bf16 x) { return from_bits(u32(x.bits) << 16); }
KOG_DEVICE float to_float(f16 x) { return half_to_float(x.bits); }
KOG_DEVICE float to_float(f32 x) { return x; }

KOG_DEVICE float whole_to_float(u32 bits) { return float(int(bits)); }
KOG_DEVICE float half_in(u32 halves, int which) { return half_to_float(u16(halves >> 16 * which)); }

constexpr int QUARTER = 32;  // columns of a quantised row that are kept together

// Where a column's fifth bit, and any sixth, lie in the words that follow its quarter's low bits.
template <int BITS>
constexpr KOG_DEVICE u32 high_bit(u32 column) {
  return column % 8 / 2 * 8 + column / 8 * (BITS - 4) + column % 2 * (BITS == 5 ? 4 : 32);
}

// A GPU multiplies by an activation as two 16-bit terms, high_unit * high + low. In fp16 that reaches 6.7e7, and the
// low term still holds the smallest values.
template <class Format>
constexpr KOG_DEVICE float high_unit(Format) {
  return 1;
}
constexpr KOG_DEVICE float high_unit(f16) { return 1024; }

// See kogc/abi/layout.py, which packs by the same numbers. Only matrices that a route picks are given SLOTS.
template <class Format, int COLUMNS_, int PADDED_, int PANEL_, int K_TILE_, int SCALED_ = 0, int SLOTS_ = 0,
          int GROUP_ = 1>
struct Layout {
  using Element = Format;
  static constexpr bool ROUTED = SLOTS_ > 0;
  static constexpr int COLUMNS = COLUMNS_, PADDED = PADDED_, PANEL = PANEL_, K_TILE = K_TILE_, SCALED = SCALED_;
  static constexpr int SLOTS = ROUTED ? SLOTS_ : 1, GROUP = GROUP_;
};

}  // namespace kog
