// What all quantised formats share. A weight is its code's value, times a factor, plus any offset.
//
// A format gives factor(scale, fine, group) and offset(scale, fine), for numbers or for a CPU's vectors of them.
// kogc/formats/codes.py has the order of a quarter's bits.
#pragma once

#include "quantised_tile.h"

namespace kog {

template <class Codes_, class Scale_, bool FINE_ = false, int GROUPS_ = 1, bool OFFSET_ = false>
struct Scaled {
  using Codes = Codes_;
  using Scale = Scale_;
  static constexpr int BITS = Codes::BITS, GROUPS = GROUPS_;  // of a quarter's columns, with a factor each
  static constexpr bool FINE = FINE_, OFFSET = OFFSET_;       // fine scales are two bytes for each quarter
};

// 2^-8 times an E4M3 code's value, without its sign. Shifted right by one under that, it is a half.
KOG_DEVICE float e4m3_size(u32 codes, int which) { return half_to_float(codes << 7 >> 8 * which & 0x3f80); }
#ifdef KOG_CPU
KOG_DEVICE Floats e4m3_size(Words codes, int which) {
  const Floats normal = from_bits((codes << (20 - 8 * which) & 0x07f00000) + (112 << 23));
  const Floats subnormal = normal + normal - 0x1p-14f;  // which was read as if it had a leading 1
  return subnormal < normal ? subnormal : normal;
}
#endif

// Each quarter is followed by its scale.
template <class Format>
struct QuantisedTable {
  static constexpr u32 FINE_AT = 4 * Format::BITS, SCALE_AT = FINE_AT + 2 * Format::FINE;
  const u8* bytes;

  KOG_DEVICE explicit QuantisedTable(const u8* bytes_) : bytes(bytes_) {}
  template <int BYTES>
  static KOG_DEVICE u32 number(const u8* at) {
    u32 found = 0;
    KOG_UNROLL for (int i = 0; i < BYTES; ++i) found |= u32(at[i]) << 8 * i;
    return found;
  }
  KOG_DEVICE float operator[](u64 i) const {
    const u8* const quarter = bytes + i / QUARTER * (SCALE_AT + sizeof(typename Format::Scale));
    const u32 c = i % QUARTER, scale = number<sizeof(typename Format::Scale)>(quarter + SCALE_AT);
    const u32 fine = number<2 * Format::FINE>(quarter + FINE_AT);
    u32 code = Format::BITS == 8 ? quarter[c] : quarter[c / 2] >> c % 2 * 4 & 15;
    if constexpr (Format::BITS % 4 > 0) {
      const u32 bit = high_bit<Format::BITS>(c);
      code |= (quarter[16 + bit / 8] >> bit % 8 << 4) % (1 << Format::BITS);
    }
    const float x = Format::Codes::value(code) * Format::factor(scale, fine, c * Format::GROUPS / QUARTER);
    if constexpr (Format::OFFSET) return x + Format::offset(scale, fine);
    return x;
  }
};

}  // namespace kog
