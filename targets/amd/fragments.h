// The prompt program's product, on MFMA: 16 *lines* times 16 *columns*, over 16 halves. Lines are operand B.
#pragma once

#include "attention_tile.h"

namespace kog {

constexpr int OWN_LINES = 1, OWN_RUN = 4;  // a lane's sums are of so many lines, and 4 columns in runs of so many
constexpr int ROW_SKEW = 32;  // bytes between rows in LDS, which serves four lanes of each of two quarters together

using Fragment = u64;
struct Fragments {  // over 32 halves, of which a lane has eight neighbours; their order does not matter to a sum
  Fragment of[2];
};

KOG_DEVICE u32 line_at(u32 lane, int) { return lane % 16; }
KOG_DEVICE u32 column_at(u32 lane, int c) { return lane / 16 * 4 + c; }
KOG_DEVICE float across_lines(float x) { return across_lanes<Sum, 16>(x); }

struct Sums {
  Floats4 d = {};

  KOG_DEVICE float get(int, int c) const { return d[c]; }
  KOG_DEVICE void set(int, int c, float x) { d[c] = x; }
  KOG_DEVICE void add(Fragment lines, Fragment columns) { d = mfma_f16(columns, lines, d); }
  // For a product over what were its columns.
  KOG_DEVICE Fragment as_lines() const {
    return u64(floats_to_halves(d[2], d[3])) << 32 | floats_to_halves(d[0], d[1]);
  }
};

// A lane's place among 16 rows of LDS.
KOG_DEVICE u32 place_in_lines(u32 lane, u32 pitch) { return lane % 16 * pitch + lane / 16 * 16; }
KOG_DEVICE u32 place_in_columns(u32 lane, u32 pitch) { return place_in_lines(lane, pitch); }
KOG_DEVICE Fragments load_fragments(const char* start, u32 place) {
  const Quad both = *(const Quad*)(start + place);
  return {{half_of(both, 0), half_of(both, 1)}};
}

// 64 channels of 16 rows, for a product over the rows. Column c of fragment f is channel_at(lane, f, c).
KOG_DEVICE u32 place_across(u32 lane, u32 pitch) { return lane / 16 * 4 * pitch + lane % 16 * 8; }
KOG_DEVICE u32 channel_at(u32 lane, int f, int c) { return 4 * column_at(lane, c) + f; }
template <int PITCH, class Use>
KOG_DEVICE void load_across(const char* shared, u32 place, Use use) {
  u64 rows[4];
  KOG_UNROLL for (int r = 0; r < 4; ++r) rows[r] = *(const u64*)(shared + place + r * PITCH);
  KOG_UNROLL for (int f = 0; f < 4; ++f) {
    const auto pair = [&](int r) {
      return pick_bytes(u32(rows[r] >> f / 2 * 32), u32(rows[r + 1] >> f / 2 * 32), f % 2 ? 0x7632 : 0x5410);
    };
    use(f, u64(pair(2)) << 32 | pair(0));
  }
}

// From global memory, where at(row, byte) gives an address.
template <bool COLUMNS, class At>
KOG_DEVICE Fragments fetch_fragments(u32 lane, At at) {
  return load_fragments(at(lane % 16, lane / 16 * 16), 0);
}

template <class At>
KOG_DEVICE Fragments fetch_lines(u32 lane, At at) {
  return fetch_fragments<false>(lane, at);
}

// Of a row's two times four units of 16 bytes, so that eight lanes' stores to four rows take different banks.
KOG_DEVICE u32 unit_place(u32 half, u32 unit) { return 2 * unit + half; }

// In a quantised k-tile of so many rows.
KOG_DEVICE u32 code_unit(u32 rows, u32 row, u32 quarter, u32 unit) { return (4 * unit + quarter) * rows + row; }

}  // namespace kog
