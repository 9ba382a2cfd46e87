// 16 rows times 64 columns of 16-bit weights, on MFMA. The weights are operand A. Each token takes two of B's sixteen
// columns, for its activation's high and low halves, whose results add up to about twice the format's precision.
#pragma once

#include "block.h"
#include "layout.h"

namespace kog {

KOG_DEVICE Floats4 mfma(bf16, u64 a, u64 b, Floats4 d) { return mfma_bf16(a, b, d); }
KOG_DEVICE Floats4 mfma(f16, u64 a, u64 b, Floats4 d) { return mfma_f16(a, b, d); }

// Even lanes hold the results of high halves.
template <class Half>
KOG_DEVICE float unit_of(Half, u32 lane) {
  return lane % 2 ? 1 : high_unit(Half());
}

// The members' operands lie APART bytes apart.
template <class Element, int TOKENS, int APART>
struct Tile {
  static_assert(TOKENS <= 8, "operand B has 16 columns");
  Floats4 sums[2] = {};  // two chains, so that one MFMA need not wait for the last
  u32 rows, members, own;
  const char* operand;

  // A lane takes eight neighbouring columns of both operands, for two MFMAs; the order of k does not matter to a sum.
  // Missing rows and members repeat the last, and their results are never read.
  KOG_DEVICE Tile(u32 rows_, u32 members_, const char* first, u32 lane)
      : rows(rows_),
        members(members_),
        own((lane / 16 * rows + min(lane % 16, rows - 1)) * 16),
        operand(first + min(lane % 16 / 2, members - 1) * APART + lane / 16 * 32 + lane % 2 * 16) {}

  KOG_DEVICE void multiply(RingPosition ring, u32 k_tile) {
    Quad a[2], x[2];
    KOG_UNROLL for (int i = 0; i < 2; ++i) {
      a[i] = *(const Quad*)ring.at(own + 4 * i * rows * 16);
      x[i] = *(const Quad*)(operand + 256 * k_tile + 128 * i);
    }
    const auto half = [](const Quad& q, int h) { return u64(q.word[2 * h + 1]) << 32 | q.word[2 * h]; };
    KOG_UNROLL for (int i = 0; i < 4; ++i) {
      sums[i % 2] = mfma(Element(), half(a[i / 2], i % 2), half(x[i / 2], i % 2), sums[i % 2]);
    }
  }

  // by_row[member][row].
  KOG_DEVICE void store(float* by_row, u32 lane) const {
    KOG_UNROLL for (int i = 0; i < 4; ++i) {
      const float sum = across_lanes<Sum, 2>(unit_of(Element(), lane) * (sums[0][i] + sums[1][i]));
      if (lane % 2 == 0 && lane % 16 / 2 < members) by_row[lane % 16 / 2 * TILE_ROWS + lane / 16 * 4 + i] = sum;
    }
  }
};

}  // namespace kog
