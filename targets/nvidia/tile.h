// Up to 32 rows times 64 columns of 16-bit weights, on mma.sync. The weights are operand A. Each token takes two of B's
// eight columns, for its activation's high and low terms, whose results add up to about twice the format's precision.
#pragma once

#include "operand.h"

namespace kog {

static_assert(TILE_ROWS == 32, "a tile is two of the instruction's");

KOG_DEVICE void mma(bf16, float (&d)[4], const Quad& a, u32 b0, u32 b1) { mma_bf16(d, a, b0, b1); }
KOG_DEVICE void mma(f16, float (&d)[4], const Quad& a, u32 b0, u32 b1) { mma_f16(d, a, b0, b1); }

// A column's results depend on no other column. Missing rows and members repeat the last, and their results are never
// read.
template <class L, int ROWS, int TOKENS>
struct Tile {
  static constexpr int HALVES = (ROWS + 15) / 16, FOURS = (TOKENS + 3) / 4;
  struct Weights {
    Quad a[HALVES][4];
  };
  struct Operands : SharedOperands<L> {
    const char* own[FOURS];
    KOG_DEVICE Operands(Block& b, char* bytes, u32 members) : SharedOperands<L>(b, bytes, members) {
      const u32 lane = b.lane();
      KOG_UNROLL for (int f = 0; f < FOURS; ++f) {
        own[f] = this->k_tile(min(4 * f + lane % 8 / 2, members - 1), 0) + (lane / 8 * 32 + lane % 2 * 16);
      }
    }
  };

  float sums[FOURS][2][4] = {};  // two chains, so that one mma need not wait for the last: by half, or else by turn
  u32 members, own[HALVES], stride;

  KOG_DEVICE Tile(u32 rows, u32 members_, u32 lane) : members(members_), stride(32 * rows) {
    // This changes no value. But where ptxas knows a short tile's stride to be uniform, it copies it for each address.
    if constexpr (HALVES == 1) stride = 32 * min(rows, opaque(lane) | 32);
    KOG_UNROLL for (int h = 0; h < HALVES; ++h) own[h] = (lane / 16 * rows + min(16 * h + lane % 16, rows - 1)) * 16;
  }

  KOG_DEVICE Weights load(RingPosition ring) const {
    Weights w;
    KOG_UNROLL for (int i = 0; i < 4 * HALVES; ++i) {
      w.a[i % HALVES][i / HALVES] = load_matrices(ring.data, ring.place(own[i % HALVES] + i / HALVES * stride));
    }
    return w;
  }

  KOG_DEVICE void multiply(const Weights& w, const Operands& operands, int j) {
    KOG_UNROLL for (u32 f = 0; f < FOURS; ++f) {
      if (f > 0 && 4 * f >= members) break;
      Quad x[2];
      KOG_UNROLL for (int i = 0; i < 2; ++i) x[i] = load_matrices(operands.own[f], j * Operands::ROUND_BYTES + 128 * i);
      KOG_UNROLL for (int i = 0; i < 4 * HALVES; ++i) {
        const int k = i / HALVES;
        mma(typename L::Element(), sums[f][i % 2], w.a[i % HALVES][k], x[k / 2].word[k % 2 * 2],
            x[k / 2].word[k % 2 * 2 + 1]);
      }
    }
  }

  template <class Put>
  KOG_DEVICE void results(u32 lane, Put put) const {
    KOG_UNROLL for (u32 f = 0; f < FOURS; ++f) {
      if (4 * f + lane % 4 >= members) break;
      KOG_UNROLL for (int r = 0; 8 * r < ROWS; ++r) {
        const auto term = [&](int i) {
          return HALVES > 1 ? sums[f][r / 2][r % 2 * 2 + i] : sums[f][0][2 * r + i] + sums[f][1][2 * r + i];
        };
        put(TOKENS > 1 ? 4 * f + lane % 4 : 0, lane / 4 + 8 * r,
            fused(high_unit(typename L::Element()), term(0), term(1)));
      }
    }
  }
};

}  // namespace kog
