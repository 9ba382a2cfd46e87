// A tiny tensor, which a GPU would spread over a warp's lanes.
#pragma once

#include "block.h"

namespace kog {

template <int N>
struct Lanes {
  float elements[N];
  KOG_DEVICE float operator[](u32 i) const { return elements[i]; }
  KOG_DEVICE void store(Block&, float* values) const { __builtin_memcpy(values, elements, sizeof elements); }
};

template <int N, class Element>
KOG_DEVICE Lanes<N> by_lane(Block&, Element element) {
  Lanes<N> x;
  KOG_ROLLED for (u32 i = 0; i < N; ++i) x.elements[i] = element(i);
  return x;
}

// Combines the elements whose indices differ only in BITS, in all of them.
template <class Op, int BITS, int N>
KOG_RARE Lanes<N> across(Lanes<N> x) {
  for (int bit = 1; bit <= BITS; bit *= 2)
    for (int i = 0; i < N && BITS & bit; ++i)
      if (i & bit) x.elements[i] = x.elements[i ^ bit] = Op::apply(x[i ^ bit], x[i]);
  return x;
}

}  // namespace kog
