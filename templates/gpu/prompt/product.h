// A chunk's operands times a matrix, on the matrix units, in tiles of 128 picks by a row for every two threads.
//
// The weights are decoding's packed copy. In a turn, each thread loads 32 columns of one row, and turns them into
// halves on their way to shared memory, so the products are the same for every format. The next turn's loads are in
// flight meanwhile.
#pragma once

#include "fragments.h"
#include "matmul.h"
#include "prompt/matrices.h"
#include "quantised.h"

namespace kog {

// Weights are multiplied by this, so that small ones and their scales keep their bits in fp16. One that it takes out of
// range spoils its products. A scale of one byte is a power of two, which has no bits to lose.
template <class L>
constexpr KOG_DEVICE float weight_unit() {
  if constexpr (L::SCALED > 0) return sizeof(typename L::Element::Scale) == 1 ? 1 : 256;
  return high_unit(typename L::Element()) > 1 ? 1 : 16;
}

// A token's ROWS operands as halves, and then the power of two that they were divided by.
template <class L, u32 ROWS, class Value>
KOG_DEVICE void make_operands(Worker& b, char* operands, Value value) {
  const float largest =
      reduce_in_lanes<Max, ROWS * L::COLUMNS, WARP_LANES>(b.thread, [&](u32 i) { return abs(value(i)); });
  const u32 exponent = max(to_bits(largest) >> 23 & 255, 15u);
  if (b.thread == 0) *(float*)(operands + 2 * ROWS * L::PADDED) = from_bits((exponent - 14) << 23);
  in_padded_pieces<ROWS, L::COLUMNS, L::PADDED>(b, value, [&](u32 i, const auto& piece) {
    Piece<float, 8> ordered = piece;
    if constexpr (L::SCALED > 0)
      KOG_UNROLL for (u32 c = 0; c < 8; ++c) ordered.of[L::Element::Codes::place(c)] = piece.of[c];
    ((Quad*)operands)[i] = halves_of(ordered, from_bits((268 - exponent) << 23));
  });
}

// One row of a task's packed tiles. kogc/abi/layout.py has their order.
template <class L>
struct PackedRow {
  using Format = typename L::Element;
  struct Plain {
    Quad units[2 * sizeof(Format)];
  };
  static KOG_DEVICE auto codes_of() {
    if constexpr (L::SCALED > 0)
      return QuarterCodes<Format>();
    else
      return Plain();
  }
  struct Quarter {
    decltype(codes_of()) codes;
    u32 scale, fine;
  };
  static constexpr u32 UNITS = sizeof(Quarter::codes.units) / 16;
  const char* task;
  u32 row, height;         // in its tile, and of that
  u32 before, own, whole;  // bytes of a k-tile: in the tiles before its own, in that, and in all

  KOG_DEVICE PackedRow(const char* task_, const RowPlace& place)
      : task(task_), row(place.row % TILE_ROWS), height(min(place.rows - (place.row - row), u32(TILE_ROWS))) {
    before = place.row / TILE_ROWS * k_tile_bytes<L>(TILE_ROWS), own = k_tile_bytes<L>(height);
    whole = place.rows / TILE_ROWS * k_tile_bytes<L>(TILE_ROWS) + k_tile_bytes<L>(place.rows % TILE_ROWS);
  }

  // The first or the second of those from a column on.
  KOG_DEVICE Quarter load(u32 column, u32 second) const {
    const u32 panel = L::PANEL < L::PADDED ? column / L::PANEL * L::PANEL : 0,
              width = min(L::PADDED - panel, u32(L::PANEL));
    const char* const k_tile = task + u64(whole) * (panel / L::K_TILE) + u64(before) * (width / L::K_TILE) +
                               own * ((column - panel) / L::K_TILE);
    const u32 quarter = column % L::K_TILE / QUARTER + second;
    Quarter found = {};
    KOG_UNROLL for (u32 unit = 0; unit < UNITS; ++unit) {
      const u32 at = L::SCALED ? code_unit(height, row, quarter, unit) : (quarter * UNITS + unit) * height + row;
      found.codes.units[unit] = ((const Quad*)k_tile)[at];
    }
    if constexpr (L::SCALED > 0) {
      using KTile = QuantisedKTile<L>;
      KOG_UNROLL for (u32 word = 0; word < KTile::HIGH; ++word) {
        found.codes.high[word] = *(const u32*)(k_tile + KTile::high_at(height, quarter, row, word));
      }
      if constexpr (Format::FINE) found.fine = *(const u16*)(k_tile + KTile::fine_at(height, quarter, row));
      found.scale = *(const typename Format::Scale*)(k_tile + KTile::scale_at(height, quarter, row));
    }
    return found;
  }

  static KOG_DEVICE void decode(const Quarter& quarter, Quad (&halves)[4]) {
    constexpr float UNIT = weight_unit<L>();
    if constexpr (L::SCALED > 0) {
      using Codes = typename Format::Codes;
      const auto twice = [](float x) { return floats_to_halves(x, x); };
      u32 factors[Format::GROUPS], offsets = 0;
      unrolled<Format::GROUPS>(
          [&](int g) { factors[g] = twice(Format::factor(quarter.scale, quarter.fine, g) * UNIT); });
      if constexpr (Format::OFFSET) offsets = twice(Format::offset(quarter.scale, quarter.fine) * UNIT);
      KOG_UNROLL for (int i = 0; i < 16; i += Codes::PAIRS) {
        u32 pairs[Codes::PAIRS];
        quarter.codes.decode(i / Codes::PAIRS, pairs);
        KOG_UNROLL for (int j = 0; j < Codes::PAIRS; ++j) {
          const u32 values = Codes::FACTOR == 1 ? pairs[j] : fma_halves(pairs[j], twice(Codes::FACTOR), 0);
          halves[(i + j) / 4].word[(i + j) % 4] = fma_halves(values, factors[i * Format::GROUPS / 16], offsets);
        }
      }
    } else {
      const auto word = [&](int i) -> u32 { return quarter.codes.units[i / 4].word[i % 4]; };
      KOG_UNROLL for (int i = 0; i < 16; ++i) {
        const auto pair = [](u32 first, u32 second) {
          return floats_to_halves(from_bits(first) * UNIT, from_bits(second) * UNIT);
        };
        if constexpr (sizeof(Format) == 4)
          halves[i / 4].word[i % 4] = pair(word(2 * i), word(2 * i + 1));
        else
          halves[i / 4].word[i % 4] = UNIT == 1 ? word(i) : pair(word(i) << 16, word(i) & 0xffff0000);
      }
    }
  }
};

// Warps form 2 by 4. Each has every second 16 picks, so that a short tile is shared evenly, and WARP_LANES rows.
template <class P, class Operands, class Results>
struct ProductTile {
  using L = typename P::Matrix;
  using Row = PackedRow<L>;
  static constexpr u32 PICKS = 128, ROWS = PROMPT_THREADS / 2, TURN = 64, PITCH = 2 * TURN + ROW_SKEW;
  static constexpr u32 DOWN = PICKS / 32, ACROSS = WARP_LANES / 16, LOADS = PICKS * 8 / PROMPT_THREADS;
  static_assert(PROMPT_WARPS == 8 && L::PADDED % TURN == 0 && L::PANEL % TURN == 0, "this is the tile");
  Worker& b;
  const P& product;
  Operands operands;
  Results results;
  u32 expert, first_pick, picks, item, first_row;
  u32 own_picks = b.warp_in_block() / 4 * 16, own_rows = b.warp_in_block() % 4 * WARP_LANES;
  Sums sums[DOWN][ACROSS] = {};

  KOG_DEVICE bool has(u32 i) const { return own_picks + 32 * i < picks && first_row + own_rows < P::ROWS; }

  KOG_DEVICE void multiply(const char* area) {
    if (!has(0)) return;
    const u32 lines = (ROWS + own_picks) * PITCH + place_in_lines(b.thread, PITCH);
    const u32 rows = own_rows * PITCH + place_in_columns(b.thread, PITCH);
    Fragments weights[2][ACROSS];
    KOG_UNROLL for (u32 i = 0; i < 2 * ACROSS; ++i) {
      weights[i / ACROSS][i % ACROSS] = load_fragments(area, rows + (i % ACROSS * 16 * PITCH + i / ACROSS * 64));
    }
    KOG_UNROLL for (u32 i = 0; i < DOWN; ++i) {
      if (i > 0 && !has(i)) break;
      const Fragments x[2] = {load_fragments(area, lines + i * 32 * PITCH),
                              load_fragments(area, lines + i * 32 * PITCH + 64)};
      KOG_UNROLL for (u32 k = 0; k < 4; ++k) {
        KOG_UNROLL for (u32 j = 0; j < ACROSS; ++j) sums[i][j].add(x[k / 2].of[k % 2], weights[k / 2][j].of[k % 2]);
      }
    }
  }

  KOG_DEVICE void run() {
    char* const area = b.area<(ROWS + PICKS) * PITCH>();
    const RowPlace place = product.place_of(item, first_row + b.in_block / 2);
    const Row row(product.task_of(expert, place), place);
    u32 sources[LOADS];  // in units of 16 bytes. Eight lanes take a pick's operand, and missing picks repeat the last
    KOG_UNROLL for (u32 i = 0; i < LOADS; ++i) {
      const u32 pick = product.pick(first_pick + min(b.in_block / 8 + i * (PROMPT_THREADS / 8), picks - 1));
      sources[i] =
          pick / P::SLOTS * (Operands::BYTES / 16) + P::operand_of(pick, item) * (L::PADDED / 8) + b.thread % 8;
    }
    typename Row::Quarter codes;
    Quad x[LOADS];
    const auto load = [&](u32 column) {
      codes = row.load(column, b.thread % 2);
      KOG_UNROLL for (u32 i = 0; i < LOADS; ++i) x[i] = ((const Quad*)(operands.start + 2 * column))[sources[i]];
    };
    load(0);
    KOG_ROLLED for (u32 column = TURN; column <= L::PADDED; column += TURN) {
      Quad halves[4];
      Row::decode(codes, halves);
      b.sync();
      Quad* const own = (Quad*)(area + b.in_block / 2 * PITCH) + unit_place(b.thread % 2, 0);
      KOG_UNROLL for (u32 i = 0; i < 4; ++i) own[unit_place(0, i)] = halves[i];
      KOG_UNROLL for (u32 i = 0; i < LOADS; ++i) {
        ((Quad*)(area + (ROWS + b.in_block / 8 + i * (PROMPT_THREADS / 8)) *
                            PITCH))[unit_place(b.thread % 8 / 4, b.thread % 4)] = {
            {x[i].word[0], x[i].word[1], x[i].word[2], x[i].word[3]}};  // copied whole, clang would keep it in scratch
      }
      b.sync();  // fault: prompt-tile
      if (column < L::PADDED) load(column);
      multiply(area);
    }
  }

  KOG_DEVICE void store() const {
    float spoiled = 0;  // by any sum that is not finite
    KOG_UNROLL for (u32 line = 0; line < DOWN * OWN_LINES; ++line) {
      const u32 i = line / OWN_LINES, own = own_picks + 32 * i + line_at(b.thread, line % OWN_LINES);
      if (own >= picks) break;
      const u32 pick = product.pick(first_pick + own);
      const float scale =
          *(const float*)(operands.of(pick / P::SLOTS) + 2 * P::OPERANDS * L::PADDED) * (1 / weight_unit<L>());
      float* const to = P::result_of(results, pick, item) + (first_row + own_rows + column_at(b.thread, 0));
      KOG_UNROLL for (u32 c = 0; c < 4 * ACROSS; c += OWN_RUN) {
        const u32 further = c / 4 * 16 + column_at(0, c % 4);
        Piece<float, OWN_RUN> run;
        KOG_UNROLL for (int j = 0; j < OWN_RUN; ++j) {
          run.of[j] = sums[i][c / 4].get(line % OWN_LINES, c % 4 + j) * scale, spoiled = fused(run.of[j], 0, spoiled);
        }
        if (P::PITCH % ROWS == 0 || first_row + own_rows + column_at(b.thread, 0) + further < P::PITCH)
          *(Piece<float, OWN_RUN>*)(to + further) = run;
      }
    }
    if (__builtin_expect(spoiled != 0, 0)) b.reject(BAD_PRODUCT);
  }
};

// Tiles are dealt to the blocks in turn, so those that run together share their operands and their weights in L2.
template <class P, class Operands, class Results>
KOG_DEVICE void multiply_all(Worker& b, const P& product, Operands operands, Results results) {
  using Tile = ProductTile<P, Operands, Results>;
  constexpr u32 ACROSS = (P::ROWS + Tile::ROWS - 1) / Tile::ROWS, EACH = P::ITEMS * ACROSS;
  u32 next = b.index, begin = 0;
  KOG_ROLLED for (u32 expert = 0; expert < max(P::EXPERTS, 1u); ++expert) {
    const u32 end = product.begin_of(expert + 1), tiles = (end - begin + Tile::PICKS - 1) / Tile::PICKS * EACH;
    KOG_ROLLED for (; next < tiles; next += BLOCKS) {
      b.afresh();
      const u32 first = begin + next / EACH * Tile::PICKS;
      Tile tile{b,
                product,
                operands,
                results,
                expert,
                first,
                min(end - first, Tile::PICKS),
                next % EACH / ACROSS,
                next % ACROSS * Tile::ROWS};
      tile.run(), b.afresh(), tile.store();
    }
    next -= tiles, begin = end;
  }
  b.sync();
}

}  // namespace kog
