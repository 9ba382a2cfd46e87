// The prompt program's product, on mma.sync: 16 *lines* times 16 *columns*, over 16 halves. Lines are operand A.
#pragma once

#include "attention_tile.h"

namespace kog {

constexpr int OWN_LINES = 2, OWN_RUN = 2;  // a lane's sums are of so many lines, and 4 columns in runs of so many
constexpr int ROW_SKEW = 16;  // bytes between rows in shared memory, which put eight of them in different banks

using Fragment = Quad;
struct Fragments {  // over 32 halves
  Fragment of[2];
};

KOG_DEVICE u32 line_at(u32 lane, int i) { return lane / 4 + 8 * i; }
KOG_DEVICE u32 column_at(u32 lane, int c) { return lane % 4 * 2 + (c / 2 * 8 + c % 2); }
KOG_DEVICE float across_lines(float x) { return across_groups<Sum, 4>(x); }

struct Sums {
  float d[2][4] = {};

  KOG_DEVICE float get(int i, int c) const { return d[c / 2][2 * i + c % 2]; }
  KOG_DEVICE void set(int i, int c, float x) { d[c / 2][2 * i + c % 2] = x; }
  KOG_DEVICE void add(const Fragment& lines, const Fragment& columns) {
    mma_f16(d[0], lines, columns.word[0], columns.word[1]), mma_f16(d[1], lines, columns.word[2], columns.word[3]);
  }
  // For a product over what were its columns.
  KOG_DEVICE Fragment as_lines() const {
    return {{floats_to_halves(d[0][0], d[0][1]), floats_to_halves(d[0][2], d[0][3]), floats_to_halves(d[1][0], d[1][1]),
             floats_to_halves(d[1][2], d[1][3])}};
  }
};

// A lane's place among 16 rows of shared memory.
KOG_DEVICE u32 place_in_lines(u32 lane, u32 pitch) { return lane % 16 * pitch + lane / 16 * 16; }
KOG_DEVICE u32 place_in_columns(u32 lane, u32 pitch) { return (lane / 16 * 8 + lane % 8) * pitch + lane / 8 % 2 * 16; }
KOG_DEVICE Fragments load_fragments(const char* shared, u32 place) {
  return {{load_matrices(shared, place), load_matrices(shared, place + 32)}};
}

// 64 channels of 16 rows, for a product over the rows. Column c of fragment f is channel_at(lane, f, c).
KOG_DEVICE u32 place_across(u32 lane, u32 pitch) { return place_in_lines(lane, pitch); }
KOG_DEVICE u32 channel_at(u32 lane, int f, int c) { return 16 * f + column_at(lane, c); }
template <int PITCH, class Use>
KOG_DEVICE void load_across(const char* shared, u32 place, Use use) {
  KOG_UNROLL for (int f = 0; f < 4; ++f) use(f, load_transposed(shared, place + 32 * f));
}

// From global memory, where at(row, byte) gives an address, for a product with what load_fragments gives.
template <class At>
KOG_DEVICE Fragments fetch_lines(u32 lane, At at) {
  Fragments found;
  KOG_UNROLL for (int i = 0; i < 8; ++i) {
    found.of[i / 4].word[i % 4] = ((const u32*)at(lane / 4 + i % 2 * 8, lane % 4 * 4))[i / 2 * 4];
  }
  return found;
}
// Where both operands are fetched, a lane may take eight neighbours, since a sum has no order.
template <bool COLUMNS, class At>
KOG_DEVICE Fragments fetch_fragments(u32 lane, At at) {
  const Quad rows[2] = {*(const Quad*)at(lane / 4, lane % 4 * 16), *(const Quad*)at(lane / 4 + 8, lane % 4 * 16)};
  Fragments found;
  KOG_UNROLL for (int i = 0; i < 8; ++i) {
    found.of[i / 4].word[i % 4] = rows[COLUMNS ? i / 2 % 2 : i % 2].word[i / 4 * 2 + (COLUMNS ? i % 2 : i / 2 % 2)];
  }
  return found;
}

// Of a row's two times four units of 16 bytes, so that eight lanes' stores to four rows take different banks.
KOG_DEVICE u32 unit_place(u32 half, u32 unit) { return 4 * half + unit; }

// In a quantised k-tile of so many rows.
KOG_DEVICE u32 code_unit(u32 rows, u32 row, u32 quarter, u32 unit) { return (unit * rows + row) * 4 + quarter; }

}  // namespace kog
