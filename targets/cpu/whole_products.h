// Products of codes that are whole numbers. Each quarter of the operand becomes 16-bit whole numbers with a unit of its
// own, which is within 2^-16 of the quarter's largest. Sums of their products are then exact.
#pragma once

#include "layout.h"
#include "simd.h"

namespace kog {

// A k-tile's 64 columns as [column of 8][lane]. Lane l has the eight from 8 (l / 2) on, in quarter l % 2.
KOG_DEVICE void load_by_lane(const float* x, Floats (&columns)[8]) {
  KOG_UNROLL for (int lane = 0; lane < 8; ++lane) columns[lane] = load_floats(x + lane % 2 * QUARTER + lane / 2 * 8);
  transpose(columns);
}

// Combines the lanes of each quarter, in all of them.
template <class Vector, class Op>
KOG_DEVICE Vector across_quarter(Vector x, Op op) {
  x = op(x, shuffled<4, 5, 6, 7, 0, 1, 2, 3>(x));
  return op(x, shuffled<2, 3, 0, 1, 6, 7, 4, 5>(x));
}

// Each lane adds up the products of its four unsigned bytes in `a` with its four signed ones in `b`.
KOG_DEVICE Ints add_byte_products(Ints sums, Chars a, Chars b) {
#ifdef KOG_AVX2
  asm("vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
#endif
  return sums;
}
KOG_DEVICE Ints add_short_products(Ints sums, Shorts a, Shorts b) {
#ifdef KOG_AVX2
  asm("vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
#endif
  return sums;
}
KOG_DEVICE Shorts multiply_byte_pairs(Chars a, Chars b) {
#ifdef KOG_AVX2
  return Shorts(__builtin_ia32_pmaddubsw256(a, b));
#else
  Shorts sums;
  for (int i = 0; i < 32; i += 2) sums[i / 2] = u8(a[i]) * (signed char)(b[i]) + u8(a[i + 1]) * (signed char)(b[i + 1]);
  return sums;
#endif
}

// Codes give `numbers`, which are not negative: a value is (its number - ZERO) / STEPS. Short codes are multiplied as
// bytes, by the operand's high bytes and by its low ones.
//
// A k-tile of the operand is four vectors, and each lane's sum times -ZERO. The first of every four then has their
// quarters' units, and their totals.
template <class Codes>
struct WholeProducts {
  using Vector = Chars;
  static constexpr bool IN_BYTES = Codes::BITS < 8, HAS_VNNI_FORM = true;
  static constexpr int PARTS = IN_BYTES ? 2 : 4, LARGEST = 127 * 257;
  static constexpr int START = 32, UNITS = 40, TOTALS = 48;

  static KOG_DEVICE void prepare(float* x, int columns) {
    for (int first = 0; first < columns; first += 256) {
      float units[8] = {}, totals[8] = {};
      for (int i = 0; i < 4 && first + 64 * i < columns; ++i)
        make_whole(x + first + 64 * i, units + 2 * i, totals + 2 * i);
      __builtin_memcpy(x + first + UNITS, units, sizeof units),
          __builtin_memcpy(x + first + TOTALS, totals, sizeof totals);
    }
  }

  static KOG_DEVICE void make_whole(float* x, float* units, float* totals) {
    Floats columns[8], largest = splat(1e-30f);
    load_by_lane(x, columns);
    KOG_UNROLL for (const Floats& each : columns) largest = larger(largest, Floats(Words(each) & 0x7fffffffu));
    largest = across_quarter(largest, [](Floats a, Floats b) { return larger(a, b); });
    const Floats factor = splat(LARGEST) / largest, unit = largest * (1.f / (LARGEST * Codes::STEPS));
    Words parts[5] = {};
    KOG_UNROLL for (int c = 0; c < 8; ++c) {
      const Words whole = Words(columns[c] * factor + 12582912.f) - to_bits(12582912.f);
      if constexpr (IN_BYTES)
        parts[c % 2] |= ((whole + 128) >> 8 & 255) << c / 2 * 8, parts[2 + c % 2] |= (whole & 255) << c / 2 * 8;
      else
        parts[c / 4 * 2 + c % 2] |= (whole & 0xffff) << c % 4 / 2 * 16;
      parts[4] += whole;
    }
    const Floats total = whole_to_float(across_quarter(parts[4], [](Words a, Words b) { return a + b; })) * unit;
    parts[4] *= u32(-Codes::ZERO);
    KOG_UNROLL for (int i = 0; i < 5; ++i) store_floats(x + 8 * i, Floats(parts[i]));
    __builtin_memcpy(units, &unit, 8), __builtin_memcpy(totals, &total, 8);
  }

  static KOG_DEVICE Vector get(const char* k_tile, int part) { return Codes::numbers(k_tile, part); }
  static KOG_DEVICE Floats units(const float* x) { return load_floats(x + UNITS); }
  static KOG_DEVICE Floats totals(const float* x) { return load_floats(x + TOTALS); }
  static KOG_DEVICE Floats by_lane(Floats factors) { return factors; }

  template <bool VNNI>
  static KOG_DEVICE Floats multiply(const Vector (&w)[PARTS], const float* x) {
    const auto bytes = [&](int i) { return read_as<Chars>(x + 8 * i); };
    Ints sums = {};
    if constexpr (!IN_BYTES) {
      KOG_UNROLL for (int i = 0; i < 4; ++i) {
        const Shorts a = Shorts(w[i]), b = Shorts(bytes(i));
        sums = VNNI ? add_short_products(sums, a, b) : sums + multiply_pairs(a, b);
      }
    } else if constexpr (VNNI) {
      sums = Ints(Words(add_byte_products(add_byte_products(sums, w[0], bytes(0)), w[1], bytes(1))) << 8);
      sums = add_byte_products(add_byte_products(sums, w[0], bytes(2)), w[1], bytes(3));
    } else {  // with six bits, four products just fit in 16
      const auto term = [&](int i) {
        return multiply_byte_pairs(w[0], bytes(i)) + multiply_byte_pairs(w[1], bytes(i + 1));
      };
      sums = multiply_pairs(term(0), Shorts{} + 256) + multiply_pairs(term(2), Shorts{} + 1);
    }
    return whole_to_float(Words(Codes::ZERO ? sums + read_as<Ints>(x + START) : sums));
  }
};

}  // namespace kog
