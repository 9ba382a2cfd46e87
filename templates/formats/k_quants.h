// GGUF's whole numbers with two levels of scales.
#pragma once

#include "formats/whole.h"

namespace kog {

// A scale is two halves, and a byte of the fine scales multiplies each.
template <int BITS>
struct WithFineMinimum : Scaled<Whole<BITS, 0>, u32, true, 1, true> {
  template <class S, class T>
  static KOG_DEVICE auto factor(S scale, T fine, int) {
    return half_in(scale, 0) * whole_to_float(fine & 0xff);
  }
  template <class S, class T>
  static KOG_DEVICE auto offset(S scale, T fine) {
    return -half_in(scale, 1) * whole_to_float(fine >> 8);
  }
};
using Q4_K = WithFineMinimum<4>;
using Q5_K = WithFineMinimum<5>;

// Each 16 columns have a signed byte.
struct Q6_K : Scaled<Whole<6, 32>, u16, true, 2> {
  template <class S, class T>
  static KOG_DEVICE auto factor(S scale, T fine, int group) {
    return half_in(scale, 0) * 0x1p-24f * whole_to_float(fine >> 8 * group << 24);
  }
};

}  // namespace kog
