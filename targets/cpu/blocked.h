// A panel of plain weights times many operands, where the caches and not memory set the pace. Each sum has the order
// that it has in tile.h.
//
// The operands are first copied into the order in which a tile reads them, since a core prefetches one stream far
// better than several. A tile is then taken a *run* of columns at a time. The first pass keeps the run's weights as it
// decodes them, and they stay in L1 for the others.
#pragma once

#include "tile.h"

namespace kog {

template <class Tile>
struct alignas(64) BlockedPanel {
  using Vector = typename Tile::Vector;
  static constexpr int MEMBERS = Tile::MEMBERS, SUMS = Tile::SUMS, MOST_RUN = 768;
  static constexpr int MOST_PASSES = (STEP_TOKENS + MEMBERS - 1) / MEMBERS;
  using Sums = Vector[MEMBERS][4];
  Vector weights[MOST_RUN / 16][4];
  Sums sums[MOST_PASSES][SUMS];
  Vector operands[MOST_PASSES * MEMBERS * (MOST_COLUMNS / 16) * SUMS];  // [run][sum][pass][16 columns][member]

  static constexpr KOG_DEVICE bool suits(int count) { return count >= 4 * MEMBERS && count <= STEP_TOKENS; }

  // Missing members repeat the last.
  KOG_DEVICE void gather(const Member* members, int count, Panel panel, int run) {
    Vector* to = operands;
    for (int first = 0; first < panel.columns; first += run)
      for (int sum = 0; sum < SUMS; ++sum)
        for (int lead = 0; lead < count; lead += MEMBERS) {
          const int steps = min(run, panel.columns - first) / 16;
          for (int t = 0; t < MEMBERS; ++t) {
            const float* x = members[min(lead + t, count - 1)].x + panel.first + (sum * panel.columns + first) / SUMS;
            for (int i = 0; i < steps; ++i) to[i * MEMBERS + t] = ((const Vector*)x)[i];  // operands start on a line
          }
          to += steps * MEMBERS;
        }
  }

  // Goes on with one of the running sums. weight(i, r) is row r's vector in step i.
  template <class Weight>
  static KOG_DEVICE void multiply(Sums& own, const Vector*& x, u64 steps, Weight weight) {
    KOG_ROLLED for (u64 i = 0; i < steps; ++i, x += MEMBERS) {
      KOG_UNROLL for (int r = 0; r < 4; ++r) {
        const Vector& w = weight(i, r);
        KOG_UNROLL for (int t = 0; t < MEMBERS; ++t) own[t][r] += w * x[t];
      }
    }
  }

  KOG_DEVICE void stream(Substreams& substreams, const Member* members, int count, Panel panel) {
    static_assert(Tile::K_TILE == 16, "a step is one vector of each sum");
    const int runs = (panel.columns + MOST_RUN - 1) / MOST_RUN, run = (panel.columns / 16 + runs - 1) / runs * 16;
    const int passes = (count + MEMBERS - 1) / MEMBERS;
    const int pace = (panel.columns / 16 * Tile::K_TILE_BYTES - 1) / (runs * SUMS * passes) + 1;
    gather(members, count, panel, run);
    Substreams w = substreams;
    for (int row = 0; row < panel.rows; row += 4) {
      const Tile tile(w, panel.columns, nullptr);
      const Vector* x = operands;
      const char *ahead = w.at, *due = ahead;  // of the next tile, which is asked for at an even pace
      for (int first = 0; first < panel.columns; first += run) {
        const int steps = min(run, panel.columns - first) / 16;
        KOG_UNROLL for (int sum = 0; sum < SUMS; ++sum) {
          const bool is_last = sum == SUMS - 1 && first + run >= panel.columns;
          KOG_ROLLED for (int pass = 0; pass < passes; ++pass) {
            for (due += pace; ahead < due; ahead += 64)
              KOG_UNROLL for (int r = 0; r < 4; ++r) prefetch_far(ahead + r * w.stride);
            Sums own = {};
            if (first > 0) copy(own, sums[pass][sum]);
            const auto kept = [&](u64 i, int r) -> Vector& { return weights[i][r]; };
            const auto decoded = [&](u64 i, int r) -> Vector& {
              return tile.get(kept(i, r), first / 16 + i, r, sum), kept(i, r);
            };
            pass ? multiply(own, x, steps, kept) : multiply(own, x, steps, decoded);
            if (is_last)
              finish(sums[pass][0], own, members + pass * MEMBERS, count - pass * MEMBERS, panel, row);
            else
              copy(sums[pass][sum], own);
          }
        }
      }
    }
    substreams = w;
  }

  static KOG_DEVICE void copy(Sums& to, const Sums& from) {
    KOG_UNROLL for (int i = 0; i < 4 * MEMBERS; ++i) to[i / 4][i % 4] = from[i / 4][i % 4];
  }

  static KOG_DEVICE void finish(const Sums& firsts, const Sums& lasts, const Member* members, int count, Panel panel,
                                int row) {
    KOG_UNROLL for (int t = 0; t < MEMBERS; ++t) {
      Floats joined[4];
      KOG_UNROLL for (int r = 0; r < 4; ++r) joined[r] = Tile::join(firsts[t][r], lasts[t][r]);
      if (t < count) add_products(joined, panel.rows - row, members[t].products + row, panel.add);
    }
  }
};

}  // namespace kog
