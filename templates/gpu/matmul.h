// Matrices from the ring, times the operands of a group of tokens. Warps take a tile's k-tiles in turn, and then add
// their sums in a fixed order, which does not depend on the number of tokens.
#pragma once

#include "tile.h"
#include "tokens.h"

namespace kog {

static_assert(TILE_ROWS == 16 && UNIT_BYTES == 16 && K_TILE_COLUMNS == 64, "this is the matrix units' tile");

// A quantised format's header brings these.
template <class L>
struct QuantisedKTile;
template <class L, int TOKENS, int APART>
struct QuantisedTile;

// Truncated: the low half recovers the rest, and rounding by adding would carry a NaN into the sign.
KOG_DEVICE bf16 narrow(bf16, float x) { return {u16(to_bits(x) >> 16)}; }
KOG_DEVICE f16 narrow(f16, float x) { return {float_to_half(x)}; }

// Four bytes a column: for every 8 columns, their high halves and then what those leave over.
template <class L>
struct Operand {
  char* bytes;

  template <class Half>
  KOG_DEVICE void split(u32 half, float value) const {
    const Half high = narrow(Half(), value * (1 / high_unit(Half())));
    ((Half*)bytes)[half] = high, ((Half*)bytes)[half + 8] = narrow(Half(), value - high_unit(Half()) * to_float(high));
  }

  KOG_DEVICE void place(u32 column, float value) const {
    if constexpr (L::SCALED > 0)
      split<f16>(QuantisedKTile<L>::half_of(column), value);
    else if constexpr (sizeof(typename L::Element) == 2)
      split<typename L::Element>(column / 8 * 16 + column % 8, value);
    else
      ((float*)bytes)[column] = value;
  }

  // Where matrices share a panel, each has its own padding.
  KOG_DEVICE void put(u32 i, float value) const {
    place(L::GROUP > 1 ? i + i / L::COLUMNS * (L::PADDED - L::COLUMNS) : i, value);
  }
};

// fp32 weights are twice the bytes for the same work, so plain FMAs keep up with them.
template <int TOKENS, int APART>
struct Tile<f32, TOKENS, APART> {
  u32 rows, members;
  const char* operands;
  u32 lane;
  float sums[TOKENS] = {};

  KOG_DEVICE Tile(u32 rows_, u32 members_, const char* operands_, u32 lane_)
      : rows(rows_), members(members_), operands(operands_), lane(lane_) {}

  KOG_DEVICE void multiply(RingPosition ring, u32 k_tile) {
    constexpr u32 EACH = WARP_LANES / 16, UNROLLED = TOKENS > 1 ? EACH : 16;  // tokens give enough loads in flight
    KOG_ROLLED for (u32 first = 0; first < 16; first += UNROLLED) {
      KOG_UNROLL for (u32 next = 0; next < UNROLLED; next += EACH) {
        const u32 unit = first + next + lane / 16;
        const Quad w = *(const Quad*)ring.at((unit * rows + min(lane % 16, rows - 1)) * 16);
        KOG_UNROLL for (u32 m = 0; m < TOKENS; ++m) {
          if (m > 0 && m >= members) break;
          const Quad x = ((const Quad*)(operands + m * APART))[16 * k_tile + unit];
          KOG_UNROLL for (int i = 0; i < 4; ++i) sums[m] += from_bits(w.word[i]) * from_bits(x.word[i]);
        }
      }
    }
  }

  // by_row[member][row].
  KOG_DEVICE void store(float* by_row, u32) const {
    KOG_UNROLL for (u32 m = 0; m < TOKENS; ++m) {
      const float total = across_groups<Sum, 16>(sums[m]);
      if (lane < 16) by_row[m * TILE_ROWS + lane] = total;
    }
  }
};

// A warp takes several k-tiles for one turn of the ring's bookkeeping, if that makes no warp's share longer, and all
// fit the ring.
template <class L>
constexpr KOG_DEVICE int k_tiles_at_once() {
  constexpr int K_TILES = L::GROUP * L::PANEL / L::K_TILE, SHARE = (K_TILES + CONSUMER_WARPS - 1) / CONSUMER_WARPS;
  int run = L::SCALED > 0 ? 2 : 4;
  while (run > 1 && (SHARE % run || L::PADDED / L::K_TILE % run || L::PANEL / L::K_TILE % run ||
                     run * CONSUMER_WARPS * Ring::LARGEST_K_TILE > RING_BYTES))
    run /= 2;
  return run;
}

// Leaves this warp's share of one tile's sums in `by_row`. The tile has `pieces` from as many matrices, each of `each`
// k-tiles.
template <class L, class T>
KOG_DEVICE void stream_tile(Block& b, T tile, u32 height, u32 pieces, u32 each, float* by_row, u32 warp) {
  constexpr int EACH = L::PADDED / L::K_TILE, RUN = k_tiles_at_once<L>();
  static_assert(RUN * Ring::LARGEST_K_TILE + SLOT_BYTES <= LEAST_RING_BYTES, "too small a ring");
  u32 k_tile_bytes;
  if constexpr (L::SCALED > 0)
    k_tile_bytes = opaque_uniform(QuantisedKTile<L>::bytes(height));
  else
    k_tile_bytes = opaque_uniform(height * L::K_TILE * sizeof(typename L::Element));
  const u32 k_tiles = pieces * each,
            padding = L::GROUP > 1 && PIECE_BYTES > UNIT_BYTES ? -(each * k_tile_bytes) % PIECE_BYTES : 0;
  const auto start_of = [&](u32 k_tile) { return k_tile * k_tile_bytes + k_tile / EACH * padding; };
  constexpr u32 ROUND = CONSUMER_WARPS * RUN;
  u32 k_tile = warp * RUN;
  KOG_ROLLED for (u32 by = start_of(k_tile); k_tile < k_tiles; k_tile += ROUND) {
    b.ring.skip(by, b, RUN * k_tile_bytes);  // fault: await-weights
    KOG_UNROLL for (int i = 0; i < RUN; ++i)
        tile.multiply(b.ring.after(i * k_tile_bytes), k_tile + i);  // fault: multiply
    by = ROUND * k_tile_bytes + (k_tile % EACH + ROUND) / EACH * padding;
  }
  b.ring.skip(start_of(k_tiles) - (k_tile < ROUND ? 0 : start_of(k_tile - ROUND)),
              b);  // past the other warps' last ones
  tile.store(by_row, b.lane());
}

// An operand that is out of range, or that was not finite to begin with, spoils every row's sum.
KOG_DEVICE float checked_product(Block& b, float sum) {
  if (__builtin_expect(!is_finite(sum), 0)) b.reject(BAD_PRODUCT);
  return sum;
}

// products[member][r] = row r of the stream times the member's operand, for r < rows <= MOST. The operands take one
// panel at a time, from fill(member, first, count, operand), whose own buffers may lie over `sums`. For several
// tokens it ends in a barrier.
template <class L, int MOST, class Group, class Fill>
KOG_DEVICE void matmul(Block& b, const Group& group, int rows, float* operands, float* products, float* sums,
                       Fill fill) {
  constexpr int TOKENS = Group::MOST, APART = 4 * L::GROUP * L::PANEL + OPERAND_SKEW, SHARE = TOKENS * TILE_ROWS;
  static_assert(TOKENS == 1 || L::SLOTS == 1, "tokens that add up several experts take them apart");
  const u32 members = TOKENS > 1 ? group.count : 1;
  KOG_ROLLED for (int slot = 0; slot < L::SLOTS; slot += L::GROUP) {
    const u32 pieces = L::SLOTS % L::GROUP ? min(L::GROUP, L::SLOTS - slot) : L::GROUP;
    KOG_ROLLED for (int first = 0; first < L::PADDED; first += L::PANEL) {
      // The last tile's barrier has seen every warp finish with the panel before.
      constexpr u32 PADDING = L::PADDED - L::COLUMNS;
      const u32 columns = min(L::PANEL, L::PADDED - first), real = min(int(columns), L::COLUMNS - first);
      KOG_ROLLED for (u32 member = 0; member < members; ++member) {
        const Operand<L> operand{(char*)operands + member * APART};
        fill(member, u32(slot * L::COLUMNS + first), pieces * real, operand);
        if constexpr (PADDING > 0)
          for (u32 i = b.thread; i < pieces * (columns - real); i += THREADS)
            operand.place(i / PADDING * L::PADDED + real + i % PADDING, 0);
      }
      b.sync();
      const u32 warp = b.warp();
      KOG_ROLLED for (int row = 0; row < rows; row += TILE_ROWS) {
        const u32 height = min(TILE_ROWS, rows - row);
        // One token's tiles alternate between two halves, which saves a barrier. Several have no room for that.
        float* by_row = sums + (TOKENS > 1 ? 0 : u32(row) / TILE_ROWS % 2 * (CONSUMER_WARPS * SHARE));
        const auto stream = [&](auto tile) {
          stream_tile<L>(b, tile, height, pieces, columns / L::K_TILE, by_row + warp * SHARE, warp);
        };
        if constexpr (L::SCALED > 0)
          stream(QuantisedTile<L, TOKENS, APART>(height, members, (char*)operands, b.reserved().zeros, b.lane()));
        else
          stream(Tile<typename L::Element, TOKENS, APART>(height, members, (char*)operands, b.lane()));
        b.sync();
        KOG_UNROLL for (u32 done = 0; done < SHARE; done += THREADS) {
          const u32 i = done + b.thread;
          if (i >= members * TILE_ROWS || i % TILE_ROWS >= height) break;
          float& product = products[i / TILE_ROWS * MOST + row + i % TILE_ROWS];
          float sum = slot + first > 0 ? product : 0;
          KOG_UNROLL for (int w = 0; w < CONSUMER_WARPS; ++w) sum += by_row[w * SHARE + i];
          product = checked_product(b, sum);
        }
        if constexpr (TOKENS > 1) b.sync();
      }
    }
    if constexpr (L::GROUP == 1 && PIECE_BYTES > UNIT_BYTES) b.ring.skip(-b.ring.offset % PIECE_BYTES, b);
  }
}

}  // namespace kog
