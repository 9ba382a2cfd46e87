// A tiny tensor in one warp's registers: lane i has element i mod N.
#pragma once

#include "block.h"

namespace kog {

template <int N>
struct Lanes {
  float own;
  KOG_DEVICE float operator[](u32) const { return own; }
  template <class B>
  KOG_DEVICE void store(B& b, float* values) const {
    if (b.thread < N) values[b.thread] = own;
  }
};

template <int N, class B, class Element>
KOG_DEVICE Lanes<N> by_lane(B& b, Element element) {
  return {element(b.thread % N)};
}

// Combines the elements whose indices differ only in BITS, in all of them.
template <class Op, int BITS, int BIT = 1, int N>
KOG_DEVICE Lanes<N> across(Lanes<N> x) {
  if constexpr (BIT > BITS)
    return x;
  else if constexpr (!(BITS & BIT))
    return across<Op, BITS, 2 * BIT>(x);
  else {
    // Any lane of the other half will do if the lanes of each half agree by now.
    const u32 other = BITS % BIT == BIT - 1 ? other_half<BIT>(to_bits(x.own)) : lane_xor<BIT>(to_bits(x.own));
    return across<Op, BITS, 2 * BIT>(Lanes<N>{Op::apply(x.own, from_bits(other))});
  }
}

}  // namespace kog
