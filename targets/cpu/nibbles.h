// Codes of 4 bits. `table_of` turns them into whole numbers, and each group of the operand becomes 16-bit whole numbers
// with a scale of its own, which is within 2^-16 of the group's largest. One instruction then multiplies 16 pairs.
#pragma once

#include "wide_tile.h"

namespace kog {

#define KOG_TWICE(...) \
  Chars { __VA_ARGS__, __VA_ARGS__ }

#ifdef KOG_AVX2
KOG_DEVICE Shorts look_up(Chars table, Shorts codes) {
  return Shorts(__builtin_ia32_pshufb256(table, Chars(codes & 0x0f0f)));
}
KOG_DEVICE Ints multiply_pairs(Shorts a, Shorts b) { return Ints(__builtin_ia32_pmaddwd256(a, b)); }
KOG_DEVICE Floats in_halves(const float* two) {
  return __builtin_ia32_permvarsf256(load_floats(two), Ints{0, 0, 0, 0, 1, 1, 1, 1});
}
#else
KOG_DEVICE Shorts look_up(Chars table, Shorts codes) {
  Chars found = Chars(codes);
  for (int i = 0; i < 32; ++i) found[i] = table[found[i] & 15];
  return Shorts(found);
}
KOG_DEVICE Ints multiply_pairs(Shorts a, Shorts b) {
  Ints sums;
  for (int i = 0; i < 8; ++i) sums[i] = a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1];
  return sums;
}
KOG_DEVICE Floats in_halves(const float* two) {
  return Floats{two[0], two[0], two[0], two[0], two[1], two[1], two[1], two[1]};
}
#endif

// Rewrites 64 floats as 64 shorts: for each of the four codes in 16 bits, its columns of both groups. Gives the groups'
// scales.
KOG_DEVICE void make_whole(float* x, float* scales) {
  short whole[64];
  for (int group = 0; group < 2; ++group) {
    const float* own = x + 32 * group;
    Floats most = {}, poison = {};  // an infinity or a NaN must reach the result
    for (int i = 0; i < 32; i += 8)
      most = larger(most, Floats(Words(load_floats(own + i)) & 0x7fffffffu)), poison += load_floats(own + i) * 0;
    const float largest = max(fold<Max>(most), 1e-30f), factor = 32767 / largest;
    scales[group] = largest * (1.f / 32767) + fold<Sum>(poison);
    for (int i = 0; i < 32; ++i) whole[i % 4 * 16 + group * 8 + i / 4] = short(to_bits(own[i] * factor + 12582912.f));
  }
  __builtin_memcpy(x, whole, sizeof whole);
}

template <class Format>
KOG_DEVICE Floats load_scales(Format, const char* from) {
  using Scale = typename Format::Scale;
  Words bits;
#ifdef KOG_AVX2  // g++ would widen them one at a time
  typedef u64 Pair __attribute__((vector_size(16)));
  if constexpr (sizeof(Scale) == 1)
    asm("vpmovzxbd %1, %0" : "=x"(bits) : "x"(Pair{read_as<u64>(from), 0}));
  else
    asm("vpmovzxwd %1, %0" : "=x"(bits) : "x"(read_as<Pair>(from)));
#else
  for (int i = 0; i < 8; ++i) bits[i] = read_as<Scale>(from + i * sizeof(Scale));
#endif
  return Floats(bits << Format::SCALE_SHIFT);
}

template <class Format>
struct NibbleRows {
  static __attribute__((noinline)) void stream(Substreams& substreams, float* x, int columns, int rows, float* products,
                                               bool add) {
    constexpr int ROOM = PANEL_COLUMNS / 32 + 16;
    const int groups = columns / 32, scale_bytes = (groups * sizeof(typename Format::Scale) + 3) / 4 * 4;
    float of_operand[ROOM] = {}, scales[4][ROOM] = {};
    for (int group = 0; group < groups; group += 2) make_whole(x + 32 * group, of_operand + group);
    for (int group = 0; group < groups; ++group)
      of_operand[group] *= unit_of(Format()) / 256;  // numbers are used as high bytes

    const Chars table = table_of(Format());
    Substreams w = substreams;
    for (int row = 0; row < rows; row += 4) {
      for (int line = 0; line < scale_bytes; line += 64) w.prefetch(line);
      for (int group = 0; group < groups; group += 8)  // what this reads past the scales is codes, and is not used
        KOG_UNROLL for (int r = 0; r < 4; ++r) {
          const Floats stored = load_scales(Format(), w.at + r * w.stride + group * sizeof(typename Format::Scale));
          store_floats(scales[r] + group, stored * load_floats(of_operand + group));
        }
      w.at += scale_bytes;
      Floats sums[4] = {};
      for (int group = 0; group < groups; group += 2, w.at += 32) {
        w.prefetch();
        const auto operand = [&](int i) { return read_as<Shorts>(x + 32 * group + 8 * i); };
        KOG_UNROLL for (int r = 0; r < 4; ++r) {
          const Shorts codes = read_as<Shorts>(w.at + r * w.stride), low = look_up(table, codes),
                       high = look_up(table, codes >> 4);
          const Ints total =
              (multiply_pairs(low << 8, operand(0)) + multiply_pairs(high << 8, operand(1))) +
              (multiply_pairs(low & short(0xff00), operand(2)) + multiply_pairs(high & short(0xff00), operand(3)));
          sums[r] += __builtin_convertvector(total, Floats) * in_halves(scales[r] + group);
        }
      }
      add_products(sums, rows - row, products + row, add);
    }
    substreams = w;
  }
};

template <class Format>
struct WideNibbleTile {
  static constexpr int STEP = 64, MEMBERS = 3,
                       SHORTS = 32;  // a step of the operand is so many floats' worth of shorts, then its scales
  struct Row {
    Shorts numbers[4];
    Floats scales;
  } weights[MOST_COLUMNS / 64][4];

  static KOG_DEVICE void prepare(float* x, int columns) {
    for (float* part = x; part < x + columns; part += 64) {
      float scales[8] = {};
      make_whole(part, scales);
      store_floats(part + SHORTS, in_halves(scales) * (unit_of(Format()) / 256));
    }
  }

  KOG_DEVICE void decode(Substreams& w, int columns) {
    constexpr int SCALE = sizeof(typename Format::Scale);
    const Chars table = table_of(Format());
    const char* scales = w.at;
    w.at += (columns / 32 * SCALE + 3) / 4 * 4;
    for (int step = 0; step < columns / 64; ++step, w.at += 32, scales += 2 * SCALE) {
      w.prefetch();
      KOG_UNROLL for (int r = 0; r < 4; ++r) {
        const Shorts codes = read_as<Shorts>(w.at + r * w.stride), low = look_up(table, codes),
                     high = look_up(table, codes >> 4);
        const Floats stored = load_scales(Format(), scales + r * w.stride);
        weights[step][r] = {{low << 8, high << 8, low & short(0xff00), high & short(0xff00)},
                            in_halves((const float*)&stored)};
      }
    }
  }

  template <int T>
  KOG_DEVICE void multiply(const float* const (&x)[T], int columns, Floats (&sums)[T][4], Lookahead& ahead) const {
    KOG_ROLLED for (int t = 0; t < T; ++t) {
      Floats own[4] = {};
      KOG_ROLLED for (u64 step = 0; step < u32(columns) / 64; ++step) {
        if (t == 0) ahead.some(step);
        const auto operand = [&](int i) { return read_as<Shorts>(x[t] + 64 * step + 8 * i); };
        KOG_UNROLL for (int r = 0; r < 4; ++r) {
          const auto pairs = [&](int i) { return multiply_pairs(weights[step][r].numbers[i], operand(i)); };
          const Ints total = (pairs(0) + pairs(1)) + (pairs(2) + pairs(3));
          own[r] += __builtin_convertvector(total, Floats) *
                    (weights[step][r].scales * load_floats(x[t] + 64 * step + SHORTS));
        }
      }
      KOG_UNROLL for (int r = 0; r < 4; ++r) sums[t][r] = own[r];
    }
  }
};

}  // namespace kog
