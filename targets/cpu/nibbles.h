// Codes of 4 bits. `table_of` turns them into whole numbers, and each group of the operand becomes 16-bit whole numbers
// with a scale of its own, which is within 2^-16 of the group's largest. One instruction then multiplies 16 pairs.
#pragma once

#include "tile.h"

namespace kog {

#define KOG_TWICE(...) \
  Chars { __VA_ARGS__, __VA_ARGS__ }

#ifdef KOG_AVX2
KOG_DEVICE Shorts look_up(Chars table, Shorts codes) {
  return Shorts(__builtin_ia32_pshufb256(table, Chars(codes & 0x0f0f)));
}
KOG_DEVICE Floats in_halves(const float* two) {
  return __builtin_ia32_permvarsf256(load_floats(two), Ints{0, 0, 0, 0, 1, 1, 1, 1});
}
#else
KOG_DEVICE Shorts look_up(Chars table, Shorts codes) {
  Chars found = Chars(codes);
  for (int i = 0; i < 32; ++i) found[i] = table[found[i] & 15];
  return Shorts(found);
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

// A k-tile of the operand is its 64 shorts, in the room of 32 floats, and then scales.
template <class Format, bool ALONE>
struct NibbleTile : TileCodes<32> {
  using Vector = Shorts;
  static constexpr int K_TILE = 64, PARTS = 5, MEMBERS = 1, SCALES = 32;  // a row's last part is its scales
  float scales[4][MOST_COLUMNS / 32 + 8];

  // A lone operand's scales go into the weights' own, eight at a time. Otherwise each k-tile has its two, as a vector.
  static KOG_DEVICE void prepare(float* x, int columns) {
    for (int first = 0; first < columns; first += 4 * K_TILE) {
      float found[16] = {};
      for (int i = 0; i < 4 && first + i * K_TILE < columns; ++i) {
        make_whole(x + first + i * K_TILE, found + 2 * i);
        // Numbers are used as high bytes.
        store_floats(x + first + i * K_TILE + SCALES, in_halves(found + 2 * i) * (unit_of(Format()) / 256));
      }
      if (ALONE) store_floats(x + first + SCALES, load_floats(found) * (unit_of(Format()) / 256));
    }
  }

  KOG_DEVICE NibbleTile(Substreams& w, int columns, const float* x)
      : TileCodes(w, (columns / 32 * sizeof(typename Format::Scale) + 3) / 4 * 4, columns / K_TILE) {
    const TileCodes own = *this;  // which the stores below cannot change, so it stays in registers
    for (int group = 0; group < columns / 32; group += 8)  // what this reads past the scales is codes, and is not used
      KOG_UNROLL for (int r = 0; r < 4; ++r) {
        const Floats stored = load_scales(Format(), own.scales_of(r) + group * sizeof(typename Format::Scale));
        store_floats(scales[r] + group, ALONE ? stored * load_floats(x + 32 * group + SCALES) : stored);
      }
  }

  KOG_DEVICE void get(Shorts& found, u64 k_tile, int r, int part) const {
    const Shorts pairs = read_as<Shorts>(codes_of(k_tile, r));
    const Shorts numbers = look_up(table_of(Format()), part % 2 ? pairs >> 4 : pairs);
    found = part == 4 ? Shorts(in_halves(scales[r] + 2 * k_tile)) : part < 2 ? numbers << 8 : numbers & short(0xff00);
  }

  template <int T, class Weights>
  KOG_DEVICE void multiply(Weights& weights, const float* const (&x)[T], int columns, Floats (&sums)[T][4]) const {
    static_assert(T == 1);
    Floats own[4] = {};
    KOG_ROLLED for (u64 k_tile = 0; k_tile < u32(columns) / K_TILE; ++k_tile) {
      weights.prefetch(k_tile);
      const float* operand = x[0] + K_TILE * k_tile;
      KOG_UNROLL for (int r = 0; r < 4; ++r) {
        Shorts w[PARTS];
        KOG_UNROLL for (int part = 0; part < PARTS; ++part) weights.get(w[part], k_tile, r, part);
        const auto pairs = [&](int i) { return multiply_pairs(w[i], read_as<Shorts>(operand + 8 * i)); };
        const Floats total = __builtin_convertvector((pairs(0) + pairs(1)) + (pairs(2) + pairs(3)), Floats);
        own[r] += total * (ALONE ? Floats(w[4]) : Floats(w[4]) * load_floats(operand + SCALES));
      }
    }
    KOG_UNROLL for (int r = 0; r < 4; ++r) sums[0][r] = own[r];
  }
};

}  // namespace kog
