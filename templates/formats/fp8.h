// FP8: E4M3 codes, with an fp32 scale.
#pragma once

#include "config.h"
#ifdef KOG_CPU
#include "wide_tile.h"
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
  static KOG_DEVICE u32 place(u32 c) { return c; }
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
  static KOG_DEVICE u32 place(u32 c) { return c / 4 * 4 + c % 2 * 2 + c % 4 / 2; }
  static KOG_DEVICE void decode(u32 word, u32 (&pairs)[2]) {
    pairs[0] = halve_shorts(word << 8) & 0xbf80bf80, pairs[1] = halve_shorts(word) & 0xbf80bf80;
  }
};
#endif

#ifdef KOG_CPU
// Shifted right by one under its sign, a code is the half of 2^-8 times its value, subnormals included.
KOG_DEVICE Shorts as_halves(Shorts high_bytes) { return high_bytes >> 1 & short(0xbf80); }

KOG_DEVICE void add_halves(Floats& sum, Shorts high_bytes, const float* x) {
  const Shorts halves = as_halves(high_bytes);
  sum += load_halves(&halves) * load_floats(x);
  sum += load_halves((const char*)&halves + 16) * load_floats(x + 8);
}

KOG_DEVICE void match_order(fp8, float* x, int columns) {
  for (float* part = x; part < x + columns; part += 32) {  // even columns, then odd ones
    const Floats a = load_floats(part), b = load_floats(part + 8), c = load_floats(part + 16),
                 d = load_floats(part + 24);
    store_floats(part, evens(a, b) * 256), store_floats(part + 8, evens(c, d) * 256);
    store_floats(part + 16, odds(a, b) * 256), store_floats(part + 24, odds(c, d) * 256);
  }
}

template <int SCALED>
struct QuantisedRows<fp8, SCALED> {
  static __attribute__((noinline)) void stream(Substreams& substreams, float* x, int columns, int rows, float* products,
                                               bool add) {
    match_order(fp8(), x, columns);
    Substreams w = substreams;
    for (int row = 0; row < rows; row += 4) {
      const char* scales = w.at;
      for (int line = 0; line < columns / SCALED * 4; line += 64) w.prefetch(line);
      w.at += columns / SCALED * 4;
      Floats sums[4] = {};
      for (int column = 0; column < columns; column += SCALED, w.at += SCALED, scales += 4) {
        KOG_UNROLL for (int line = 0; line < SCALED; line += 64) w.prefetch(line);
        Floats unscaled[4] = {};
        KOG_ROLLED for (int i = 0; i < SCALED; i += 32) {
          KOG_UNROLL for (int r = 0; r < 4; ++r) {
            const Shorts codes = read_as<Shorts>(w.at + r * w.stride + i);
            add_halves(unscaled[r], codes << 8, x + column + i), add_halves(unscaled[r], codes, x + column + i + 16);
          }
        }
        KOG_UNROLL for (int r = 0; r < 4; ++r) sums[r] += unscaled[r] * read_as<float>(scales + r * w.stride);
      }
      add_products(sums, rows - row, products + row, add);
    }
    substreams = w;
  }
};

template <int SCALED>
struct WideTile<fp8, SCALED> {
  static constexpr int STEP = 8, MEMBERS = 3;
  Floats weights[MOST_COLUMNS / 8][4];
  float scales[4][MOST_COLUMNS / SCALED];

  static KOG_DEVICE void prepare(float* x, int columns) { match_order(fp8(), x, columns); }

  KOG_DEVICE void decode(Substreams& w, int columns) {
    KOG_UNROLL for (int r = 0; r < 4; ++r) __builtin_memcpy(scales[r], w.at + r * w.stride, columns / SCALED * 4);
    w.at += columns / SCALED * 4;
    for (int step = 0; step < columns / 8; step += 4, w.at += 32) {
      w.prefetch();
      KOG_UNROLL for (int r = 0; r < 4; ++r) {
        const Shorts codes = read_as<Shorts>(w.at + r * w.stride), halves[] = {as_halves(codes << 8), as_halves(codes)};
        KOG_UNROLL for (int i = 0; i < 4; ++i) weights[step + i][r] = load_halves((const char*)halves + 16 * i);
      }
    }
  }

  template <int T>
  KOG_DEVICE void multiply(const float* const (&x)[T], int columns, Floats (&sums)[T][4], Lookahead& ahead) const {
    KOG_UNROLL for (int i = 0; i < 4 * T; ++i) sums[i / 4][i % 4] = Floats{};
    for (int group = 0; group < columns / SCALED; ++group) {
      Floats unscaled[T][4] = {};
      KOG_ROLLED for (u64 step = group * (SCALED / 8); step < (group + 1) * (SCALED / 8); ++step) {
        ahead.some(step);
        Floats operands[T];
        KOG_UNROLL for (int t = 0; t < T; ++t) operands[t] = load_floats(x[t] + 8 * step);
        KOG_UNROLL for (int r = 0; r < 4; ++r) {
          KOG_UNROLL for (int t = 0; t < T; ++t) unscaled[t][r] += weights[step][r] * operands[t];
        }
      }
      KOG_UNROLL for (int t = 0; t < T; ++t) {
        KOG_UNROLL for (int r = 0; r < 4; ++r) sums[t][r] += unscaled[t][r] * scales[r][group];
      }
    }
  }
};
#endif

}  // namespace kog
