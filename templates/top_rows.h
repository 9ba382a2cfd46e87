// Picks the rows of a cache that a search has scored best.
#pragma once

#include "handoff.h"

namespace kog {

// A cache of which attention reads only some rows.
template <class C>
struct Picked : C {
  static constexpr bool PICKED = true;
  const int* picks;
  KOG_DEVICE u32 row(u32 i) const { return picks[i]; }
};

KOG_DEVICE u32 ones_in(u32 bits) {
  bits -= bits >> 1 & 0x55555555;
  bits = (bits & 0x33333333) + (bits >> 2 & 0x33333333);
  return ((bits + (bits >> 4)) & 0x0f0f0f0f) * 0x01010101 >> 24;
}

// The least entry among the COUNT largest, by a radix select, a byte a round. Entries differ, and most rounds are
// spared.
template <int COUNT, class Entries>
KOG_DEVICE u64 least_of_best(Block& b, u32* tally, Entries each_entry) {
  constexpr int BINS = SELECT_BINS, GROUP = 16;
  static_assert(SELECTION_WORDS == BINS + GROUP && BINS == GROUP * GROUP, "the scheduler sized the counts otherwise");
  float* by_group = (float*)(tally + BINS);
  u64 least = 0;
  u32 needed = COUNT;
  KOG_ROLLED for (int shift = 56; shift >= 0 && needed; shift -= 8) {
    for (u32 bin = b.thread; bin < BINS; bin += THREADS) tally[bin] = 0;
    b.sync();
    each_entry([&](u64 entry) {
      if ((entry ^ least) >> shift < BINS) shared_add(tally + (entry >> shift) % BINS, 1);
    });
    b.sync();
    reduce_each<Sum, GROUP, GROUP>(b, by_group, [&](u32 i, u32 j) { return tally[i * GROUP + j]; });
    b.sync();
    u64 found = 0;  // what is still needed from within the bin that holds the last of the best, and that bin
    for (u32 bin = b.thread; bin < BINS; bin += THREADS) {
      u32 above = 0;
      KOG_ROLLED for (u32 i = 0; i < GROUP; ++i) {
        above += u32(by_group[i]) * (i > bin / GROUP) + tally[bin / GROUP * GROUP + i] * (i > bin % GROUP);
      }
      if (above < needed && needed <= above + tally[bin])
        found = u64(needed == above + tally[bin] ? 0 : needed - above) << 32 | bin;
    }
    found = b.all<Max>(found);
    least |= found % BINS << shift, needed = u32(found >> 32);
  }
  return least;
}

// Lists, in order, the task's rows that are among the COUNT with the best scores. The oldest win ties. Every task
// selects for itself, which takes no further hand-off. It keeps the first HELD scores, and polls any others again.
template <int COUNT, int HELD, class C>
KOG_DEVICE Picked<C> pick_rows(Block& b, const C& cache, Channel<u64> scores, u32* area, int* picks) {
  Picked<C> picked{cache, picks};
  if (cache.live <= COUNT || cache.rows == 0) {
    for (int i = b.thread; i < cache.rows; i += THREADS) picks[i] = i;
    return picked;
  }
  u32 *keys = area + SELECTION_WORDS, *marks = keys + HELD;
  const u32 held = min(cache.live, u32(HELD));
  poll<HELD>(b, held, scores, [&](u32 i, u32 bits) { keys[i] = key_of(from_bits(bits)); });
  for (int i = b.thread; i * 32 < cache.rows; i += THREADS) marks[i] = 0;
  const auto each_entry = [&](auto use) {
    KOG_ROLLED for (u32 done = 0; done < held; done += THREADS) {
      if (const u32 i = done + b.thread; i < held) use(u64(keys[i]) << 32 | ~i);
    }
    if constexpr (C::WINDOW > HELD)
      poll<C::WINDOW - HELD>(b, cache.live - held, scores + HELD,
                             [&](u32 i, u32 bits) { use(u64(key_of(from_bits(bits))) << 32 | ~(HELD + i)); });
  };
  const u64 least = least_of_best<COUNT>(b, area, each_entry);

  u32 count = 0;
  each_entry([&](u64 entry) {
    const u32 within = ~u32(entry) % C::ROUND - cache.before, row = ~u32(entry) / C::ROUND * ATTENTION_CHUNK + within;
    if (entry >= least && within < ATTENTION_CHUNK) shared_add(marks + row / 32, 1u << row % 32), ++count;
  });
  picked.rows = min(b.all<Sum>(count), u32(COUNT));  // after a time-out there could be more
  for (int row = b.thread; row < cache.rows; row += THREADS) {
    if (!(marks[row / 32] >> row % 32 & 1)) continue;
    u32 place = ones_in(marks[row / 32] & ((1u << row % 32) - 1));
    KOG_ROLLED for (int i = 0; i < row / 32; ++i) place += ones_in(marks[i]);
    if (place < COUNT) picks[place] = row;
  }
  return picked;
}

}  // namespace kog
