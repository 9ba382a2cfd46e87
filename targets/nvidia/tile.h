// 16 rows times 64 columns of 16-bit weights, on mma.sync. The weights are operand A. Each token takes two of B's eight
// columns, for its activation's high and low halves, whose results add up to about twice the format's precision.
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

// The members' operands lie APART bytes apart. A column's results depend on no other column.
template <class Element, int TOKENS, int APART>
struct Tile {
  static constexpr int FOURS = (TOKENS + 3) / 4;
  float sums[FOURS][2][4] = {};  // two chains, so that one mma need not wait for the last
  u32 members, own[4];
  const char* operands[FOURS];

  // Missing rows and members repeat the last, and their results are never read. The offsets are opaque, or the
  // compiler would work them out again at every k-tile.
  KOG_DEVICE Tile(u32 rows, u32 members_, const char* first, u32 lane) : members(members_) {
    KOG_UNROLL for (int i = 0; i < 4; ++i) {
      own[i] = opaque(((2 * i + lane / 16) * rows + min(lane % 16, rows - 1)) * 16);
    }
    KOG_UNROLL for (int f = 0; f < FOURS; ++f) {
      operands[f] = first + opaque(min(4 * f + lane % 8 / 2, members - 1) * APART + lane / 8 * 32 + lane % 2 * 16);
    }
  }

  KOG_DEVICE void multiply(RingPosition ring, u32 k_tile) {
    Quad a[4];
    KOG_UNROLL for (int i = 0; i < 4; ++i) a[i] = load_matrices(ring.at(own[i]));
    KOG_UNROLL for (u32 f = 0; f < FOURS; ++f) {
      if (f > 0 && 4 * f >= members) break;
      Quad x[2];
      KOG_UNROLL for (int i = 0; i < 2; ++i) x[i] = load_matrices(operands[f] + 256 * k_tile + 128 * i);
      KOG_UNROLL for (int i = 0; i < 4; ++i) {
        mma(Element(), sums[f][i % 2], a[i], x[i / 2].word[i % 2 * 2], x[i / 2].word[i % 2 * 2 + 1]);
      }
    }
  }

  // by_row[member][row].
  KOG_DEVICE void store(float* by_row, u32 lane) const {
    KOG_UNROLL for (u32 f = 0; f < FOURS; ++f) {
      if (4 * f + lane % 4 >= members) break;
      KOG_UNROLL for (int r = 0; r < 2; ++r) {
        by_row[(4 * f + lane % 4) * TILE_ROWS + lane / 4 + 8 * r] = row_sum(Element(), sums[f], r);
      }
    }
  }
};

}  // namespace kog
