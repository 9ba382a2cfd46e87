// E4M3 codes, with an fp32 scale. Shifted right by one under its sign, a code is the half of 2^-8 times its value,
// subnormals included.
#pragma once

#include "formats/scaled.h"

namespace kog {

#ifdef KOG_CPU
// A vector of floats has two columns from each of four lanes of the codes.
struct Fp8Products {
  using Vector = Floats;
  static constexpr bool HAS_VNNI_FORM = false;
  static constexpr int PARTS = 8;

  static KOG_DEVICE void prepare(float* x, int columns) {
    for (; columns > 0; columns -= 64, x += 64) {
      Floats own[8];
      load_by_lane(x, own);
      KOG_UNROLL for (int part = 0; part < PARTS; ++part) {
        const auto half = [&](Floats each) {
          return part % 2 ? shuffled<4, 4, 5, 5, 6, 6, 7, 7>(each) : shuffled<0, 0, 1, 1, 2, 2, 3, 3>(each);
        };
        const int c = part / 4 * 4 + part / 2 % 2;
        store_floats(x + 8 * part, Ints{0, 1, 0, 1, 0, 1, 0, 1} ? half(own[c + 2]) : half(own[c]));
      }
    }
  }

  static KOG_DEVICE Floats get(const char* k_tile, int part) {
    const Shorts pairs = read_as<Shorts>(k_tile + part / 4 * 32);
    const Shorts halves = (part / 2 % 2 ? pairs : pairs << 8) >> 1 & short(0xbf80);
    return load_halves((const char*)&halves + part % 2 * 16);
  }
  static KOG_DEVICE Floats units(const float*) { return splat(256); }
  static KOG_DEVICE Floats by_lane(Floats factors) { return shuffled<0, 0, 1, 1, 4, 4, 5, 5>(factors); }

  template <bool>
  static KOG_DEVICE Floats multiply(const Floats (&w)[PARTS], const float* x) {
    Floats sums = w[0] * load_floats(x);
#ifdef KOG_AVX2
    asm("" : "+x"(sums));  // or either of the first two products might be the one that is fused
#endif
    KOG_UNROLL for (int part = 1; part < PARTS; ++part) sums += w[part] * load_floats(x + 8 * part);
    return sums;
  }
};
#endif

struct E4M3 {
  static constexpr int BITS = 8;
  template <class T>
  static KOG_DEVICE auto value(T code) {
    return 256 * half_to_float((code << 7 & 0x3f80) | code >> 7 << 15);
  }

#ifdef KOG_CPU
  using Products = Fp8Products;
#endif
#ifdef KOG_NVIDIA
  static constexpr int PAIRS = 2;
  static constexpr float FACTOR = 1;
  static constexpr KOG_DEVICE u32 place(u32 c) { return c; }
  static KOG_DEVICE void decode(u32 word, u32 (&pairs)[2]) { fp8_to_halves(word, pairs); }
#endif
#ifdef KOG_AMD
  // This is the checkpoints' E4M3 on every chip: gfx942's own conversions read FNUZ, in which each value is half, and
  // -0 is NaN.
  static constexpr int PAIRS = 2;
  static constexpr float FACTOR = 0x1p8f;
  static constexpr KOG_DEVICE u32 place(u32 c) { return c / 4 * 4 + c % 2 * 2 + c % 4 / 2; }
  static KOG_DEVICE void decode(u32 word, u32 (&pairs)[2]) {
    pairs[0] = halve_shorts(word << 8) & 0xbf80bf80, pairs[1] = halve_shorts(word) & 0xbf80bf80;
  }
#endif
};

struct FP8 : Scaled<E4M3, u32> {
  template <class T>
  static KOG_DEVICE auto factor(T scale, T, int) {
    return from_bits(scale);
  }
};

}  // namespace kog
