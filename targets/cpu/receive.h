// Receiving on a CPU: a cache line of words at a time, between prefetches of the weights to come.
#pragma once

#include "handoff.h"

namespace kog {

template <class Word>
KOG_RARE void receive_words(Block& b, float* values, const Word* words, u32 count) {
  for (u32 i = 0; i < count; i += 8) {
    b.prefetch();
    prefetch_near(words + i + 32);
#if defined(KOG_AVX2) && !defined(__SANITIZE_THREAD__)
    // A vector load may see some of its words early, but x86 tears no aligned word, and each has its own tag.
    if (i + 8 <= count) {
      const Floats low = load_floats(words + i), high = load_floats(words + i + 4);
      if (__builtin_ia32_movmskps256(Floats(Words(odds(low, high)) == b.tag)) == 0xff) {
        store_floats(values + i, evens(low, high));
        continue;
      }
    }
#endif
    poll<8>(
        b, min(count - i, 8u), [&](u32 j) { return words + i + j; },
        [&](u32 j, u32 bits) { values[i + j] = from_bits(bits); });
  }
}

// Puts the slices' values side by side.
template <class Word, int... COUNTS>
KOG_DEVICE void receive(Block& b, float* values, Span<COUNTS, Word>... spans) {
  ((receive_words(b, values, spans.words, COUNTS), values += COUNTS), ...);
}

// Stores each value times its gain, and the sum of the values' squares.
template <int COUNT, class Gain>
KOG_DEVICE void receive_normed(Block& b, float* values, float* squares, Span<COUNT, u64> span, Gain gain) {
  receive_words(b, values, span.words, COUNT);
  squares[0] = reduce<Sum>(b, COUNT, [&](u32 i) { return values[i] * values[i]; });
  _Pragma("GCC ivdep") for (Count i = 0; i < COUNT; ++i) values[i] *= gain(i);
}

template <int MOST, class Operand>
KOG_DEVICE void receive_operand(Block& b, Operand operand, Span<MOST, u64> span, u32 count) {
  receive_words(b, operand.x, span.words, count);
}

// Asks for the first lines before the task's matrices, so that what was sent long ago is at hand after them.
template <int TERMS, int STRIDE, int MOST, class Word>
KOG_DEVICE void poll_early(Block&, RowSpan<TERMS, STRIDE, MOST, Word>& rows) {
  for (int term = 0; term < TERMS; ++term) prefetch_far(rows.words + term * STRIDE);
}

// values[term][MOST].
template <int TERMS, int STRIDE, int MOST, class Word>
KOG_DEVICE void receive_rows(Block& b, float* values, RowSpan<TERMS, STRIDE, MOST, Word> rows) {
  for (int term = 0; term < TERMS; ++term) {
    receive_words(b, values + term * MOST, rows.words + term * STRIDE, rows.count);
    for (u32 i = rows.count; i < MOST; ++i) values[term * MOST + i] = 0;  // a state's padding is worked out from these
  }
}

}  // namespace kog
