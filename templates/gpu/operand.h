// A panel of an operand, in the matrix units' format. Each warp multiplies by every CONSUMER_WARPS-th k-tile, and makes
// just those columns, as their words arrive. So no barrier lies between a poll and its products.
#pragma once

#include "handoff.h"
#include "layout.h"

namespace kog {

// Quantised formats' headers bring this.
template <class L>
struct QuantisedKTile;

// A warp's k-tiles of a whole panel.
template <class L>
constexpr int SHARE = (L::GROUP * L::PANEL / L::K_TILE + CONSUMER_WARPS - 1) / CONSUMER_WARPS;
// Whether an operand is held in fp16, and so has to be kept within its range.
template <class L>
constexpr bool IN_HALVES = L::SCALED > 0 || high_unit(typename L::Element()) > 1;

// Two values' high terms in one word, and their low terms in another.
struct Split {
  u32 high, low;
};
// Truncated: the low term recovers the rest, and rounding by adding would carry a NaN into the sign.
KOG_DEVICE Split split(bf16, float x, float y) {
  const auto tops = [](float first, float second) { return pick_bytes(to_bits(first), to_bits(second), 0x7632); };
  const auto rest = [](float value) { return value - from_bits(to_bits(value) & 0xffff0000); };
  return {tops(x, y), tops(rest(x), rest(y))};
}
KOG_DEVICE Split split(f16, float x, float y) {
  constexpr float UNIT = high_unit(f16());
  const u32 high = floats_to_halves(x * (1 / UNIT), y * (1 / UNIT));
  return {high,
          floats_to_halves(fused(-UNIT, half_to_float(u16(high)), x), fused(-UNIT, half_to_float(high >> 16), y))};
}

// A slice of an exchange, of which each rank's term is APART words after the last.
template <int TERMS, int APART>
struct RankTerms {
  Channel<Packet<u32>> from;
};
template <int TERMS, int APART>
KOG_DEVICE RankTerms<TERMS, APART> terms_of(Channel<Packet<u32>> from) {
  return {from};
}
template <class From>
constexpr int TERMS_IN = 1;
template <int TERMS, int APART>
constexpr int TERMS_IN<RankTerms<TERMS, APART>> = TERMS;

// The panel has `pieces` from as many matrices, each of `columns`, of which `real` are no padding.
template <class L>
struct Operand {
  static constexpr u32 WIDTH = 2 - L::COLUMNS % 2, SPAN = WIDTH * WARP_LANES;  // columns of a lane, and of a warp
  static constexpr u32 TURNS = (SHARE<L> * L::K_TILE + SPAN - 1) / SPAN;
  using Values = float[TURNS][WIDTH];

  char* bytes;
  float* squares;  // for a norm: each warp's sum, and then what its products are to be multiplied by
  u32 first, pieces, columns, real;
  u32 start;  // this lane's first place in the panel

  static constexpr KOG_DEVICE u32 spread(u32 own) {
    return own / L::K_TILE * CONSUMER_WARPS * L::K_TILE + own % L::K_TILE;
  }
  static KOG_DEVICE u32 start_of(u32 thread) {
    return thread / WARP_LANES * L::K_TILE + spread(thread % WARP_LANES * WIDTH);
  }
  KOG_DEVICE u32 place(u32 turn) const { return start + spread(turn * SPAN); }
  KOG_DEVICE bool is_real(u32 turn) const {
    if (L::PADDED == L::COLUMNS || is_inside(turn)) return true;
    return L::GROUP > 1 ? place(turn) % L::PADDED < L::COLUMNS : place(turn) < real;
  }
  // A lane in the padding, or beyond the panel, reads some other column again.
  KOG_DEVICE u32 column(u32 turn) const {
    const u32 padding = L::GROUP > 1 ? place(turn) / L::PADDED * (L::PADDED - L::COLUMNS) : 0;
    return first + (is_inside(turn) ? place(turn) : min(place(turn) - padding, pieces * real - WIDTH));
  }
  // In every lane, and in every panel.
  static constexpr KOG_DEVICE bool is_inside(u32 turn) {
    const u32 end = (CONSUMER_WARPS - 1) * L::K_TILE + spread((turn + 1) * SPAN - 1) + 1;
    return end <= (L::GROUP > 1 && L::PADDED == L::COLUMNS ? ((L::SLOTS - 1) % L::GROUP + 1) * L::COLUMNS
                                                           : L::COLUMNS - (L::PADDED - 1) / L::PANEL * L::PANEL);
  }

  // Four bytes a column: for every 8 columns, their high terms and then their low terms.
  static constexpr KOG_DEVICE u32 half_of(u32 place) {
    if constexpr (L::SCALED > 0)
      return QuantisedKTile<L>::half_of(place);
    else
      return place / 8 * 16 + place % 8;
  }
  KOG_DEVICE void put(u32 turn, float x, float y) const {
    const bool is_beyond = !is_inside(turn) && place(turn) >= pieces * columns;
    if (!is_real(turn)) x = y = 0;
    if constexpr (L::SCALED == 0 && sizeof(typename L::Element) == 4) {
      if (!is_beyond) ((float*)bytes)[place(turn) + WIDTH - 1] = y, ((float*)bytes)[place(turn)] = x;
    } else {
      Split terms = IN_HALVES<L> ? split(f16(), x, y) : split(bf16(), x, y);
#ifdef KOG_NVIDIA
      if (!is_inside(turn)) terms = {opaque(terms.high), opaque(terms.low)};  // so two stores need no branch
#endif
      if (is_beyond) return;
      u16* const at = (u16*)bytes + half_of(start) + half_of(spread(turn * SPAN));
      if constexpr (WIDTH == 2 && half_of(1) == 1)
        *(u32*)at = terms.high, *(u32*)(at + 8) = terms.low;
      else
        KOG_UNROLL for (u32 i = 0; i < WIDTH; ++i) at[half_of(i)] = terms.high >> 16 * i,
                                                   at[half_of(i) + 8] = terms.low >> 16 * i;
    }
  }

  template <class Value>
  KOG_DEVICE void evaluate(Values& values, Value value) const {
    KOG_UNROLL for (u32 turn = 0; turn < TURNS; ++turn) {
      // So compilers see that a clamped pair is aligned too, and load it at once.
      const u32 own = is_inside(turn) || WIDTH == 1 ? column(turn) : opaque(column(turn) / WIDTH) % (1 << 24) * WIDTH;
      KOG_UNROLL for (u32 i = 0; i < WIDTH; ++i) values[turn][i] = value(own | i);
    }
  }
  KOG_DEVICE u32 further(u32 turn) const { return is_inside(turn) ? spread(turn * SPAN) : column(turn) - column(0); }
  KOG_DEVICE auto polls_of(Channel<u32> from, bool starts) const {
    return start_polls<TURNS, WIDTH>(from + column(0), [this](u32 turn) { return further(turn); }, starts);
  }
  template <int TERMS, int APART>
  KOG_DEVICE auto polls_of(RankTerms<TERMS, APART> terms, bool starts) const {
    const auto at = [this](u32 j) { return further(j / TERMS) + j % TERMS * APART; };
    return start_polls<TERMS * TURNS, WIDTH>(terms.from + column(0), at, starts);
  }
  template <int N, class Word, class At>
  KOG_DEVICE void await(Block& b, Values& values, Polls<N, WIDTH, Word, At> polls) const {
    await_polls(b, polls);
#ifdef KOG_TRACED
    b.tracer().end_poll(b.thread);
#endif
    KOG_UNROLL for (u32 i = 0; i < TURNS * WIDTH; ++i) {
      values[i / WIDTH][i % WIDTH] = polls.template sum<N / TURNS>(i / WIDTH, i % WIDTH);
    }
  }
  KOG_DEVICE void put_all(const Values& x) const {
    KOG_UNROLL for (u32 turn = 0; turn < TURNS; ++turn) put(turn, x[turn][0], x[turn][WIDTH - 1]);
  }

  // A norm's scale is known only once every warp has its columns, so it is applied to the products. Meanwhile each warp
  // scales its own by a power of two, which keeps them within fp16.
  KOG_DEVICE void put_normed(Block& b, Values& x, const Values& gains) const {
    float sum = 0;
    KOG_UNROLL for (u32 turn = 0; turn < TURNS; ++turn) {
      KOG_UNROLL for (u32 i = 0; i < WIDTH; ++i) {
        const float counted = is_inside(turn) || place(turn) < real ? x[turn][i] : 0;
        sum = fused(counted, counted, sum);
      }
    }
    sum = across_lanes<Sum, WARP_LANES>(sum);
    const u32 warp = b.thread / WARP_LANES, half_exponent = to_bits(sum) >> 24 & 127;
    if (b.lane() == 0) squares[warp] = first ? squares[warp] + sum : sum;
    if (b.lane() == 0 && IN_HALVES<L>) squares[CONSUMER_WARPS + warp] = from_bits((60 + half_exponent) << 23);
    const float scale = IN_HALVES<L> ? from_bits((194 - half_exponent) << 23) : 1;
    KOG_UNROLL for (u32 turn = 0; turn < TURNS; ++turn) {
      put(turn, x[turn][0] * gains[turn][0] * scale, x[turn][WIDTH - 1] * gains[turn][WIDTH - 1] * scale);
    }
  }

  // Column i is value(i), a channel's word i, or the sum of the ranks'.
  template <class Value>
  KOG_DEVICE void fill(Block&, Value value) const {
    for (u32 turn = 0; turn < TURNS; ++turn) put(turn, value(column(turn)), value(column(turn) | (WIDTH - 1)));
  }
  template <class From>
  KOG_DEVICE void receive(Block& b, From from) const {
    Values x;
    await(b, x, polls_of(from, true)), put_all(x);
  }
  // The same times gain(i), with the sum of the squares.
  template <class Value, class Gain>
  KOG_DEVICE void fill_normed(Block& b, Value value, Gain gain) const {
    Values x, gains;
    evaluate(gains, gain), evaluate(x, value), put_normed(b, x, gains);
  }
  template <class From, class Gain>
  KOG_DEVICE void receive_normed(Block& b, From from, Gain gain) const {
    Values x, gains;
    evaluate(gains, gain), await(b, x, polls_of(from, true)), put_normed(b, x, gains);
  }
};

// The polls for a member's panel, which are in flight while members before it are put in place, or multiplied.
template <class L, class From>
struct Arriving {
  using Panel = Operand<L>;
  static constexpr int POLLS = Panel::TURNS * TERMS_IN<From>, WORDS = POLLS * Panel::WIDTH;
  From from = {};
  u32 words[POLLS][Panel::WIDTH] = {};

  // It stands in for the operand in a turn that only receives it.
  struct Start {
    Arriving& own;
    const Panel& panel;
    typename Panel::Values& gains;
    bool is_first;  // for these columns, so the gains are not at hand

    KOG_DEVICE void receive(Block&, From from) const {
      const auto polls = panel.polls_of(own.from = from, true);
      unrolled<WORDS>([&](int i) { at(own.words, i) = at(polls.got, i); });
    }
    template <class Gain>
    KOG_DEVICE void receive_normed(Block& b, From from, Gain gain) const {
      if (is_first) panel.evaluate(gains, gain);
      receive(b, from);
    }
  };

  template <class Words>
  static KOG_DEVICE auto& at(Words& words, int i) {
    return words[i / Panel::WIDTH][i % Panel::WIDTH];
  }
  KOG_DEVICE void await(Block& b, const Panel& panel, typename Panel::Values& values) const {
    auto polls = panel.polls_of(from, false);
    unrolled<WORDS>([&](int i) { at(polls.got, i) = at(words, i); });
    panel.await(b, values, polls);
  }
};

// Where each member's operand stays in shared memory.
template <class L>
struct SharedOperands {
  static constexpr int APART = 4 * L::GROUP * L::PANEL + OPERAND_SKEW, ROUND_BYTES = CONSUMER_WARPS * 4 * L::K_TILE;
  static constexpr bool HELD = false;
  char* bytes;
  u32 warp;

  KOG_DEVICE SharedOperands(Block& b, char* bytes_, u32) : bytes(bytes_), warp(b.thread / WARP_LANES) {}
  KOG_DEVICE char* filled_at(u32 member) const { return bytes + member * APART; }
  KOG_DEVICE void keep(u32, u32) {}
  // The warp's jth.
  KOG_DEVICE const char* k_tile(u32 member, int j) const {
    return filled_at(member) + warp * 4 * L::K_TILE + j * ROUND_BYTES;
  }
};

}  // namespace kog
