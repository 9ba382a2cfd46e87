// Scores a task's share of a cache. Each query lies in the registers of a few lanes, and all of them read the same row,
// from shared memory.
#pragma once

#include "attention.h"

namespace kog {

KOG_DEVICE float half_at(const Quad& q, int i) { return half_to_float(u16(q.word[i / 2] >> i % 2 * 16)); }

template <class C>
constexpr KOG_DEVICE int lanes_per_query() {
  int lanes = lanes_for(C::QUERIES, C::KEY_PADDED / 8);
  while (32 * lanes < C::KEY_PADDED) lanes *= 2;  // at most 32 registers
  return lanes;
}

// Publishes, for each row, the sum over i of term(i, the row's product with the channels query(i, j)).
template <class C, class Query, class Term>
KOG_DEVICE void search(Block& b, const C& cache, float* area, Channel<u64> scores, Query query, Term term) {
  constexpr u32 UNITS = C::KEY_PADDED / 8, LANES = lanes_per_query<C>(), OWN = (UNITS + LANES - 1) / LANES;
  Quad* staged = (Quad*)area;
  float* by_warp = (float*)(staged + SEARCHED_ROWS * UNITS);
  float q[OWN][8] = {};  // or a compiler may keep these through every other phase
  KOG_ROLLED for (int first = 0; first < cache.rows; first += SEARCHED_ROWS) {
    const u32 rows = min(SEARCHED_ROWS, cache.rows - first);
    for (u32 i = b.thread; i < rows * UNITS; i += THREADS)
      staged[i] =
          ((const Quad*)cache.keys(first + i / UNITS))[(first + i / UNITS) % ATTENTION_CHUNK * UNITS + i % UNITS];
    b.sync();
    KOG_ROLLED for (u32 pass = 0; pass < C::QUERIES; pass += THREADS / LANES) {
      const u32 wanted = pass + b.thread / LANES, i = min(wanted, C::QUERIES - 1u);
      if (first == 0 || C::QUERIES > THREADS / LANES) {
        const u32 lane =
            opaque(b.thread) % LANES;  // or each channel's address would be worked out before the loops, and held
        KOG_UNROLL for (u32 c = 0; c < 8 * OWN; ++c) {
          const u32 channel = (c / 8 * LANES + lane) * 8 + c % 8;
          q[c / 8][c % 8] = channel < C::KEY ? query(i, min(channel, C::KEY - 1u)) : 0;
        }
      }
      KOG_ROLLED for (u32 row = 0; row < rows; ++row) {
        float sums[2] = {};
        KOG_UNROLL for (u32 u = 0; u < OWN; ++u) {
          const Quad halves = staged[row * UNITS + min(u * LANES + b.thread % LANES, UNITS - 1)];
          KOG_UNROLL for (int c = 0; c < 8; ++c) sums[c % 2] += q[u][c] * half_at(halves, c);
        }
        const float own = term(i, across_lanes<Sum, LANES>(sums[0] + sums[1]));
        const float sum = across_groups<Sum, LANES>(wanted < C::QUERIES ? own : 0);
        float& total = by_warp[b.thread / WARP_LANES * SEARCHED_ROWS + row];
        if (b.lane() == 0) total = pass ? total + sum : sum;
      }
    }
    b.sync();
    if (b.thread < rows) {
      float sum = 0;
      KOG_UNROLL for (int w = 0; w < CONSUMER_WARPS; ++w) sum += by_warp[w * SEARCHED_ROWS + b.thread];
      publish(b, scores + cache.among_all(first + b.thread), sum);
    }
  }
}

}  // namespace kog
