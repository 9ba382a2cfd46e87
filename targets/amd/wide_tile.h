// The tiles of tile.h for several tokens, whose operands lie APART bytes apart.
#pragma once

#include "tile.h"

namespace kog {

static_assert(STEP_TOKENS <= 8, "operand B has 16 columns");

// Each token has two of operand B's columns, for its high and low halves. Columns to spare repeat the last token's.
template <class Element, int APART>
struct WideTile : Tile<Element> {
  u32 members;

  KOG_DEVICE WideTile(u32 rows, u32 members_, const char* first, u32 lane)
      : Tile<Element>(rows, first + min(lane % 16 / 2, members_ - 1) * APART, lane), members(members_) {}

  // by_row[member][row].
  KOG_DEVICE void store(float* by_row, u32 lane) const {
    KOG_UNROLL for (int i = 0; i < 4; ++i) {
      const float sum = across_lanes<Sum, 2>(unit_of(Element(), lane) * (this->sums[0][i] + this->sums[1][i]));
      if (lane % 2 == 0 && lane % 16 / 2 < members) by_row[lane % 16 / 2 * TILE_ROWS + lane / 16 * 4 + i] = sum;
    }
  }
};

}  // namespace kog
