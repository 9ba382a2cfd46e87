// Matrices from the ring, times the operands of a group of tokens. Warps take a tile's k-tiles in turn, and their sums
// are added in a fixed order, which does not depend on the number of tokens.
//
// A Tile of up to ROWS has:
//
//   Operands                            where a warp has the members' operands; `keep` takes one that has been filled
//   load(ring)                          a k-tile's Weights, in registers
//   multiply(weights, operands, j)      adds the products of the warp's jth k-tile
//   results(lane, put)                  calls put(member, row, sum) in one lane for each
#pragma once

#include "tile.h"
#include "tokens.h"

namespace kog {

static_assert(TILE_ROWS % 16 == 0 && UNIT_BYTES == 16 && K_TILE_COLUMNS == 64, "this is the matrix units' tile");

// Quantised formats' headers bring this.
template <class L, int ROWS, int TOKENS>
struct QuantisedTile;

// fp32 weights are twice the bytes for the same work, so plain FMAs keep up with them.
template <class L, int ROWS, int TOKENS>
struct FloatTile {
  static constexpr u32 EACH = WARP_LANES / TILE_ROWS;  // lanes for a row
  using Operands = SharedOperands<L>;
  using Weights = RingPosition;  // too many to hold
  u32 rows, members, lane;
  float sums[TOKENS] = {};

  KOG_DEVICE FloatTile(u32 rows_, u32 members_, u32 lane_) : rows(rows_), members(members_), lane(lane_) {}
  KOG_DEVICE Weights load(RingPosition ring) const { return ring; }

  KOG_DEVICE void multiply(const Weights& ring, const Operands& operands, int j) {
    KOG_ROLLED for (u32 first = 0; first < 16; first += 4) {
      KOG_UNROLL for (u32 next = 0; next < 4; next += EACH) {
        const u32 unit = first + next + lane / TILE_ROWS;
        const Quad w = *(const Quad*)ring.at((unit * rows + min(lane % TILE_ROWS, rows - 1)) * 16);
        KOG_UNROLL for (u32 m = 0; m < TOKENS; ++m) {
          if (m > 0 && m >= members) break;
          const Quad x = ((const Quad*)operands.k_tile(m, j))[unit];
          KOG_UNROLL for (int i = 0; i < 4; ++i) sums[m] = fused(from_bits(w.word[i]), from_bits(x.word[i]), sums[m]);
        }
      }
    }
  }

  template <class Put>
  KOG_DEVICE void results(u32, Put put) const {
    KOG_UNROLL for (u32 m = 0; m < TOKENS; ++m) {
      const float total = across_groups<Sum, TILE_ROWS>(sums[m]);
      if (lane < ROWS && m < members) put(m, lane, total);
    }
  }
};

template <class L, int ROWS, int TOKENS>
KOG_DEVICE auto make_tile(u32 rows, u32 members, u32 lane) {
  if constexpr (L::SCALED > 0)
    return QuantisedTile<L, ROWS, TOKENS>(rows, members, lane);
  else if constexpr (sizeof(typename L::Element) == 4)
    return FloatTile<L, ROWS, TOKENS>(rows, members, lane);
  else
    return Tile<L, ROWS, TOKENS>(rows, members, lane);
}

template <class L>
constexpr KOG_DEVICE u32 k_tile_bytes(u32 rows) {
  if constexpr (L::SCALED > 0)
    return QuantisedKTile<L>::bytes(rows);
  else
    return rows * L::K_TILE * sizeof(typename L::Element);
}

// Takes a warp through one tile in the ring. In a *round*, each warp has one k-tile. It waits once for as many rounds
// as leave the producer some room, which is the whole of most tiles.
template <class L, int ROWS, u32 RING>
struct TileWalk {
  static constexpr u32 EACH = L::PADDED / L::K_TILE, PADS = L::GROUP > 1 && PIECE_BYTES > UNIT_BYTES;
  static constexpr u32 ROUND_BYTES =
      CONSUMER_WARPS * k_tile_bytes<L>(ROWS) + PADS * (CONSUMER_WARPS / EACH + 1) * PIECE_BYTES;
  static_assert(k_tile_bytes<L>(ROWS) + SLOT_BYTES <= RING, "too small a ring");
  static_assert(RING % SLOT_BYTES == 0, "a ring is whole slots");
  static constexpr u32 FIT = (RING - (RING / 4 > SLOT_BYTES ? RING / 4 : SLOT_BYTES)) / ROUND_BYTES;
  static constexpr u32 WAITS = FIT ? (SHARE<L> + FIT - 1) / FIT : SHARE<L>, RUN = (SHARE<L> + WAITS - 1) / WAITS;
  Block& b;
  u32 bytes, k_tiles, warp = b.warp();
  u32 moved = 0;

  // Where matrices share a panel, each one's part of the tile is padded to whole pieces.
  KOG_DEVICE u32 start_of(u32 k_tile) const {
    return k_tile * bytes + PADS * (k_tile / EACH) * (-(EACH * bytes) % PIECE_BYTES);
  }
  KOG_DEVICE bool has(u32 round) const { return round * CONSUMER_WARPS + warp < k_tiles; }
  KOG_DEVICE void move(u32 to, u32 wanted = 0) {
    b.ring.skip(to - moved, b, wanted, SHARE<L> * ROUND_BYTES), moved = to;
  }

  KOG_DEVICE RingPosition reach(u32 round) {
    if (round % RUN == 0) {
      const u32 from = start_of(round * CONSUMER_WARPS + (FIT ? 0 : warp));
      const u32 wanted = start_of(min((round + RUN - 1) * CONSUMER_WARPS + warp, k_tiles - 1)) + bytes - from;
      round == 0 && FIT ? b.ring.await(wanted, b) : move(from, wanted);  // fault: await-weights
    }
    return b.ring.after(start_of(round * CONSUMER_WARPS + warp) - moved);
  }
  KOG_DEVICE void leave() { move(start_of(k_tiles)); }
};

// An operand that is out of range, or that was not finite to begin with, spoils every row's sum.
KOG_DEVICE float checked_product(Block& b, float sum) {
  if (__builtin_expect(!is_finite(sum), 0)) b.reject(BAD_PRODUCT);
  return sum;
}

// Whoever reads a row adds up its parts. Those are the products of each of so many PICKS, where picked matrices are
// taken apart; or else up to UNFOLDED_ROWS, each warp's.
template <int MOST, int PICKS = 1>
KOG_DEVICE float product(Block& b, const float* products, u32 row) {
  if constexpr (PICKS > 1) {
    float total = products[row];
    KOG_UNROLL for (int pick = 1; pick < PICKS; ++pick) total += products[pick * MOST + row];
    return checked_product(b, total);
  } else {
    return MOST <= UNFOLDED_ROWS ? checked_product(b, sum_of_warps(products + row * CONSUMER_WARPS)) : products[row];
  }
}

// Adds up the warps' parts of a tile's rows, which are in `sums` as [member][row][warp].
template <int MOST, int TOKENS, bool SEVERAL, class Place>
KOG_DEVICE void fold_tile(Block& b, const float* sums, u32 members, u32 rows, float* products, Place place, bool adds) {
  b.sync();
  KOG_UNROLL for (u32 done = 0; done < TOKENS * TILE_ROWS; done += THREADS) {
    const u32 i = done + b.thread;
    if (i >= members * TILE_ROWS || i % TILE_ROWS >= rows) break;
    float& product = products[place(i / TILE_ROWS) * MOST + i % TILE_ROWS];
    product = checked_product(b, (adds ? product : 0) + sum_of_warps(sums + i * CONSUMER_WARPS));
  }
  if constexpr (SEVERAL) b.sync();
}

// Multiplies `rows` <= MOST of the stream by each member's operand, for `product` to read after a barrier. The operands
// take one panel at a time, from fill(member, operand). For several tokens, its own buffers may lie over `sums`, and
// the barrier is here.
//
// Picked matrices whose products are added up are taken APART, unless they share a panel. Each pick then has its own
// products, so the order of the passes does not matter. Several tokens' members are their picks, in runs by expert,
// and `fill` is given a pick's token.
template <class Program, class L, int MOST, bool NORMED, Source SOURCE, class From, class Group, class Fill>
struct MatMul {
  static constexpr int ROWS = MOST < TILE_ROWS ? MOST : TILE_ROWS;
  static constexpr bool SEVERAL = Group::MOST > 1, APART = L::SLOTS > 1 && L::GROUP == 1;
  static constexpr bool FOLDS = APART || MOST > UNFOLDED_ROWS;
  static constexpr int SLOTS = APART ? 1 : L::SLOTS;  // in a pass
  static constexpr bool ONE_PANEL = L::PANEL == L::PADDED && L::GROUP == SLOTS;
  // So many members' polls are in flight. A short operand is put in place in much less than a round trip.
  static constexpr bool IS_SHORT = ONE_PANEL && !L::ROUTED && Arriving<L, From>::WORDS <= SHORT_OPERAND_WORDS;
  static constexpr u32 DEPTH = SOURCE != Source::ANY && IS_SHORT ? POLLED_TOKENS : 1;
  static constexpr int KEPT_ROWS = FOLDS ? TILE_ROWS : (MOST + 15) / 16 * 16;
  // For weights that wait for the operand. A long poll takes some: ptxas holds each word with and without its tag.
  static constexpr int LONG_POLL_BYTES = Arriving<L, From>::WORDS > 16 ? 8 * (Arriving<L, From>::WORDS - 16) : 0;
  static constexpr int SPARE_BYTES = AHEAD_BYTES > LONG_POLL_BYTES ? AHEAD_BYTES - LONG_POLL_BYTES : 0;
  using Start = typename Arriving<L, From>::Start;
  Block& b;
  const Group& group;
  int rows;
  float *operand, *products, *sums, *squares;
  Fill& fill;
  u32 warp = b.thread / WARP_LANES;
  u32 turn = 0;  // one token's tiles alternate between two halves of `sums`, which saves a barrier
  Arriving<L, From> arriving[DEPTH] = {};
  typename Operand<L>::Values gains = {};
  bool is_polling = false, next_in_place = false;

  KOG_DEVICE u32 filler(u32 member) const { return APART && SEVERAL ? group.token(member) : member; }
  KOG_DEVICE u32 first_slot(u32 member) const {
    if constexpr (APART && SEVERAL)
      return group.pick(min(member, group.count - 1)) % L::SLOTS;
    else
      return APART ? member : 0;
  }
  KOG_DEVICE u32 place_of_products(u32 member) const {
    if constexpr (APART && SEVERAL)
      return group.lanes_pick(member);
    else
      return member;
  }

  // Whether a member's operand is still in place: the one before it was the same token, and each was a run.
  KOG_DEVICE bool is_in_place(u32 member) const {
    if constexpr (SOURCE != Source::TOKEN_CHANNEL || !ONE_PANEL || !L::ROUTED || APART || Group::RUN == 1) return false;
    const u32 before = max(member, 1u) - 1;
    return member > 0 && group.token(member) == group.token(before) &&
           group.run_from(member) + group.run_from(before) == 2;
  }

  // The polls of DEPTH members. A missing one repeats the last.
  template <u32 PLACE>
  KOG_DEVICE void start_from(const Operand<L>& panel, u32 first) {
    fill(filler(PLACE ? min(first + PLACE, group.count - 1) : first), Start{arriving[PLACE], panel, gains, PLACE == 0});
    if constexpr (PLACE + 1 < DEPTH) start_from<PLACE + 1>(panel, first);
  }

  // PLACE is member % DEPTH. With `has_next`, it starts the next member's polls.
  template <u32 PLACE>
  KOG_DEVICE void take(const Operand<L>& panel, const Operand<L>& next, u32 member, bool has_started, bool has_next) {
    if constexpr (SOURCE == Source::ANY) {
      fill(filler(member), panel);
    } else {
      if (!has_started) start_from<0>(panel, member);
      const bool in_place = next_in_place;
      typename Operand<L>::Values x = {};
      if (!in_place) arriving[PLACE].await(b, panel, x);
      next_in_place = has_next && is_in_place(member + 1);
      if (has_next && !next_in_place) fill(filler(member + 1), Start{arriving[0], next, gains, false});
      if (!in_place) NORMED ? panel.put_normed(b, x, gains) : panel.put_all(x);
      if (in_place && NORMED && b.lane() < 2) {
        float* const own = panel.squares + b.lane() * CONSUMER_WARPS + warp;
        *own = own[-2 * CONSUMER_WARPS];
      }
    }
  }

  // Up to DEPTH of a run's members.
  template <u32 PLACE, bool POLLS_ON, class Operands, class PanelOf>
  KOG_DEVICE void take_from(Operands& operands, PanelOf panel_of, u32 leader, u32 member, u32 members, u32 k_tiles) {
    const bool has_next = DEPTH == 1 && (POLLS_ON ? leader + member + 1 < group.count : member + 1 < members);
    const bool has_started = DEPTH > 1 ? PLACE > 0 : member > 0 || is_polling;
    take<PLACE>(panel_of(member), panel_of(member + APART), leader + member, has_started, has_next);
    sync_warp();
    operands.keep(member, k_tiles);
    if constexpr (PLACE + 1 < DEPTH)
      if (member + 1 < members)
        take_from<PLACE + 1, POLLS_ON>(operands, panel_of, leader, member + 1, members, k_tiles);
  }

  // Or their registers would be held through the products.
  KOG_DEVICE void forget_polls() {
    arriving[0] = {};
    unrolled<sizeof gains / 4>([&](int i) { Arriving<L, From>::at(gains, i) = 0; });
  }

  // One pass over the matrices, for a run of at most TOKENS members.
  template <int TOKENS>
  KOG_DEVICE void pass(u32 leader, u32 members) {
    using Tile = decltype(make_tile<L, ROWS, TOKENS>(0, 0, 0));
    using Weights = typename Tile::Weights;
    // A lone tile's first weights wait in registers for the operand. Experts' arrive after theirs.
    constexpr bool LONE = !SEVERAL && MOST <= TILE_ROWS && ONE_PANEL && !L::ROUTED && sizeof(typename L::Element) != 4;
    constexpr int FIT = SPARE_BYTES / sizeof(Weights), AHEAD = !LONE ? 0 : FIT < SHARE<L> ? FIT : SHARE<L>;
    // Whether the next run's polls are in flight during the products. Tiles for several leave no registers.
    constexpr bool POLLS_ON = ONE_PANEL && SEVERAL && L::ROUTED && TOKENS == 1;
    // Beside long polls, a full tile of 8-bit codes needs a loop, or ptxas overlaps its k-tiles until it spills.
    constexpr bool CROWDED = POLLS_ON && SHARE<L> > 2 && L::SCALED > 0 && k_tile_bytes<L>(ROWS) > 128 * WARP_LANES;
    static_assert(TOKENS == 1 || SLOTS == 1, "tokens take turns at experts that share a panel");
    float* const own = products + leader * KEPT_ROWS * CONSUMER_WARPS;  // unless it folds
    float* const scales = squares + NORMED * leader * 2 * CONSUMER_WARPS;
    KOG_ROLLED for (int slot = 0; slot < SLOTS; slot += L::GROUP) {
      const u32 pieces = SLOTS % L::GROUP ? min(L::GROUP, SLOTS - slot) : L::GROUP;
      KOG_ROLLED for (int first = 0; first < L::PADDED; first += L::PANEL) {
        const u32 columns = min(L::PANEL, L::PADDED - first), real = min(int(columns), L::COLUMNS - first);
        const u32 k_tiles = pieces * columns / L::K_TILE;
        const bool adds = slot + first > 0;
        typename Tile::Operands operands(b, (char*)operand, members);
        const auto fill_operands = [&] {
          const auto panel_of = [&](u32 member) {
            return Operand<L>{operands.filled_at(member),
                              scales + NORMED * member * 2 * CONSUMER_WARPS,
                              (first_slot(leader + member) + slot) * L::COLUMNS + first,
                              pieces,
                              columns,
                              real,
                              Operand<L>::start_of(b.thread)};
          };
          KOG_ROLLED for (u32 done = 0; done < members; done += DEPTH) {
            take_from<0, POLLS_ON>(operands, panel_of, leader, done, members, k_tiles);
          }
          if (!(is_polling = POLLS_ON)) forget_polls();
        };
        if constexpr (AHEAD == 0) fill_operands();
        KOG_ROLLED for (int row = 0; row < (MOST > TILE_ROWS ? rows : 1); row += TILE_ROWS) {
          const u32 height = min(TILE_ROWS, rows - row);
          Tile tile = make_tile<L, ROWS, TOKENS>(height, members, b.lane());
          TileWalk<L, ROWS, Program::RING_BYTES> walk{b, k_tile_bytes<L>(height), k_tiles};
          Weights ahead[AHEAD + !AHEAD];
          KOG_UNROLL for (int j = 0; j < AHEAD; ++j) ahead[j] = walk.has(j) ? tile.load(walk.reach(j)) : Weights{};
          if constexpr (AHEAD == SHARE<L>) walk.leave();
          if constexpr (AHEAD > 0) fill_operands();
          const auto multiply = [&](int j, const Weights& weights) {
            tile.multiply(weights, operands, j);  // fault: multiply
          };
          if constexpr ((TOKENS > 1 || CROWDED) && !Tile::Operands::HELD) {  // a k-tile is long enough to bear a loop
            KOG_ROLLED for (int j = 0; walk.has(j); ++j) multiply(j, tile.load(walk.reach(j)));
          } else {
            KOG_UNROLL for (int j = 0; j < SHARE<L>; ++j) {
              if (walk.has(j)) multiply(j, j < AHEAD ? ahead[j] : tile.load(walk.reach(j)));
            }
          }
          float* const parts = FOLDS ? sums + turn * TILE_ROWS * CONSUMER_WARPS : own + row * CONSUMER_WARPS;
          tile.results(b.lane(), [&](u32 member, u32 r, float sum) {
            float& part = parts[(member * KEPT_ROWS + r) * CONSUMER_WARPS + warp];
            if constexpr (NORMED && IN_HALVES<L>) sum *= scales[(2 * member + 1) * CONSUMER_WARPS + warp];
            part = adds && !FOLDS ? part + sum : sum;
          });
          if constexpr (AHEAD < SHARE<L>) walk.leave();
          const auto place = [&](u32 member) { return place_of_products(leader + member); };
          if constexpr (FOLDS)
            fold_tile<MOST, TOKENS, SEVERAL>(b, parts, members, height, products + row, place, adds), turn ^= !SEVERAL;
        }
      }
      if constexpr (L::GROUP == 1 && PIECE_BYTES > UNIT_BYTES)
        b.ring.skip(-b.ring.offset % PIECE_BYTES, b, 0, PIECE_BYTES);
    }
  }

  KOG_DEVICE void run() {
    if constexpr (!SEVERAL && APART) {
      KOG_ROLLED for (u32 slot = 0; slot < L::SLOTS; ++slot) pass<1>(slot, 1);
    } else if constexpr (!SEVERAL || !L::ROUTED) {
      pass<Group::RUN>(0, SEVERAL ? group.count : 1);
    } else {
      KOG_ROLLED for (u32 leader = 0, members; leader < group.count; leader += members) {
        members = group.run_from(leader);
        if constexpr (Group::RUN > 1)
          if (members > 1) {
            pass<Group::RUN>(leader, members);
            continue;
          }
        pass<1>(leader, 1);  // which most experts take
      }
    }
    if constexpr (SEVERAL && !FOLDS) b.sync();
  }
};

template <class Program, class L, int MOST, bool NORMED = false, Source SOURCE = Source::ANY, class From = Channel<u32>,
          class Group, class Fill>
KOG_DEVICE void matmul(Block& b, const Group& group, int rows, float* operand, float* products, float* sums,
                       float* squares, Fill fill) {
  MatMul<Program, L, MOST, NORMED, SOURCE, From, Group, Fill>{b, group, rows, operand, products, sums, squares, fill}
      .run();
}

}  // namespace kog
