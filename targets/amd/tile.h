// Up to 16 rows times 64 columns of 16-bit weights, on MFMA. The weights are operand A. Each token takes two of B's
// sixteen columns, for its activation's high and low terms, whose results add up to about twice the format's precision.
#pragma once

#include "operand.h"

namespace kog {

static_assert(TILE_ROWS == 16 && STEP_TOKENS <= 8, "this is the instruction's tile, whose operand B has 16 columns");

KOG_DEVICE Floats4 mfma(bf16, u64 a, u64 b, Floats4 d) { return mfma_bf16(a, b, d); }
KOG_DEVICE Floats4 mfma(f16, u64 a, u64 b, Floats4 d) { return mfma_f16(a, b, d); }
KOG_DEVICE u64 half_of(const Quad& q, int h) { return u64(q.word[2 * h + 1]) << 32 | q.word[2 * h]; }

// Even lanes hold the results of high terms.
template <class Half>
KOG_DEVICE float unit_of(Half, u32 lane) {
  return lane % 2 ? 1 : high_unit(Half());
}

// All members' operands lie in the same registers, each in its own lanes. LDS holds only one, on its way there.
template <class L, int QUADS>
struct HeldOperands {
  static constexpr bool HELD = true;
  Quad x[SHARE<L>][QUADS] = {};
  char* bytes;
  u32 warp, own_member;

  KOG_DEVICE char* filled_at(u32) const { return bytes; }
  // Lanes of missing members keep the last.
  template <class Load>
  KOG_DEVICE void keep(u32 member, u32 k_tiles, Load load) {
    if (member == 0 || own_member >= member) {
      KOG_UNROLL for (int j = 0; j < SHARE<L>; ++j) if (j * CONSUMER_WARPS + warp < k_tiles) load(j, x[j]);
    }
    sync_warp();
  }
};

// A lane takes eight neighbouring columns of both operands, for two MFMAs; the order of k does not matter to a sum.
// Missing rows repeat the last, and their results are never read.
template <class L, int ROWS, int TOKENS>
struct Tile {
  struct Weights {
    Quad a[2];
  };
  struct Operands : HeldOperands<L, 2> {
    const char* own;
    KOG_DEVICE Operands(Block& b, char* bytes, u32)
        : own(SharedOperands<L>(b, bytes, 1).k_tile(0, 0) + (b.lane() / 16 * 32 + b.lane() % 2 * 16)) {
      this->bytes = bytes, this->warp = b.warp(), this->own_member = b.lane() % 16 / 2;
    }
    KOG_DEVICE void keep(u32 member, u32 k_tiles) {
      HeldOperands<L, 2>::keep(member, k_tiles, [&](int j, Quad(&x)[2]) {
        KOG_UNROLL for (int i = 0; i < 2; ++i) x[i] =
            *(const Quad*)(own + j * SharedOperands<L>::ROUND_BYTES + 128 * i);
      });
    }
  };

  Floats4 sums[2] = {};  // two chains, so that one MFMA need not wait for the last
  u32 rows, members, own;

  KOG_DEVICE Tile(u32 rows_, u32 members_, u32 lane)
      : rows(rows_), members(members_), own((lane / 16 * rows + min(lane % 16, rows - 1)) * 16) {}

  KOG_DEVICE Weights load(RingPosition ring) const {
    return {{*(const Quad*)ring.at(own), *(const Quad*)ring.at(own + 64 * rows)}};
  }

  KOG_DEVICE void multiply(const Weights& w, const Operands& operands, int j) {
    KOG_UNROLL for (int i = 0; i < 4; ++i) {
      sums[i % 2] =
          mfma(typename L::Element(), half_of(w.a[i / 2], i % 2), half_of(operands.x[j][i / 2], i % 2), sums[i % 2]);
    }
  }

  template <class Put>
  KOG_DEVICE void results(u32 lane, Put put) const {
    float totals[4];
    KOG_UNROLL for (int i = 0; i < 4; ++i) totals[i] =
        across_lanes<Sum, 2>(unit_of(typename L::Element(), lane) * (sums[0][i] + sums[1][i]));
    if (lane % 2 == 0 && lane % 16 / 2 < members) {
      KOG_UNROLL for (int i = 0; i < 4; ++i) put(TOKENS > 1 ? lane % 16 / 2 : 0, lane / 16 * 4 + i, totals[i]);
    }
  }
};

}  // namespace kog
