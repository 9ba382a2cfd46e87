// Four rows of a panel, decoded once and multiplied by several operands. Each sum is made of the same terms, in the
// same order, as in matvec.h, whatever the width of the vectors. MEMBERS at once fill the registers.
#pragma once

#include "matvec.h"

namespace kog {

constexpr int MOST_COLUMNS = PANEL_COLUMNS + (QUANTISED_COLUMNS > STEP_COLUMNS ? QUANTISED_COLUMNS : STEP_COLUMNS) +
                             128;  // a panel is whole steps

// Asks for the next tile evenly over the work on this one, a substream at a time.
struct Lookahead {
  const char* at;
  i64 stride, pace;

  KOG_DEVICE void some(u32 turn) { prefetch_far(at + turn % 4 * stride), at += pace; }
};

// Each 16 columns go to two running sums of 8. A vector of 16 holds both. With vectors of 8 each sum takes a pass, and
// what a pass reads lies together.
template <class Element, class Vector>
struct WidePlainTile {
  static constexpr int STEP = 16, LANES = sizeof(Vector) / 4, PASSES = 16 / LANES, MEMBERS = LANES == 16 ? 6 : 3;
  alignas(64) float weights[MOST_COLUMNS / LANES][4][LANES];

  static KOG_DEVICE void prepare(float* x, int columns) {
    match_order((const Element*)nullptr, x, columns);
    if constexpr (PASSES == 1) return;
    float seconds[MOST_COLUMNS / 2];
    for (int i = 0; i < columns / 2; i += 8)
      store_floats(seconds + i, load_floats(x + 2 * i + 8)), store_floats(x + i, load_floats(x + 2 * i));
    __builtin_memcpy(x + columns / 2, seconds, 2 * columns);
  }

  KOG_DEVICE void decode(Substreams& w, int columns) {
    for (int step = 0; step < columns / 16; ++step, w.at += 16 * sizeof(Element)) {
      if (step * 16 * sizeof(Element) % 64 == 0) w.prefetch();
      KOG_UNROLL for (int r = 0; r < 4; ++r) {
        Floats first, second;
        to_floats((const Element*)(w.at + r * w.stride), first, second);
        store_floats(weights[step][r], first),
            store_floats(PASSES == 1 ? weights[step][r] + 8 : weights[columns / 16 + step][r], second);
      }
    }
  }

  template <int T>
  KOG_DEVICE void multiply(const float* const (&x)[T], int columns, Floats (&sums)[T][4], Lookahead& ahead) const {
    const u64 steps = u32(columns) / 16;
    KOG_UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      Vector own[T][4] = {};
      KOG_ROLLED for (u64 step = pass * steps; step < (pass + 1) * steps; ++step) {
        if (pass == 0) ahead.some(step);
        Vector operands[T], w;
        KOG_UNROLL for (int t = 0; t < T; ++t) __builtin_memcpy(operands + t, x[t] + LANES * step, sizeof w);
        KOG_UNROLL for (int r = 0; r < 4; ++r) {
          __builtin_memcpy(&w, weights[step][r], sizeof w);
          KOG_UNROLL for (int t = 0; t < T; ++t) own[t][r] += w * operands[t];
        }
      }
      KOG_UNROLL for (int t = 0; t < T; ++t) {
        KOG_UNROLL for (int r = 0; r < 4; ++r) {
          const Vector& v = own[t][r];
          if constexpr (LANES == 8)
            sums[t][r] = pass ? sums[t][r] + v : v;
          else
            sums[t][r] = Floats{v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7]} +
                         Floats{v[8], v[9], v[10], v[11], v[12], v[13], v[14], v[15]};
        }
      }
    }
  }
};

// Each quantised format defines its own.
template <class Format, int SCALED>
struct WideTile;
template <class Element>
struct WideTile<Element, 0> : WidePlainTile<Element, Floats> {};

}  // namespace kog
