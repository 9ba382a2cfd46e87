// MXFP4: E2M1 codes, with a power of two for a scale.
#pragma once

#include "config.h"
#ifdef KOG_CPU
#include "nibbles.h"
#else
#include "quantised_tile.h"
#endif

namespace kog {

struct mxfp4 {
  using Scale = unsigned char;
  static constexpr int BITS = 4, SCALE_SHIFT = 23;  // which makes a scale a float's bits
};

// 2^-127, which is no normal float, counts as 0.
KOG_DEVICE float scale_of(mxfp4, u32 bits) { return from_bits(bits << mxfp4::SCALE_SHIFT); }

#ifdef KOG_CPU
KOG_DEVICE float value_of(mxfp4, u32 code) {
  const int rest = code & 7;
  return from_bits((rest < 2 ? to_bits(float(rest) * 0.5f) : (rest << 22) + (126 << 23)) | code >> 3 << 31);
}
KOG_DEVICE Chars table_of(mxfp4) {
  return KOG_TWICE(0, 1, 2, 3, 4, 6, 8, 12, 0, char(-1), char(-2), char(-3), char(-4), char(-6), char(-8), char(-12));
}
KOG_DEVICE float unit_of(mxfp4) { return 0.5f; }

template <bool ALONE>
struct Tile<mxfp4, 32, ALONE> : NibbleTile<mxfp4, ALONE> {
  using NibbleTile<mxfp4, ALONE>::NibbleTile;
};
#else
// Under its sign, a code is the last two bits of a half's exponent and the first of its mantissa. 0.5 is a subnormal.
template <>
struct Decoder<mxfp4> : Nibbles {
  static constexpr float FACTOR = 0x1p14f;
  static KOG_DEVICE void decode(u32 word, u32 (&pairs)[4]) {
    constexpr u32 SIGNS = 0x80808080, KEPT = 0x8e008e00;
    const u32 low = blend(SIGNS, word << 4, word << 1), high = blend(SIGNS, word, word >> 3);
    pairs[0] = low << 8 & KEPT, pairs[1] = high << 8 & KEPT, pairs[2] = low & KEPT, pairs[3] = high & KEPT;
  }
};
#endif

}  // namespace kog
