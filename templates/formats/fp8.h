// FP8: E4M3 codes, with an fp32 scale.
#pragma once

#include "config.h"
#ifdef KOG_CPU
#include "tile.h"
#else
#include "quantised_tile.h"
#endif

namespace kog {

struct fp8 {
  using Scale = u32;  // a float's bits
  static constexpr int BITS = 8;
};

KOG_DEVICE float scale_of(fp8, u32 bits) { return from_bits(bits); }

#ifdef KOG_NVIDIA
template <>
struct Decoder<fp8> {
  static constexpr int PAIRS = 2;
  static constexpr float FACTOR = 1;
  static constexpr KOG_DEVICE u32 place(u32 c) { return c; }
  static KOG_DEVICE void decode(u32 word, u32 (&pairs)[2]) { fp8_to_halves(word, pairs); }
};
#endif

#ifdef KOG_AMD
// Shifted right by one under its sign, a code is the half of 2^-8 times its value, subnormals included. This is the
// checkpoints' E4M3 on every chip: gfx942's own conversions read FNUZ, in which each value is half, and -0 is NaN.
template <>
struct Decoder<fp8> {
  static constexpr int PAIRS = 2;
  static constexpr float FACTOR = 0x1p8f;
  static constexpr KOG_DEVICE u32 place(u32 c) { return c / 4 * 4 + c % 2 * 2 + c % 4 / 2; }
  static KOG_DEVICE void decode(u32 word, u32 (&pairs)[2]) {
    pairs[0] = halve_shorts(word << 8) & 0xbf80bf80, pairs[1] = halve_shorts(word) & 0xbf80bf80;
  }
};
#endif

#ifdef KOG_CPU
KOG_DEVICE float value_of(fp8, u32 code) {
  const int rest = code & 127;
  return from_bits((rest < 8 ? to_bits(float(rest) * 0x1p-9f) : (rest << 20) + (120 << 23)) | code >> 7 << 31);
}

template <int SCALED, bool ALONE>
struct Tile<fp8, SCALED, ALONE> : TileCodes<32> {
  using Vector = Floats;
  static constexpr int K_TILE = 32, PARTS = 4, MEMBERS = 3;

  static KOG_DEVICE void prepare(float* x, int columns) {
    for (float* part = x; part < x + columns; part += 32) {  // even columns, then odd ones
      const Floats a = load_floats(part), b = load_floats(part + 8), c = load_floats(part + 16),
                   d = load_floats(part + 24);
      store_floats(part, evens(a, b) * 256), store_floats(part + 8, evens(c, d) * 256);
      store_floats(part + 16, odds(a, b) * 256), store_floats(part + 24, odds(c, d) * 256);
    }
  }

  KOG_DEVICE Tile(Substreams& w, int columns, const float*) : TileCodes(w, columns / SCALED * 4, columns / K_TILE) {}

  // Shifted right by one under its sign, a code is the half of 2^-8 times its value, subnormals included.
  KOG_DEVICE void get(Floats& found, u64 k_tile, int r, int part) const {
    const Shorts pairs = read_as<Shorts>(codes_of(k_tile, r));
    const Shorts halves = (part < 2 ? pairs << 8 : pairs) >> 1 & short(0xbf80);
    found = load_halves((const char*)&halves + part % 2 * 16);
  }

  template <int T, class Weights>
  KOG_DEVICE void multiply(Weights& weights, const float* const (&x)[T], int columns, Floats (&sums)[T][4]) const {
    KOG_UNROLL for (int i = 0; i < 4 * T; ++i) sums[i / 4][i % 4] = Floats{};
    for (u64 group = 0; group < u32(columns) / SCALED; ++group) {
      Floats unscaled[T][4] = {};
      KOG_ROLLED for (u64 k_tile = group * (SCALED / K_TILE); k_tile < (group + 1) * (SCALED / K_TILE); ++k_tile) {
        weights.prefetch(k_tile);
        KOG_UNROLL for (int part = 0; part < PARTS; ++part) {
          accumulate(unscaled, weights, k_tile, part, x, K_TILE * k_tile + 8 * part);
        }
      }
      KOG_UNROLL for (int r = 0; r < 4; ++r) {
        KOG_UNROLL for (int t = 0; t < T; ++t) sums[t][r] += unscaled[t][r] * read_as<float>(scales_of(r) + 4 * group);
      }
    }
  }
};
#endif

}  // namespace kog
