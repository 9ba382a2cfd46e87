// Receiving on a CPU: two cache lines of words at a time, between prefetches of the weights to come.
#pragma once

#include "handoff.h"

namespace kog {

// A vector load may see some of its words early, but x86 tears no aligned word, and each has its own tag.
template <int COUNT, class Word>
KOG_DEVICE bool receive_if_arrived(float* values, Channel<Word> from) {
#if defined(KOG_AVX2) && !defined(__SANITIZE_THREAD__)
  Words late = {};
  KOG_UNROLL for (int i = 0; i < COUNT; i += 8) {
    const Words untagged = Words(load_floats(from.word(i))) ^ from.tag;
    store_floats(values + i, Floats(untagged)), late |= untagged;
  }
  return __builtin_ia32_movmskps256(Floats((late & TAG_BITS) == 0)) == 0xff;
#else
  return false;
#endif
}

template <class Word>
KOG_RARE void receive_words(Block& b, float* values, Channel<Word> from, u32 count) {
  constexpr u32 AHEAD = 256;  // words, which another core may hold
  for (u32 i = 0; i < min(count, AHEAD); i += 16) prefetch_near(from.word() + i);
  for (u64 i = 0; i < count;) {
    b.prefetch();
    if (i + AHEAD < count) prefetch_near(from.word() + i + AHEAD), prefetch_near(from.word() + i + AHEAD + 16);
    if (i + 32 <= count && receive_if_arrived<32>(values + i, from + i)) {
      i += 32;
      continue;
    }
    if (i + 8 > count || !receive_if_arrived<8>(values + i, from + i))
      poll<8>(b, min(count - u32(i), 8u), from + i, [&](u32 j, u32 bits) { values[i + j] = from_bits(bits); });
    i += 8;
  }
}

// Asks for the first lines before the task's matrices, so that what was sent long ago is at hand after them.
template <int TERMS, int STRIDE, int MOST, class Word>
KOG_DEVICE void prefetch_rows(Block&, RowSpan<TERMS, STRIDE, MOST, Word> rows) {
  for (int term = 0; term < TERMS; ++term) prefetch_far(rows.from.word() + term * STRIDE);
}

template <int COUNT, class Word>
KOG_DEVICE void receive_slice(Block& b, Span<COUNT, Word> span) {
  receive_words(b, span.values, span.from, COUNT);
}
template <int TERMS, int STRIDE, int MOST, class Word>
KOG_DEVICE void receive_slice(Block& b, OwnRows<TERMS, STRIDE, MOST, Word> rows) {
  for (int term = 0; term < TERMS; ++term) {
    float* const values = rows.values + term * MOST;
    receive_words(b, values, rows.from + term * STRIDE, rows.count);
    for (u32 i = rows.count; i < MOST; ++i) values[i] = 0;  // a state's padding is worked out from these
  }
}
template <class... Slices>
KOG_DEVICE void receive(Block& b, Slices... slices) {
  (receive_slice(b, slices), ...);
}

}  // namespace kog
