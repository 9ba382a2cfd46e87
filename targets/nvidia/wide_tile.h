// The tiles of tile.h for several tokens, whose operands lie APART bytes apart.
#pragma once

#include "tile.h"

namespace kog {

// Operand B's eight columns take the high and low halves of four tokens. A column's results depend on no other column,
// so those of missing tokens may hold anything.
template <class Element, int APART>
struct WideTile {
  static constexpr int GROUPS = (STEP_TOKENS + 3) / 4;
  float sums[GROUPS][2][4] = {};
  u32 members, own[4];
  const char* operands[GROUPS];

  KOG_DEVICE WideTile(u32 rows, u32 members_, const char* first, u32 lane) : members(members_) {
    KOG_UNROLL for (int i = 0; i < 4; ++i) {
      own[i] = opaque(((2 * i + lane / 16) * rows + min(lane % 16, rows - 1)) * 16);
    }
    KOG_UNROLL for (int g = 0; g < GROUPS; ++g) {
      operands[g] = first + opaque(min(4 * g + lane % 8 / 2, members - 1) * APART + lane / 8 * 32 + lane % 2 * 16);
    }
  }

  KOG_DEVICE void multiply(RingPosition ring, u32 step) {
    Quad a[4];
    KOG_UNROLL for (int i = 0; i < 4; ++i) a[i] = load_matrices(ring.at(own[i]));
    KOG_UNROLL for (u32 g = 0; g < GROUPS; ++g) {
      if (g > 0 && 4 * g >= members) break;
      Quad x[2];
      KOG_UNROLL for (int i = 0; i < 2; ++i) x[i] = load_matrices(operands[g] + 256 * step + 128 * i);
      KOG_UNROLL for (int i = 0; i < 4; ++i) {
        mma(Element(), sums[g][i % 2], a[i], x[i / 2].word[i % 2 * 2], x[i / 2].word[i % 2 * 2 + 1]);
      }
    }
  }

  // by_row[member][row].
  KOG_DEVICE void store(float* by_row, u32 lane) const {
    KOG_UNROLL for (u32 g = 0; g < GROUPS; ++g) {
      if (4 * g + lane % 4 >= members) break;
      KOG_UNROLL for (int r = 0; r < 2; ++r) {
        by_row[(4 * g + lane % 4) * TILE_ROWS + lane / 4 + 8 * r] = row_sum(Element(), sums[g], r);
      }
    }
  }
};

}  // namespace kog
