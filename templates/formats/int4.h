// INT4: a code less 8, with a bf16 scale.
#pragma once

#include "config.h"
#ifdef KOG_CPU
#include "nibbles.h"
#else
#include "quantised_tile.h"
#endif

namespace kog {

struct int4 {
  using Scale = u16;
  static constexpr int BITS = 4, SCALE_SHIFT = 16;  // which makes a scale a float's bits
};

KOG_DEVICE float scale_of(int4, u32 bits) { return from_bits(bits << int4::SCALE_SHIFT); }

#ifdef KOG_CPU
KOG_DEVICE float value_of(int4, u32 code) { return float(int(code) - 8); }
KOG_DEVICE Chars table_of(int4) {
  return KOG_TWICE(char(-8), char(-7), char(-6), char(-5), char(-4), char(-3), char(-2), char(-1), 0, 1, 2, 3, 4, 5, 6,
                   7);
}
KOG_DEVICE float unit_of(int4) { return 1; }

template <bool ALONE>
struct Tile<int4, 32, ALONE> : NibbleTile<int4, ALONE> {
  using NibbleTile<int4, ALONE>::NibbleTile;
};
#else
// In the mantissa of 1024, a low nibble counts in ones and a high one in sixteens.
template <>
struct Decoder<int4> : Nibbles {
  static constexpr float FACTOR = 1;
  static KOG_DEVICE void decode(u32 word, u32 (&pairs)[4]) {
    constexpr u32 BASE = 0x64006400, ONE = 0x3c003c00, SIXTEENTH = 0x2c002c00, MINUS_1032 = 0xe408e408,
                  MINUS_72 = 0xd480d480;
    KOG_UNROLL for (int i = 0; i < 4; i += 2, word >>= 8) {
      pairs[i] = fma_halves(blend(0x000f000f, word, BASE), ONE, MINUS_1032);
      pairs[i + 1] = fma_halves(blend(0x00f000f0, word, BASE), SIXTEENTH, MINUS_72);
    }
  }
};
#endif

}  // namespace kog
