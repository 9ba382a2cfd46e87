// Small maths, shared among a block's threads.
#pragma once

#include "block.h"

namespace kog {

// Calls body(i, j) for each i * INNER + j < count.
template <int INNER, class B, class Body>
KOG_DEVICE void each(B& b, u32 count, Body body) {
  for (u32 flat = b.thread; flat < count; flat += B::SIZE) body(flat / INNER, flat % INNER);
}

template <class Op, class Term>
KOG_DEVICE float reduce(Block& b, u32 count, Term term) {
  float own = Op::identity();
  for (u32 i = b.thread; i < count; i += THREADS) own = Op::apply(own, float(term(i)));
  return b.all<Op>(own);
}

// As many lanes to a result as the block can spare, but no more than it has terms.
constexpr KOG_DEVICE int lanes_for(int results, int count, int threads = THREADS) {
  int lanes = 1;
  while (lanes < WARP_LANES && lanes < count && 2 * lanes * results <= threads) lanes *= 2;
  return lanes;
}

template <class Op, int RESULTS, int COUNT, class Term>
KOG_DEVICE void reduce_each(Block& b, float* results, Term term) {
  constexpr int LANES = lanes_for(RESULTS, COUNT);
  for (u32 first = 0; first < RESULTS; first += THREADS / LANES) {
    const u32 i = first + b.thread / LANES;
    float own = Op::identity();
    if (i < RESULTS)
      for (u32 j = b.thread % LANES; j < COUNT; j += LANES) own = Op::apply(own, float(term(i, j)));
    own = across_lanes<Op, LANES>(own);
    if (i < RESULTS && b.thread % LANES == 0) results[i] = own;
  }
}

// Joins the shares of an attention. For each head h and column i, this is the mean over j of share(h, i, j), weighted
// by exp(mass(h, j)). A further exp(other(h)) weighs a share of zeros. A thread's neighbouring columns share weights.
template <int HEADS, int WIDTH, int COUNT, class Share, class Mass, class Other>
KOG_DEVICE void combine(Block& b, float* results, Share share, Mass mass, Other other) {
  constexpr u32 EACH = WIDTH % 4 == 0 && HEADS * WIDTH > 2 * THREADS ? 4
                       : WIDTH % 2 || HEADS * WIDTH <= THREADS       ? 1
                                                                     : 2;
  constexpr u32 ITEMS = HEADS * WIDTH / EACH, LANES = lanes_for(ITEMS, COUNT / 4), TERMS = (COUNT + LANES - 1) / LANES;
  KOG_ROLLED for (u32 first = 0; first < ITEMS; first += THREADS / LANES) {
    if (first + b.warp() * (WARP_LANES / LANES) >= ITEMS) break;
    const u32 item = min(first + b.thread / LANES, ITEMS - 1), h = item / (WIDTH / EACH);
    const auto split = [&](u32 term) { return term * LANES + b.thread % LANES; };
    const auto live = [&](u32 term) { return min(split(term), COUNT - 1u); };
    const float rest = other(h);
    float top = larger(rest, -1e30f), total = 0, sums[EACH] = {};
    for (u32 term = 0; term < TERMS; ++term) top = larger(top, mass(h, live(term)));
    top = across_lanes<Larger, LANES>(top);
    for (u32 term = 0; term < TERMS; ++term) {
      const float weight = split(term) < COUNT ? exp(mass(h, live(term)) - top) : 0;
      total += weight;
      KOG_UNROLL for (u32 i = 0; i < EACH; ++i) {
        sums[i] = fused(weight, share(h, item % (WIDTH / EACH) * EACH + i, live(term)), sums[i]);
      }
    }
    const float scale = div(1.f, across_lanes<Sum, LANES>(total) + exp(rest - top));
    KOG_UNROLL for (u32 i = 0; i < EACH; ++i) sums[i] = across_lanes<Sum, LANES>(sums[i]) * scale;
    if (first + b.thread / LANES < ITEMS && b.thread % LANES == 0)
      KOG_UNROLL for (u32 i = 0; i < EACH; ++i) results[item * EACH + i] = sums[i];
  }
}

// For each i < RESULTS, the j < COUNT with the K largest term(i, j), best first. Lanes of one warp take an i. Each
// round finds the best that is worse than the last, so nothing is struck out, and no register is indexed at run time.
template <int RESULTS, int COUNT, int K, class B, class Term>
KOG_DEVICE void find_top_k(B& b, int* results, Term term) {
  constexpr int LANES = lanes_for(RESULTS, COUNT, B::SIZE), EACH = (COUNT + LANES - 1) / LANES,
                HELD = EACH <= 16 ? EACH : 0;
  KOG_ROLLED for (u32 first = b.warp() * (WARP_LANES / LANES); first < RESULTS; first += B::SIZE / LANES) {
    const u32 i = first + b.lane() / LANES;
    const auto column = [&](u32 e) { return min(b.thread % LANES + e * LANES, COUNT - 1u); };
    const auto key = [&](u32 e) { return key_of(term(min(i, RESULTS - 1u), column(e))); };
    u32 keys[HELD + 1];
    KOG_UNROLL for (int e = 0; e < HELD; ++e) keys[e] = key(e);
    u64 last = ~u64(0);
    KOG_ROLLED for (int k = 0; k < K; ++k) {
      u64 best = 0;
      const auto consider = [&](u32 e, u32 found) {
        const u64 entry = u64(found) << 32 | ~column(e);
        best = entry < last ? max(best, entry) : best;
      };
      KOG_UNROLL for (int e = 0; e < HELD; ++e) consider(e, keys[e]);
      KOG_ROLLED for (int e = HELD; e < EACH; ++e) consider(e, key(e));
      last = across_lanes<Max, LANES>(best);
      if (i < RESULTS && b.thread % LANES == 0) results[i * K + k] = int(~u32(last));
    }
  }
}

}  // namespace kog
