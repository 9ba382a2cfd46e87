// Hand-offs between blocks, and between ranks. A word carries its value and the step's tag in one 8-byte store, so it
// needs no flag and no fence: a reader that sees the tag has the value.
#pragma once

#include "block.h"

namespace kog {

KOG_DEVICE void publish_bits(Block& b, u64* word, u32 bits) { store_word(word, u64(b.tag) << 32 | bits); }
KOG_DEVICE void publish(Block& b, u64* word, float value) {
  publish_bits(b, word, to_bits(value));  // fault: publish
}

// Writes one word of every rank's peer buffer. Links carry only these stores: each rank polls its own memory.
KOG_DEVICE void push_bits(Block& b, u32 word, u32 bits) {
  Packet* const* peers = b.peers();
  KOG_UNROLL for (int peer = 0; peer < RANKS; ++peer) store_word(peers[peer] + word, u64(b.tag) << 32 | bits);
}
KOG_DEVICE void push(Block& b, u32 word, float value) {
  push_bits(b, word, to_bits(value));  // fault: push
}

// Calls use(i, bits) for each i < count <= MOST, once word(i) has arrived. A thread has a batch of polls in flight,
// and repeats only those that came too early. After a time-out it goes on with what it has; the grid barrier stops the
// step. `use` also gets beside(i), whose loads share the polls' round trip. `seen` may be an earlier load of
// word(b.thread).
template <int MOST, class Word, class Beside, class Use>
KOG_DEVICE void poll_beside(Block& b, u32 count, Word word, Beside beside, Use use, const u64* seen = nullptr) {
  constexpr int EACH = (MOST + THREADS - 1) / THREADS, BATCH = EACH < POLL_BATCH ? EACH : POLL_BATCH;
  const u32 tag = b.tag;
#ifdef KOG_TRACED
  if constexpr (THREADS > 1) b.tracer().begin_poll(b.thread);  // a lone thread times just its waits
#endif
  // Counting batches tells the compiler that no index wraps, so that a batch can share one address.
  KOG_ROLLED for (u32 batch = 0; batch < (EACH + BATCH - 1) / BATCH; ++batch) {
    const u32 first = batch * BATCH * THREADS + b.thread;
    if (first >= count) break;
    u64 got[BATCH];
    float others[BATCH];
    KOG_UNROLL for (int j = 0; j < BATCH; ++j) others[j] = beside(min(first + j * THREADS, MOST - 1u));
    KOG_UNROLL for (int j = 0; j < BATCH; ++j) got[j] = u64(first + j * THREADS < count ? ~tag : tag) << 32;
    if (seen && batch == 0) got[0] = *seen;
    for (Patience patience;;) {
      KOG_UNROLL for (int j = 0; j < BATCH; ++j) {
        if (u32(got[j] >> 32) != tag) got[j] = load_word(word(first + j * THREADS));  // fault: poll
      }
      u32 late = BATCH;  // counted within the batch, since its indices would each take a register
      KOG_UNROLL for (int j = 0; j < BATCH; ++j) {
        if (u32(got[j] >> 32) != tag) late = j;
      }
      if (late == BATCH || !b.keep_waiting(patience, word(first + late * THREADS))) break;  // fault: poll-again
    }
    KOG_UNROLL for (int j = 0; j < BATCH; ++j) {
      if (first + j * THREADS < count) use(first + j * THREADS, u32(got[j]), others[j]);
    }
  }
}

template <int MOST, class Word, class Use>
KOG_DEVICE void poll(Block& b, u32 count, Word word, Use use, const u64* seen = nullptr) {
  poll_beside<MOST>(b, count, word, [](u32) { return 0.f; }, [&](u32 i, u32 bits, float) { use(i, bits); }, seen);
}

// A sum of which each warp has left its part.
KOG_DEVICE float sum_of_warps(const float* parts) {
  float sum = parts[0];
  KOG_UNROLL for (int warp = 1; warp < CONSUMER_WARPS; ++warp) sum += parts[warp];
  return sum;
}

// The slice of a channel that a task reads.
template <int COUNT, class Word>
struct Span {
  const Word* words;
};
template <int COUNT, class Word>
KOG_DEVICE Span<COUNT, Word> span(const Word* words) {
  return {words};
}

// A task's own rows, at most MOST, of each of TERMS vectors that lie STRIDE words apart.
template <int TERMS, int STRIDE, int MOST, class Word>
struct RowSpan {
  const Word* words;
  u32 count;
  u64 seen;  // by `poll_early`; no step has the tag 0
};
template <int TERMS, int STRIDE, int MOST, class Word>
KOG_DEVICE RowSpan<TERMS, STRIDE, MOST, Word> row_span(const Word* words, u32 count) {
  return {words, count, 0};
}

}  // namespace kog
