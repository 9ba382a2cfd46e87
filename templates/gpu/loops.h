// Small maths, shared among the threads of a block, or of a team. A team adds in the order in which the block would.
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
// Each of the team's warps stands in for all of the block's.
template <class Op, int SIZE, class Term>
KOG_DEVICE float reduce(Team<SIZE>& b, u32 count, Term term) {
  constexpr u32 BATCH = CONSUMER_WARPS < 16 ? 16 * WARP_LANES : THREADS;
  float by_warp[CONSUMER_WARPS];
  KOG_UNROLL for (float& own : by_warp) own = Op::identity();
  const auto add = [&](u32 done, u32 terms) {
    KOG_UNROLL for (u32 warp = 0; warp < CONSUMER_WARPS; ++warp) {
      for (u32 first = warp * WARP_LANES; first < terms; first += THREADS) {
        if (terms % WARP_LANES == 0 || first + b.lane() < terms)
          by_warp[warp] = Op::apply(by_warp[warp], float(term(done + first + b.lane())));
      }
    }
  };
  // Without a loop, ptxas holds all of a long vector in registers, for the next reduction that reads it.
  const u32 looped = count > 2 * BATCH ? count / BATCH * BATCH : 0;
  KOG_ROLLED for (u32 done = 0; done < looped; done += BATCH) add(done, BATCH);
  add(looped, count - looped);
  KOG_UNROLL for (u32 warp = 0; warp < CONSUMER_WARPS; ++warp) {
    if (warp * WARP_LANES < count) by_warp[warp] = across_lanes<Op, WARP_LANES>(by_warp[warp]);
  }
  KOG_UNROLL for (u32 apart = 1; apart < CONSUMER_WARPS; apart *= 2) {
    KOG_UNROLL for (u32 i = 0; i < CONSUMER_WARPS; i += 2 * apart) by_warp[i] =
        Op::apply(by_warp[i], by_warp[i + apart]);
  }
  return from_bits(first_lane(to_bits(by_warp[0])));
}

// As many lanes to a result as the block can spare, but no more than it has terms.
constexpr KOG_DEVICE int lanes_for(int results, int count, int threads = THREADS) {
  int lanes = 1;
  while (lanes < WARP_LANES && lanes < count && 2 * lanes * results <= threads) lanes *= 2;
  return lanes;
}

template <class Op, int RESULTS, int COUNT, class B, class Term>
KOG_DEVICE void reduce_each(B& b, float* results, Term term) {
  constexpr int LANES = lanes_for(RESULTS, COUNT);
  for (u32 first = 0; first < RESULTS; first += B::SIZE / LANES) {
    const u32 i = first + b.thread / LANES;
    float own = Op::identity();
    if (i < RESULTS)
      for (u32 j = b.thread % LANES; j < COUNT; j += LANES) own = Op::apply(own, float(term(i, j)));
    own = across_lanes<Op, LANES>(own);
    if (i < RESULTS && b.thread % LANES == 0) results[i] = own;
  }
}

// How many a thread takes, for the fewest instructions: each term's weight, its columns, and the sums across lanes.
constexpr KOG_DEVICE int combined_columns(int heads, int width, int count) {
  int best = 1, least = 1 << 30;
  for (int each = 1; each <= 4 && width % each == 0; each *= 2) {
    const int items = heads * width / each, lanes = lanes_for(items, count / 4);
    int instructions = 20 + (count + lanes - 1) / lanes * (8 + each);
    for (int left = lanes; left > 1; left /= 2) instructions += 2 * (2 + each);
    if ((instructions *= (items * lanes + THREADS - 1) / THREADS) < least) best = each, least = instructions;
  }
  return best;
}

// For one of so many teams, whose threads take more columns each, but no more than their `share`.
constexpr KOG_DEVICE int widened(int each, int width, int teams, int share) {
  for (; teams > 1 && each < 8 && 2 * each <= share && width % (2 * each) == 0; teams /= 2) each *= 2;
  return each;
}

// Joins the shares of an attention. For each head h and column i, this is the mean over j of share(h, i, j), weighted
// by exp(mass(h, j)). A further exp(other(h)) weighs a share of zeros. A thread's neighbouring columns share weights.
template <int HEADS, int WIDTH, int COUNT, class B, class Share, class Mass, class Other>
KOG_DEVICE void combine(B& b, float* results, Share share, Mass mass, Other other) {
  constexpr u32 OF_BLOCK = combined_columns(HEADS, WIDTH, COUNT),
                LANES = lanes_for(HEADS * WIDTH / OF_BLOCK, COUNT / 4);
  constexpr u32 EACH = widened(OF_BLOCK, WIDTH, THREADS / B::SIZE, HEADS * WIDTH * LANES / B::SIZE);
  constexpr u32 ITEMS = HEADS * WIDTH / EACH, TERMS = (COUNT + LANES - 1) / LANES;
  KOG_ROLLED for (u32 first = 0; first < ITEMS; first += B::SIZE / LANES) {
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

// A lane's N best so far, best first. Of equal keys the earlier stays ahead, and no key is 0.
template <int N>
struct Best {
  u32 keys[N] = {}, columns[N] = {};

  // After at most `before` others.
  KOG_DEVICE void insert(u32 key, u32 column, int before) {
    KOG_UNROLL for (int i = N - 1; i >= 0; --i) {
      if (i > before) continue;
      const bool is_passed = i > 0 && key > keys[max(i - 1, 0)];
      columns[i] = is_passed ? columns[max(i - 1, 0)] : i == before || key > keys[i] ? column : columns[i];
      keys[i] = is_passed ? keys[max(i - 1, 0)] : i == before ? key : max(key, keys[i]);
    }
  }
  KOG_DEVICE void pop() {
    KOG_UNROLL for (int i = 1; i < N; ++i) keys[i - 1] = keys[i], columns[i - 1] = columns[i];
    keys[N - 1] = 0;
  }
};

// For each i < RESULTS, the j < COUNT with the K largest term(i, j), best first. Lanes of one warp take an i. Each
// sorts a run of its terms, and in each round the first lane that has the best gives it up. After ROUNDS, they sort the
// rest.
template <int RESULTS, int COUNT, int K, class B, class Term>
KOG_DEVICE void find_top_k(B& b, int* results, Term term) {
  constexpr int LANES = lanes_for(RESULTS, COUNT, B::SIZE), EACH = (COUNT + LANES - 1) / LANES;
  constexpr int ROUNDS = K < 12 ? K : 12, UNROLLED = EACH <= 16 ? EACH : 0;
  KOG_ROLLED for (u32 first = b.warp() * (WARP_LANES / LANES); first < RESULTS; first += B::SIZE / LANES) {
    const u32 i = first + b.lane() / LANES, place = b.thread % LANES;
    const LaneMask before = ((LaneMask(1) << place) - 1) << (b.lane() - place);
    u64 given = ~u64(0);  // this lane's last
    KOG_ROLLED for (int done = 0; done < K; done += ROUNDS) {
      Best<(EACH < ROUNDS ? EACH : ROUNDS)> best;
      const auto consider = [&](u32 e, int considered) {
        const u32 column = place * EACH + e;
        const u32 key = key_of<1>(term(min(i, RESULTS - 1u), min(column, COUNT - 1u)));
        const bool is_left = column < COUNT && (K == ROUNDS || (u64(key) << 32 | ~column) < given);
        best.insert(is_left ? key : 0, column, considered);
      };
      KOG_UNROLL for (int e = 0; e < UNROLLED; ++e) consider(e, e);
      KOG_ROLLED for (int e = UNROLLED; e < EACH; ++e) consider(e, ROUNDS);
      KOG_UNROLL for (int k = 0; k < ROUNDS; ++k) {
        if (done + k >= K) break;
        const bool is_best = best.keys[0] == across_lanes<Max, LANES>(best.keys[0]);
        const bool gives = (lanes_with(is_best) & before) == 0 && is_best;
        if (gives && i < RESULTS) results[i * K + done + k] = int(best.columns[0]);
        if (gives) given = u64(best.keys[0]) << 32 | ~best.columns[0], best.pop();
      }
    }
  }
}

}  // namespace kog
