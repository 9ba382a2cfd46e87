// 16 rows times 64 columns of 16-bit weights, on mma.sync. The weights are operand A. The activation's high and low
// halves alternate over B's columns, so the sum of two neighbouring results has about twice the format's precision.
#pragma once

#include "block.h"
#include "layout.h"

namespace kog {

KOG_DEVICE void mma(bf16, float (&d)[4], const Quad& a, u32 b0, u32 b1) { mma_bf16(d, a, b0, b1); }
KOG_DEVICE void mma(f16, float (&d)[4], const Quad& a, u32 b0, u32 b1) { mma_f16(d, a, b0, b1); }

// Of row g + 8 r, from two chains of results.
template <class Half>
KOG_DEVICE float row_sum(Half, const float (&sums)[2][4], int r) {
  return high_unit(Half()) * (sums[0][2 * r] + sums[1][2 * r]) + (sums[0][2 * r + 1] + sums[1][2 * r + 1]);
}

template <class Element>
struct Tile {
  float sums[2][4] = {};  // two chains, so that one mma need not wait for the last
  u32 own[4];
  const char* operand;

  // A short tile's missing rows repeat its last, and their results are never read. The offsets are opaque, or the
  // compiler would work them out again at every step.
  KOG_DEVICE Tile(u32 rows, const char* operand_, u32 lane)
      : operand(operand_ + opaque(lane / 8 * 32 + lane % 2 * 16)) {
    KOG_UNROLL for (int i = 0; i < 4; ++i) {
      own[i] = opaque(((2 * i + lane / 16) * rows + min(lane % 16, rows - 1)) * 16);
    }
  }

  KOG_DEVICE void multiply(RingPosition ring, u32 step) {
    Quad a[4], x[2];
    KOG_UNROLL for (int i = 0; i < 4; ++i) a[i] = load_matrices(ring.at(own[i]));
    KOG_UNROLL for (int i = 0; i < 2; ++i) x[i] = load_matrices(operand + 256 * step + 128 * i);
    KOG_UNROLL for (int i = 0; i < 4; ++i) {
      mma(Element(), sums[i % 2], a[i], x[i / 2].word[i % 2 * 2], x[i / 2].word[i % 2 * 2 + 1]);
    }
  }

  KOG_DEVICE void store(float* by_row, u32 lane) const {
    if (lane % 4) return;
    KOG_UNROLL for (int r = 0; r < 2; ++r) by_row[lane / 4 + 8 * r] = row_sum(Element(), sums, r);
  }
};

}  // namespace kog
