// Products of codes that are whole numbers. Each quarter of the operand becomes 16-bit whole numbers with a unit of its
// own, which is within 2^-16 of the quarter's largest. Sums of their products are then exact.
#pragma once

#include "layout.h"
#include "simd.h"

namespace kog {

// Up to eight quarters, word by word. Each has a lane, and lanes to spare read what follows.
struct QuarterWords {
  const void* start;
  u64 stride;
  KOG_DEVICE Words operator[](int word) const { return read_as<Words>((const char*)start + word * stride); }
};

// Each lane adds up the products of its four unsigned bytes in `a` with its four signed ones in `b`.
KOG_DEVICE Words add_byte_products(Words sums, Words a, Words b) {
#ifdef KOG_AVX2
  asm("vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
#endif
  return sums;
}
KOG_DEVICE Words add_short_products(Words sums, Words a, Words b) {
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

// Or g++ would put off all of a run's additions, and spill their terms.
template <class Vector>
KOG_DEVICE void settle(Vector& x) {
#ifdef KOG_AVX2
  asm("" : "+x"(x));
#endif
}

// Codes give `numbers` from 0 to MOST, of a word's even columns or its odd ones. A value is (its number - ZERO) /
// STEPS. Short codes are multiplied as bytes, by the operand's high bytes and by its low ones.
template <class Codes>
struct WholeProducts {
  static constexpr bool IN_BYTES = Codes::BITS < 8, ARE_WHOLE = true;
  static constexpr int LARGEST = 127 * 257;
  // The words of an operand's quarter after its numbers. A start is a sum times -ZERO: of each half, and then of both.
  static constexpr int STARTS = 16, UNIT = 19, TOTAL = 20, WORDS = 21;

  static KOG_DEVICE void prepare(const Floats (&columns)[QUARTER], Words (&words)[WORDS]) {
    Floats largest = splat(1e-30f);
    KOG_UNROLL for (const Floats& each : columns) largest = larger(largest, Floats(Words(each) & 0x7fffffffu));
    const Floats factor = splat(LARGEST) / largest, unit = largest * (1.f / (LARGEST * Codes::STEPS));
    Words halves[2] = {};
    KOG_ROLLED for (int first = 0; first < QUARTER; first += 8) {
      Words own[4] = {};
      KOG_UNROLL for (int c = 0; c < 8; ++c) {
        const Words whole = Words(columns[first + c] * factor + 12582912.f) - to_bits(12582912.f);
        if constexpr (IN_BYTES)
          own[c % 2] |= ((whole + 128) >> 8 & 255) << c / 2 * 8, own[2 + c % 2] |= (whole & 255) << c / 2 * 8;
        else
          own[c / 4 * 2 + c % 2] |= (whole & 0xffff) << c % 4 / 2 * 16;
        halves[first / 16] += whole;
      }
      KOG_UNROLL for (int i = 0; i < 4; ++i) words[first / 2 + i] = own[i];
    }
    KOG_UNROLL for (int i = 0; i < 3; ++i) words[STARTS + i] =
        (i < 2 ? halves[i] : halves[0] + halves[1]) * u32(-Codes::ZERO);
    words[UNIT] = Words(unit), words[TOTAL] = Words(whole_to_float(halves[0] + halves[1]) * unit);
  }
  static KOG_DEVICE Floats unit(QuarterWords x) { return Floats(x[UNIT]); }
  static KOG_DEVICE Floats total(QuarterWords x) { return Floats(x[TOTAL]); }

  // For one of each quarter's GROUPS, with each operand.
  template <bool VNNI, int GROUPS, int T>
  static KOG_DEVICE void multiply(QuarterWords codes, const QuarterWords (&x)[T], int group, Floats (&found)[T]) {
    constexpr int EACH = 4 / GROUPS, FIT = 127 / Codes::MOST / 2;  // words whose products fit in 16 bits
    constexpr int RUN = !IN_BYTES || VNNI || FIT >= EACH ? EACH : FIT + (FIT == 0);
    Words sums[T] = {};
    KOG_UNROLL for (int t = 0; t < T * (Codes::ZERO != 0); ++t) sums[t] = x[t][STARTS + (GROUPS > 1 ? group : 2)];
    KOG_UNROLL for (int first = group * EACH; first < (group + 1) * EACH; first += RUN) {
      Words terms[T][2] = {};
      KOG_UNROLL for (int i = 2 * first; i < 2 * (first + RUN); ++i) {
        const Words w[2] = {Codes::numbers(codes, IN_BYTES ? i / 2 : i, IN_BYTES && i % 2),
                            Codes::numbers(codes, IN_BYTES ? i / 2 : i, !IN_BYTES || i % 2)};
        KOG_UNROLL for (int each = 0; each < 2 * T; ++each) {
          const int t = each / 2, j = each % 2;
          add<VNNI>(terms[t][j], w[j], x[t][IN_BYTES ? i / 2 * 4 + 2 * j + i % 2 : 2 * i + j], i == 2 * first);
        }
      }
      KOG_UNROLL for (int t = 0; t < T; ++t) {
        if constexpr (IN_BYTES && !VNNI)
          sums[t] += Words(multiply_pairs(Shorts(terms[t][0]), Shorts{} + 256) +
                           multiply_pairs(Shorts(terms[t][1]), Shorts{} + 1));
        else
          sums[t] += (terms[t][0] << 8 * IN_BYTES) + terms[t][1];
      }
    }
    KOG_UNROLL for (int t = 0; t < T; ++t) found[t] = whole_to_float(sums[t]);
  }

  template <bool VNNI>
  static KOG_DEVICE void add(Words& term, Words w, Words x, bool is_first) {
    if constexpr (VNNI)
      term = IN_BYTES ? add_byte_products(term, w, x) : add_short_products(term, w, x);
    else if constexpr (IN_BYTES)
      term = Words(Shorts(term) + multiply_byte_pairs(Chars(w), Chars(x)));
    else
      term += Words(multiply_pairs(Shorts(w), Shorts(x)));
    if (!is_first) settle(term);
  }
};

}  // namespace kog
