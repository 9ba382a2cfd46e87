// Drafts from a sequence's own text: what followed the latest of the longest earlier matches of its end.
#pragma once

#include "accept.h"

namespace kog {

// A match is its length, and then the position at which it ends.
constexpr u32 LENGTH_SHIFT = 24;

// This thread's best, among its share of the positions.
KOG_DEVICE u32 own_match(Block& b, u32* text, int newest, u32 last) {
  u32 best = 0;
  KOG_ROLLED for (int first = b.index * THREADS; first_lane(first < newest); first += BLOCKS * THREADS) {
    const int at = first + b.thread;
    if (load_word(text + min(at, newest)) != last || at >= newest) continue;
    u32 length = 1, agrees = 1;
    KOG_UNROLL for (int back = 1; back < LEVELS - 1; ++back) {
      agrees &= (back <= at) & (load_word(text + max(at - back, 0)) == load_word(text + max(newest - back, 0)));
      length += agrees;
    }
    best = max(best, length << LENGTH_SHIFT | at);
  }
  return best;
}

// The blocks share the search, and so it takes a hand-off. Each rank finds the same for itself.
KOG_RARE void look_up(Block& b, u32 sequence) {
  CurrentStep& current = b.current();
  Progress& s = current.sequences[sequence];
  const int newest = first_lane(s.known - 1);
  if (first_lane(s.read <= s.first_sampled)) return;
  u32* const text = b.launch.texts + s.text;
  u32 best = b.all<Max>(own_match(b, text, newest, s.last));
  b.token = sequence;
  const Channel<u64> matches = wide_channel(b, MATCHES_AT);
  if (b.thread == 0) publish_bits(b, matches + b.index, best);
  poll<BLOCKS>(b, BLOCKS, matches, [&](u32, u32 bits) { best = max(best, bits); });
  best = b.all<Max>(best);
  // A match that runs into the text's end repeats. After a time-out it could be anywhere.
  const u32 after = min(best % (1 << LENGTH_SHIFT) + 1, u32(newest)), period = newest + 1 - after;
  const u32 drafts = drafts_wanted(b.launch, s, (best >> LENGTH_SHIFT) % LEVELS);
  KOG_ROLLED for (u32 done = 0; done < MOST_DRAFTS; done += THREADS) {
    if (const u32 i = done + b.thread; i < drafts)
      current.drafts[sequence * b.launch.most_drafts + i] = load_word(text + after + i % period);
  }
  if (b.thread == 0) s.drafts = drafts;
}

}  // namespace kog
