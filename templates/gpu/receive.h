// Receiving on a GPU, where a poll is a round trip through L2: all of a step's slices share one batch.
#pragma once

#include "handoff.h"

namespace kog {

template <int COUNT, class Word, class... Rest>
KOG_DEVICE const Word* word_of(u32 i, Span<COUNT, Word> first, Rest... rest) {
  if constexpr (sizeof...(Rest) == 0)
    return first.words + i;
  else
    return i < COUNT ? first.words + i : word_of(i - COUNT, rest...);
}

// Puts the slices' values side by side.
template <class Word, int... COUNTS>
KOG_DEVICE void receive(Block& b, float* values, Span<COUNTS, Word>... spans) {
  constexpr int TOTAL = (COUNTS + ...), TRIP = THREADS * POLL_BATCH;
  // Each by itself takes fewer registers, where that takes no more trips.
  if constexpr (sizeof...(COUNTS) > 1 && (((COUNTS + TRIP - 1) / TRIP) + ...) == (TOTAL + TRIP - 1) / TRIP)
    ((receive(b, values, spans), values += COUNTS), ...);
  else
    poll<TOTAL>(
        b, TOTAL, [&](u32 i) { return word_of(i, spans...); }, [&](u32 i, u32 bits) { values[i] = from_bits(bits); });
}

// Stores each value times its gain, and each warp's sum of the values' squares.
template <int COUNT, class Gain>
KOG_DEVICE void receive_normed(Block& b, float* values, float* squares, Span<COUNT, u64> span, Gain gain) {
  float sum = 0;
  poll_beside<COUNT>(
      b, COUNT, [&](u32 i) { return span.words + i; }, gain,
      [&](u32 i, u32 bits, float factor) {
        values[i] = from_bits(bits) * factor, sum += from_bits(bits) * from_bits(bits);
      });
  sum = across_lanes<Sum, WARP_LANES>(sum);
  if (b.lane() == 0) squares[b.thread / WARP_LANES] = sum;
}

// Straight into the matrix unit's format, with no copy in fp32.
template <int MOST, class Operand>
KOG_DEVICE void receive_operand(Block& b, Operand operand, Span<MOST, u64> span, u32 count) {
  poll<MOST>(
      b, count, [&](u32 i) { return span.words + i; }, [&](u32 i, u32 bits) { operand.put(i, from_bits(bits)); });
}

// A task with fewer than MOST rows reads its last again.
template <int TERMS, int STRIDE, int MOST, class Word>
KOG_DEVICE const Word* word_of(u32 i, RowSpan<TERMS, STRIDE, MOST, Word> rows) {
  return rows.words + (i / MOST * STRIDE + min(i % MOST, rows.count - 1));
}

// One load that nothing waits for, before the task's matrices. What was sent long ago then costs no round trip after
// them.
template <int TERMS, int STRIDE, int MOST, class Word>
KOG_DEVICE void poll_early(Block& b, RowSpan<TERMS, STRIDE, MOST, Word>& rows) {
  if (rows.count && b.thread < TERMS * MOST) rows.seen = load_word(word_of(b.thread, rows));
}

// values[term][MOST].
template <int TERMS, int STRIDE, int MOST, class Word>
KOG_DEVICE void receive_rows(Block& b, float* values, RowSpan<TERMS, STRIDE, MOST, Word> rows) {
  poll<TERMS * MOST>(
      b, rows.count ? TERMS * MOST : 0, [&](u32 i) { return word_of(i, rows); },
      [&](u32 i, u32 bits) { values[i] = from_bits(bits); }, &rows.seen);
}

}  // namespace kog
