// Receiving on a GPU, where a poll is a round trip through L2, so as many as possible are in flight together.
#pragma once

#include "handoff.h"

namespace kog {

// How a block's threads share the polls of a slice. A long one is taken two words at a time.
template <int COUNT, int SIZE>
struct Turns {
  static constexpr int WIDTH = COUNT % 2 || COUNT <= SIZE ? 1 : 2, EACH = (COUNT / WIDTH + SIZE - 1) / SIZE;
  static constexpr int BATCHES = (EACH + POLL_BATCH - 1) / POLL_BATCH, BATCH = (EACH + BATCHES - 1) / BATCHES;
};

// Puts the slices' values side by side.
KOG_DEVICE void receive(Block&, float*) {}
template <class B, class Word, int COUNT, int... OTHERS>
KOG_DEVICE void receive(B& b, float* values, Span<COUNT, Word> span, Span<OTHERS, Word>... others) {
  using Own = Turns<COUNT, B::SIZE>;
  constexpr u32 STRIDE = B::SIZE * Own::WIDTH;
  constexpr bool TOGETHER = (Own::EACH + ... + Turns<OTHERS, B::SIZE>::EACH) <= POLL_BATCH;
  KOG_ROLLED for (u32 batch = 0; batch < Own::BATCHES; ++batch) {
    const auto at = [&](u32 j) { return ((batch * Own::BATCH + j) * B::SIZE + b.thread) * Own::WIDTH; };
    const auto clamped = [&](u32 j) { return min(at(j), u32(COUNT - Own::WIDTH)); };
    const auto is_inside = [](u32 j) { return ((Own::BATCHES - 1) * Own::BATCH + j + 1) * STRIDE <= COUNT; };
    auto polls = start_polls<Own::BATCH, Own::WIDTH>(
        span.from + clamped(0), [&](u32 j) { return is_inside(j) ? j * STRIDE : clamped(j) - clamped(0); });
    if constexpr (TOGETHER) receive(b, values + COUNT, others...);
    polls.await(b);
    KOG_UNROLL for (int j = 0; j < Own::BATCH; ++j) {
      if (is_inside(j) || at(j) < COUNT)
        KOG_UNROLL for (int i = 0; i < Own::WIDTH; ++i) values[at(j) + i] = polls.value(j, i);
    }
  }
  if constexpr (!TOGETHER) receive(b, values + COUNT, others...);
}

// values[term][MOST]. A task with fewer than MOST rows reads its last again.
template <class B, int TERMS, int STRIDE, int MOST, class Word>
KOG_DEVICE void receive_rows(B& b, float* values, RowSpan<TERMS, STRIDE, MOST, Word> rows) {
  poll<TERMS * MOST>(
      b, rows.count ? TERMS * MOST : 0, rows.from,
      [&](u32 i) { return i / MOST * STRIDE + min(i % MOST, rows.count - 1); },
      [&](u32 i, u32 bits) { values[i] = from_bits(bits); });
}
template <class Rows>
KOG_DEVICE void prefetch_rows(Block&, Rows) {}

// Where a thread has at most one row, it polls that row's terms itself. It starts before the task's matrices, so what
// was sent long ago costs no round trip after them.
template <int TERMS, int STRIDE, int MOST, class Word>
KOG_DEVICE auto start_total(Block& b, RowSpan<TERMS, STRIDE, MOST, Word> rows) {
  return start_polls<TERMS>(
      rows.from + min(b.thread, rows.count - 1), [](u32 term) { return term * STRIDE; },
      b.warp() * WARP_LANES < rows.count);
}
template <int TERMS, class Word, class At>
KOG_DEVICE float total_of(Block& b, Polls<TERMS, 1, Word, At>& terms, u32 rows) {
  if (b.warp() * WARP_LANES >= rows) return 0;
  terms.await(b);
  float sum = terms.value(0);
  KOG_UNROLL for (int term = 1; term < TERMS; ++term) sum += terms.value(term);
  return sum;
}

}  // namespace kog
