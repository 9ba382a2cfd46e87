// A wide step's products. Each member's sums are made as `matvec` makes them, in the same order.
#pragma once

#include "matvec.h"
#include "wide.h"
#include "wide_tile.h"

namespace kog {

// A quantised format's header brings this.
template <class L, int APART>
struct WideQuantisedTile;

template <int APART>
struct WideTile<f32, APART> {
  u32 rows, members;
  const char* operands;
  u32 lane;
  float sums[STEP_TOKENS] = {};

  KOG_DEVICE WideTile(u32 rows_, u32 members_, const char* operands_, u32 lane_)
      : rows(rows_), members(members_), operands(operands_), lane(lane_) {}

  KOG_DEVICE void multiply(RingPosition ring, u32 step) {
    KOG_ROLLED for (u32 unit = lane / 16; unit < 16; unit += WARP_LANES / 16) {
      const Quad w = *(const Quad*)ring.at((unit * rows + min(lane % 16, rows - 1)) * 16);
      KOG_UNROLL for (u32 m = 0; m < STEP_TOKENS; ++m) {
        if (m >= members) break;
        const Quad x = ((const Quad*)(operands + m * APART))[16 * step + unit];
        KOG_UNROLL for (int i = 0; i < 4; ++i) sums[m] += from_bits(w.word[i]) * from_bits(x.word[i]);
      }
    }
  }

  KOG_DEVICE void store(float* by_row, u32) const {
    KOG_UNROLL for (u32 m = 0; m < STEP_TOKENS; ++m) {
      const float total = across_groups<Sum, 16>(sums[m]);
      if (lane < 16) by_row[m * TILE_ROWS + lane] = total;
    }
  }
};

// products[member][MOST]. prepare(member, supply) readies a member's operand, and calls supply with the `fill` of
// `matvec`. It runs again for each panel, as there is room for no more, and its buffers may lie over `by_row`.
template <class L, int MOST, class Turn, class Prepare>
KOG_DEVICE void wide_matvec(Block& b, const Turn& turn, int rows, float* area, float* products, float* by_row,
                            Prepare prepare) {
  constexpr int APART = 4 * L::PANEL + OPERAND_SKEW, SHARE = STEP_TOKENS * TILE_ROWS;
  static_assert(L::SLOTS == 1, "tokens that add up several experts take them apart");
  KOG_ROLLED for (int first = 0; first < L::PADDED; first += L::PANEL) {
    const u32 columns = min(L::PANEL, L::PADDED - first), real = min(int(columns), L::COLUMNS - first);
    KOG_ROLLED for (u32 member = 0; member < turn.count; ++member) {
      prepare(member, [&](auto fill) {
        const Operand<L> operand{(char*)area + member * APART};
        fill(u32(first), real, operand);
        if constexpr (L::PADDED > L::COLUMNS)
          for (u32 i = real + b.thread; i < columns; i += THREADS) operand.place(i, 0);
      });
    }
    b.sync();
    const u32 warp = b.warp();
    KOG_ROLLED for (int row = 0; row < rows; row += TILE_ROWS) {
      const u32 height = min(TILE_ROWS, rows - row);
      const auto stream = [&](auto tile) {
        stream_tile<L>(b, tile, height, 1, columns / L::STEP, by_row + warp * SHARE, warp);
      };
      if constexpr (L::SCALED > 0)
        stream(WideQuantisedTile<L, APART>(height, turn.count, (char*)area, b.reserved().zeros, b.lane()));
      else
        stream(WideTile<typename L::Element, APART>(height, turn.count, (char*)area, b.lane()));
      b.sync();
      for (u32 i = b.thread; i < turn.count * TILE_ROWS; i += THREADS) {
        if (i % TILE_ROWS >= height) continue;
        float& product = products[i / TILE_ROWS * MOST + row + i % TILE_ROWS];
        float sum = first > 0 ? product : 0;
        KOG_UNROLL for (int w = 0; w < CONSUMER_WARPS; ++w) sum += by_row[w * SHARE + i];
        product = checked_product(b, sum);
      }
      b.sync();
    }
  }
  if constexpr (PIECE_BYTES > UNIT_BYTES) b.ring.skip(-b.ring.offset % PIECE_BYTES, b);
}

}  // namespace kog
