// Quantised codes as pairs of halves, in registers, for the matrix units. A lane takes a quarter of a k-tile: 32
// columns of one row, which lie under one scale. Each quarter has two columns of operand B to itself, for the
// activation's high and low halves, and lanes of other quarters give them zeros. So sums stay apart by quarter, and are
// scaled once a k-tile.
#pragma once

#include "operand.h"

namespace kog {

constexpr int QUARTER = 32;

// A Decoder gives a word's codes in PAIRS registers, as 1 / FACTOR of their values; column c's is half number place(c).
template <class Format>
struct Decoder;

struct Nibbles {
  static constexpr int PAIRS = 4;
  static constexpr KOG_DEVICE u32 place(u32 c) { return c / 8 * 8 + c % 4 * 2 + c % 8 / 4; }
};

// One k-tile of a tile of `rows`, at the ring's position. kogc/abi/layout.py has the same numbers.
template <class L>
struct QuantisedKTile {
  using Format = typename L::Element;
  using Scale = typename Format::Scale;
  static constexpr int UNITS = Format::BITS / 4,
                       ROW_BYTES = L::K_TILE * Format::BITS / 8;  // 16-byte units in a quarter
  static_assert(L::K_TILE == 4 * QUARTER && L::SCALED % QUARTER == 0, "a k_tile is four quarters");

  static constexpr KOG_DEVICE u32 scale_stride(u32 rows) { return (rows + 3) / 4 * 4 * sizeof(Scale); }
  static constexpr KOG_DEVICE u32 bytes(u32 rows) {
    return rows * ROW_BYTES + (L::K_TILE / L::SCALED * scale_stride(rows) + 15) / 16 * 16;
  }
  static constexpr KOG_DEVICE u32 scale_at(u32 rows, u32 quarter, u32 row) {
    return rows * ROW_BYTES + quarter * QUARTER / L::SCALED * scale_stride(rows) + row * sizeof(Scale);
  }

  // A k-tile's operand is [8 halves of a quarter's 32][quarter][high or low]: 16 bytes for each of B's first 8 columns.
  static constexpr KOG_DEVICE u32 half_of(u32 column) {
    const u32 place = Decoder<Format>::place(column % QUARTER);
    return column / L::K_TILE * 2 * L::K_TILE + place / 8 * 64 + column % L::K_TILE / QUARTER * 16 + place % 8;
  }

  // A lane's part of operand B: one term of one quarter, or else zeros.
  struct Activations {
    const char* first;
    u32 stride;

    KOG_DEVICE Activations(Block& b, const char* k_tile, u32 quarter, u32 term, bool wanted)
        : first(b.shared +
                opaque((wanted ? k_tile + 32 * quarter + 16 * term : (const char*)b.reserved().zeros) - b.shared)),
          stride(opaque(wanted)) {}

    // One of the four of the warp's jth k-tile. `further` is the way to another token's operand.
    KOG_DEVICE Quad load(int j, u32 quad, u32 further = 0) const {
      return ((const Quad*)(first + stride * (j * SharedOperands<L>::ROUND_BYTES + further)))[8 * quad];
    }
  };
};

}  // namespace kog
