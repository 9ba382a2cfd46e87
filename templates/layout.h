// How weights are stored. Each quantised format has a header of its own, in formats/.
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

KOG_DEVICE float to_float(bf16 x) { return from_bits(u32(x.bits) << 16); }
KOG_DEVICE float to_float(f16 x) { return half_to_float(x.bits); }
KOG_DEVICE float to_float(f32 x) { return x; }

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
