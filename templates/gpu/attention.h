// Attention over one task's share of a cache. A group of lanes takes a row, 16 bytes at a time, and keeps a running
// softmax in base 2 for several queries, which share every load. A chunk holds its keys, then its values, row by row.
#pragma once

#include "cache.h"
#include "handoff.h"

namespace kog {

constexpr int ROWS_IN_FLIGHT = 2;  // for each lane, keys and values alike

template <class C>
constexpr KOG_DEVICE int lanes_per_row() {
  int lanes = 1;
  while (lanes < WARP_LANES && (8 * lanes < C::KEY_PADDED || 8 * lanes < C::VALUE_PADDED)) lanes *= 2;
  return lanes;
}

KOG_DEVICE float half_at(const Quad& q, int i) { return half_to_float(u16(q.word[i / 2] >> i % 2 * 16)); }

// Called before the task waits for its query, so that the first rows come from L2.
template <class C>
KOG_DEVICE void prefetch_cache(Block& b, const C& cache) {
  constexpr int LINES = (C::CHUNK_BYTES + 127) / 128,
                CHUNKS = (ATTENTION_PREFETCH_BYTES + C::CHUNK_BYTES - 1) / C::CHUNK_BYTES;
  for (u32 i = b.thread; i < CHUNKS * LINES && i / LINES * ATTENTION_CHUNK < u32(cache.rows); i += THREADS)
    prefetch_line((const char*)cache.keys(i / LINES * ATTENTION_CHUNK) + i % LINES * 128);
}

// This lane's part of a running softmax for G queries, over the rows that its group takes.
template <class C, int G>
struct Softmax {
  static constexpr int LANES = lanes_per_row<C>(), GROUPS = WARP_LANES / LANES, PARTIAL = C::VALUE_PADDED + 8;
  static constexpr int KEY_UNITS = (C::KEY_PADDED / 8 + LANES - 1) / LANES,
                       VALUE_UNITS = (C::VALUE_PADDED / 8 + LANES - 1) / LANES;
  float mixed[G][VALUE_UNITS][8] = {}, top[G], total[G] = {};

  KOG_DEVICE void attend(Block& b, const C& cache, const float* query, int queries) {
    const u32 channel = b.thread % LANES * 8;
    KOG_UNROLL for (int g = 0; g < G; ++g) top[g] = -1e30f;
    // Idle lanes read a live row and channel again, so every load is unconditional, and give it no weight.
    KOG_ROLLED for (int first = b.warp() * GROUPS; first < cache.rows;
                    first += CONSUMER_WARPS * GROUPS * ROWS_IN_FLIGHT) {
      Quad keys[ROWS_IN_FLIGHT][KEY_UNITS], values[ROWS_IN_FLIGHT][VALUE_UNITS];
      bool live[ROWS_IN_FLIGHT];
      KOG_UNROLL for (int r = 0; r < ROWS_IN_FLIGHT; ++r) {
        const int wanted = first + r * CONSUMER_WARPS * GROUPS + b.lane() / LANES;
        const u32 row = cache.row(min(wanted, cache.rows - 1)), within = row % ATTENTION_CHUNK;
        live[r] = wanted < cache.rows;
        KOG_UNROLL for (int u = 0; u < KEY_UNITS; ++u) {
          keys[r][u] = *(const Quad*)(cache.keys(row) + within * C::KEY_PADDED +
                                      min(channel + u * 8 * LANES, C::KEY_PADDED - 8u));
        }
        KOG_UNROLL for (int u = 0; u < VALUE_UNITS; ++u) {
          if constexpr (C::INSIDE)
            values[r][u] = keys[r][u];
          else
            values[r][u] = *(const Quad*)(cache.values(row) + within * C::VALUE_PADDED +
                                          min(channel + u * 8 * LANES, C::VALUE_PADDED - 8u));
        }
      }
      float weights[G][ROWS_IN_FLIGHT] = {};
      KOG_UNROLL for (int u = 0; u < KEY_UNITS; ++u) {
        score(weights, keys, u, opaque(channel) + u * 8 * LANES, query, queries);
      }
      KOG_UNROLL for (int g = 0; g < G; ++g) {
        float highest = top[g];
        KOG_UNROLL for (int r = 0; r < ROWS_IN_FLIGHT; ++r) {
          const float whole = across_lanes<Sum, LANES>(weights[g][r]);
          highest = max(highest, weights[g][r] = live[r] ? whole * LOG2_E : -infinity());
        }
        const float decay = exp2(top[g] - highest);
        top[g] = highest, total[g] *= decay;
        KOG_UNROLL for (int i = 0; i < 8 * VALUE_UNITS; ++i) mixed[g][i / 8][i % 8] *= decay;
        KOG_UNROLL for (int r = 0; r < ROWS_IN_FLIGHT; ++r) total[g] += weights[g][r] = exp2(weights[g][r] - highest);
      }
      KOG_UNROLL for (int r = 0; r < ROWS_IN_FLIGHT; ++r) {
        KOG_UNROLL for (int u = 0; u < VALUE_UNITS; ++u) {
          // Converted again, since the keys' floats would otherwise be kept for this.
          if constexpr (C::INSIDE)
            KOG_UNROLL for (int i = 0; i < 4; ++i) values[r][u].word[i] = opaque(values[r][u].word[i]);
          KOG_UNROLL for (int i = 0; i < 8; ++i) {
            KOG_UNROLL for (int g = 0; g < G; ++g) mixed[g][u][i] += weights[g][r] * half_at(values[r][u], i);
          }
        }
      }
    }
  }

  // The queries are read again each turn: held in registers, they would leave too few. Keys' padding is zero.
  static KOG_DEVICE void score(float (&scores)[G][ROWS_IN_FLIGHT], const Quad (&keys)[ROWS_IN_FLIGHT][KEY_UNITS], int u,
                               u32 channel, const float* query, int queries) {
    const u32 own = min(channel, C::KEY_PADDED - 8u);
    KOG_UNROLL for (int g = 0; g < G; ++g) {
      const float* from = query + min(g, queries - 1) * C::KEY;
      float q[8];
      KOG_UNROLL for (int i = 0; i < 8; ++i) {
        q[i] = C::KEY % 8 ? from[min(own + i, C::KEY - 1u)] : from_bits(((const Quad*)(from + own))[i / 4].word[i % 4]);
      }
      KOG_UNROLL for (int r = 0; r < ROWS_IN_FLIGHT; ++r) {
        float sum = scores[g][r];
        KOG_UNROLL for (int i = 0; i < 8; ++i) sum += q[i] * half_at(keys[r][u], i);
        scores[g][r] = (u + 1) * 8 * LANES <= C::KEY_PADDED || channel < C::KEY_PADDED ? sum : scores[g][r];
      }
    }
  }

  // Writes this warp's [weighted values, highest score, total weight] for one query.
  KOG_DEVICE void store(Block& b, int g, float* by_warp) const {
    float* own = by_warp + b.thread / WARP_LANES * PARTIAL;
    const float highest = across_groups<Max, LANES>(top[g]), decay = exp2(top[g] - highest);
    const float sum = across_groups<Sum, LANES>(total[g] * decay);
    KOG_UNROLL for (int i = 0; i < 8 * VALUE_UNITS; ++i) {
      const float value = across_groups<Sum, LANES>(mixed[g][i / 8][i % 8] * decay);
      const u32 channel = (b.lane() + i / 8 * LANES) * 8;
      if (b.lane() < LANES && channel < C::VALUE_PADDED) own[channel + i % 8] = value;
    }
    if (b.lane() == 0) own[C::VALUE_PADDED] = highest, own[C::VALUE_PADDED + 1] = sum;
  }
};

// Merges the warps' results for some queries, and publishes them.
template <class C>
KOG_DEVICE void merge_warps(Block& b, const float* partials, int first, int queries, u64* shares, u64* masses) {
  constexpr int PARTIAL = C::VALUE_PADDED + 8;
  KOG_ROLLED for (int i = b.thread; i < queries * C::VALUE; i += THREADS) {
    const u32 query = u32(i) / C::VALUE, channel = u32(i) % C::VALUE, share = (first + query) * C::SPLITS;
    const float* by_warp = partials + query * CONSUMER_WARPS * PARTIAL;
    float top = -1e30f, total = 0, mixed = 0;
    KOG_UNROLL for (int w = 0; w < CONSUMER_WARPS; ++w) top = max(top, by_warp[w * PARTIAL + C::VALUE_PADDED]);
    KOG_UNROLL for (int w = 0; w < CONSUMER_WARPS; ++w) {
      const float decay = exp2(by_warp[w * PARTIAL + C::VALUE_PADDED] - top);
      total += decay * by_warp[w * PARTIAL + C::VALUE_PADDED + 1];
      mixed += decay * by_warp[w * PARTIAL + channel];
    }
    publish(b, shares + share * C::VALUE + channel, total == 0 ? 0 : div(mixed, total));
    if (masses && channel == 0) publish(b, masses + share, (top + log2(total)) * LN_2);
  }
}

// Only this block ever reads its rows, so its own barrier is enough.
template <class C>
KOG_DEVICE void append(Block& b, const C& cache, const float* key, const float* value) {
  if (cache.new_row < 0) return;
  const u32 within = cache.new_row % ATTENTION_CHUNK;
  for (u32 i = b.thread; i < C::KEY_PADDED; i += THREADS)
    cache.keys(cache.new_row)[within * C::KEY_PADDED + i] = i < C::KEY ? cached(b, key[i]) : 0;
  if constexpr (!C::INSIDE)
    for (u32 i = b.thread; i < C::VALUE_PADDED; i += THREADS)
      cache.values(cache.new_row)[within * C::VALUE_PADDED + i] = i < C::VALUE ? cached(b, value[i]) : 0;
  b.sync();
}

// Publishes the softmax-weighted values of this share, and their log-sum-exp if `masses` is not null.
// The channels are [query][split][value] and [query][split].
template <class C>
KOG_DEVICE void attend(Block& b, const C& cache, const float* q, const float* key, const float* value, float* partials,
                       u64* shares, u64* masses) {
  append(b, cache, key, value);
  constexpr int MOST = (ATTENTION_QUERIES - 1) / Softmax<C, 1>::VALUE_UNITS + 1;  // whose sums fit in registers
  constexpr int G = C::QUERIES < MOST ? C::QUERIES : MOST, PARTIAL = C::VALUE_PADDED + 8;
  constexpr int MERGED = PARTIAL > MERGED_FLOATS       ? 1
                         : MERGED_FLOATS / PARTIAL < G ? MERGED_FLOATS / PARTIAL
                                                       : G;  // as many as `partials` holds
  KOG_ROLLED for (int first = 0; first < C::QUERIES; first += G) {
    const int queries = min(G, C::QUERIES - first);
    Softmax<C, G> softmax;
    softmax.attend(b, cache, q + first * C::KEY, queries);
    KOG_UNROLL for (int some = 0; some < G; some += MERGED) {
      if (first + some > 0) b.sync();
      KOG_UNROLL for (int g = some; g < some + MERGED && g < G; ++g) {
        softmax.store(b, g, partials + (g - some) * CONSUMER_WARPS * PARTIAL);
      }
      b.sync();
      merge_warps<C>(b, partials, first + some, min(MERGED, queries - some), shares, masses);
    }
  }
}

}  // namespace kog
