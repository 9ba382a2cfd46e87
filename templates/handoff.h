// Hand-offs between blocks, and between ranks. A word carries its value and a tag in one store, so it needs no flag and
// no fence: a reader that sees the tag has the value.
//
// A word has 4 bytes: a float, whose last two bits count the steps that have written its channel. That tells it from
// the word before only if each of those steps writes all of the channel. Any other channel has *wide* words of 8 bytes,
// which hold 32 bits and the step's own tag.
#pragma once

#include "loops.h"

namespace kog {

// A word of a channel, and the tag that it gets in this step. On a GPU its place is counted in 32 bits, from a base
// that all lanes share.
template <class Word>
struct Channel {
  static constexpr bool WIDE = sizeof(Word) == 8;
  Word* base;
  u32 tag;
  Count place = 0;

  KOG_DEVICE Channel operator+(Count words) const { return {base, tag, place + words}; }
  KOG_DEVICE Word* word(int further = 0) const {
#ifdef KOG_AMD
    // Its instructions add a lane's count of bytes to a base, and have little room for a constant.
    return (Word*)((char*)base + (place + further) * u32(sizeof(Word)));
#else
    return base + place + further;
#endif
  }
  KOG_DEVICE bool is_in(u64 loaded) const { return (WIDE ? u32(loaded >> 32) : u32(loaded) & TAG_BITS) == tag; }
};

// Of the token whose turn it is. A channel starts on a cache line, so its address has bits to spare, for SAMPLED_SHIFT.
KOG_DEVICE u32 tag_at(Block& b, u32 address) { return b.current().writes[b.token] >> address % 32 & TAG_BITS; }
template <class Word>
KOG_DEVICE Channel<Word> own_copy(Block& b, u32* memory, u32 words, u32 address, u32 tag) {
  return {(Word*)(memory + b.token * words), tag, address / 32 * (128 / u32(sizeof(Word)))};
}
KOG_DEVICE Channel<u32> channel(Block& b, u32 address) {
  return own_copy<u32>(b, b.launch.channels, CHANNEL_WORDS, address, tag_at(b, address));
}
KOG_DEVICE Channel<u64> wide_channel(Block& b, u32 address) {
  return own_copy<u64>(b, b.launch.channels, CHANNEL_WORDS, address, b.tag());
}
KOG_DEVICE Channel<Packet<u32>> peer_channel(Block& b, u32 address) {
  return own_copy<Packet<u32>>(b, b.launch.peer_buffer, PEER_BUFFER_WORDS, address, tag_at(b, address));
}
KOG_DEVICE Channel<Packet<u64>> wide_peer_channel(Block& b, u32 address) {
  return own_copy<Packet<u64>>(b, b.launch.peer_buffer, PEER_BUFFER_WORDS, address, b.tag());
}

template <class Bits>
KOG_DEVICE Bits tagged(u32 bits, u32 tag) {
  return Bits(sizeof(Bits) == 8 ? u64(tag) << 32 | bits : (bits & ~TAG_BITS) | tag);
}

template <class Bits>
KOG_DEVICE void publish_bits(Block&, Channel<Bits> to, u32 bits) {
  store_word(to.word(), tagged<Bits>(bits, to.tag));
}
// Writes that word of every rank's peer buffer. Links carry only these stores: each rank polls its own memory.
template <class Bits>
KOG_DEVICE void publish_bits(Block& b, Channel<Packet<Bits>> to, u32 bits) {
  u32* const* peers = b.peers();
  const u32 place = opaque(u32(to.place + (to.base - (Packet<Bits>*)b.launch.peer_buffer)));
  KOG_UNROLL for (int peer = 0; peer < RANKS; ++peer) {
    const Channel<Packet<Bits>> own{(Packet<Bits>*)peers[peer], to.tag, place};
    store_word(own.word(), tagged<Bits>(bits, to.tag));  // fault: push
  }
}
template <class Word>
KOG_DEVICE void publish(Block& b, Channel<Word> to, float value) {
  publish_bits(b, to, to_bits(value));  // fault: publish
}

// A thread's N polls, each of WIDTH words from word at(j) on. They are in flight from here until `await_polls`. Where
// at(j) is a constant, it is part of the instruction.
template <int N, int WIDTH, class Word, class At>
struct Polls {
  static constexpr bool WIDE = Channel<Word>::WIDE;
  static constexpr int HALVES = WIDE ? 2 : WIDTH;
  static constexpr u32 TAG = WIDE ? ~0u : TAG_BITS;
  Channel<Word> from;
  At at;
  u32 got[N][HALVES];

  KOG_DEVICE void load(int j) {
    u64 loaded;
    if constexpr (WIDTH == 2)
      loaded = load_two_words(from.word(int(at(j))));
    else
      loaded = load_word(from.word(int(at(j))));
    unrolled<HALVES>([&](int i) { got[j][i] = u32(loaded >> 32 * i); });
  }
  // Takes the tag out of words that have it, or puts it back. With an exclusive or, ptxas would do that twice.
  KOG_DEVICE void add(u32 amount) {
    unrolled<N * WIDTH>([&](int j) { got[j / WIDTH][WIDE + j % WIDTH] += amount; });
  }
  KOG_DEVICE bool lacks(int j, int i) const { return (got[j][i] ^ from.tag) & TAG; }

  // With the tags taken out, this has a bit if any word is late.
  KOG_DEVICE u32 stale_bits() const {
    u32 late = 0;
    unrolled<N>([&](int j) { late |= got[j][WIDE] | got[j][HALVES - 1]; });
    return late & TAG;
  }
  // Only the polls that came too early.
  KOG_DEVICE void repeat() {
    unrolled<N>([&](int j) {
      if (lacks(j, WIDE) | lacks(j, HALVES - 1)) load(j);  // fault: poll
    });
  }
  // Notes a word that is still late, if there is one. Any will do for a time-out to name.
  KOG_DEVICE void find_late(Channel<Word>& awaited, bool& is_found) const {
    u32 late = N * WIDTH;  // counted within the batch, since its indices would each take a register
    unrolled<N * WIDTH>([&](int j) { late = lacks(j / WIDTH, WIDE + j % WIDTH) ? j : late; });
    if (!is_found) awaited = from + (at(late / WIDTH) + late % WIDTH), is_found = late < N * WIDTH;
  }
  // Of the jth run of so many polls, in their order.
  template <int TERMS>
  KOG_DEVICE float sum(int j, int i = 0) const {
    float total = from_bits(got[j * TERMS][i]);
    KOG_UNROLL for (int term = 1; term < TERMS; ++term) total += from_bits(got[j * TERMS + term][i]);
    return total;
  }
};

template <int N, int WIDTH = 1, class Word, class At>
KOG_DEVICE Polls<N, WIDTH, Word, At> start_polls(Channel<Word> from, At at, bool wanted = true) {
  Polls<N, WIDTH, Word, At> polls{from, at};
  if (wanted) unrolled<N>([&](int j) { polls.load(j); });
#ifdef KOG_AMD
  keep_order();  // or the first poll's word may be waited for before the others start
#endif
  return polls;
}

// One spin serves all the batches. With a spin each, the later ones would find their first polls stale, and each would
// take another round trip. Lanes leave together, so compilers know that a warp stays whole.
template <class First, class... Others>
KOG_DEVICE void spin(Block& b, First& first, Others&... others) {
  for (Patience patience;;) {
    first.repeat(), (others.repeat(), ...);
    auto awaited = first.from;
    bool is_late = false;
    first.find_late(awaited, is_late), (others.find_late(awaited, is_late), ...);
    if (!any_lane(is_late && b.keep_waiting(patience, awaited))) return;  // fault: poll-again
  }
}

// All of a warp's lanes call it together. After a time-out it goes on with what it has; the grid barrier stops the
// step.
template <class... Batches>
KOG_DEVICE void await_polls(Block& b, Batches&... polls) {
#ifdef KOG_TRACED
#ifdef KOG_GPU
  b.tracer().begin_poll(thread_index());  // a CPU's lone thread times just its waits
#endif
#endif
  (polls.add(-polls.from.tag), ...);
  if (__builtin_expect(any_lane((polls.stale_bits() | ...)), 0))
    (polls.add(polls.from.tag), ...), spin(b, polls...), (polls.add(-polls.from.tag), ...);
}

// Calls use(i, bits) for each i < count <= MOST, once word at(i) has arrived. All of the block's threads call it.
template <int MOST, class B, class Word, class At, class Use>
KOG_DEVICE void poll(B& b, u32 count, Channel<Word> from, At at, Use use) {
  constexpr int FIT = Channel<Word>::WIDE && POLL_BATCH > 8 ? 8 : POLL_BATCH;  // each holds its address, too
  constexpr int EACH = (MOST + B::SIZE - 1) / B::SIZE, BATCH = EACH < FIT ? EACH : FIT;
  KOG_ROLLED for (u32 batch = 0; batch < (EACH + BATCH - 1) / BATCH; ++batch) {
    if (batch * BATCH * B::SIZE + b.warp() * WARP_LANES >= count) break;
    const u32 first = batch * BATCH * B::SIZE + b.thread;
    auto polls = start_polls<BATCH>(from, [&](u32 j) { return at(min(first + j * B::SIZE, count - 1)); });
    await_polls(b, polls);
    KOG_UNROLL for (int j = 0; j < BATCH; ++j) {
      if (first + j * B::SIZE < count) use(first + j * B::SIZE, polls.got[j][0]);
    }
  }
}
template <int MOST, class Word, class Use>
KOG_DEVICE void poll(Block& b, u32 count, Channel<Word> from, Use use) {
  poll<MOST>(b, count, from, [](u32 i) { return i; }, use);
}

// A sum of which each warp has left its part.
template <int STRIDE = 1>
KOG_DEVICE float sum_of_warps(const float* parts) {
  if constexpr (STRIDE == 1) parts = (const float*)__builtin_assume_aligned(parts, CONSUMER_WARPS < 4 ? 4 : 16);
  if constexpr (STRIDE == CONSUMER_WARPS)
    return *parts;
  else
    return sum_of_warps<2 * STRIDE>(parts) + sum_of_warps<2 * STRIDE>(parts + STRIDE);
}

// The slice of a channel that a task reads into `values`. It starts at a multiple of its size. Several TERMS follow one
// another, and are added up.
template <int COUNT, class Word, int TERMS = 1>
struct Span {
  float* values;
  Channel<Word> from;
};
template <int COUNT, int TERMS = 1, class Word>
KOG_DEVICE Span<COUNT, Word, TERMS> span(float* values, Channel<Word> from) {
  return {values, from};
}

// A task's own rows, at most MOST, of each of TERMS vectors that lie STRIDE words apart.
template <int TERMS, int STRIDE, int MOST, class Word>
struct RowSpan {
  Channel<Word> from;
  u32 count;
};
template <int TERMS, int STRIDE, int MOST, class Word>
KOG_DEVICE RowSpan<TERMS, STRIDE, MOST, Word> row_span(Channel<Word> from, u32 count) {
  return {from, count};
}
// The same, with where they go: values[term][MOST].
template <int TERMS, int STRIDE, int MOST, class Word>
struct OwnRows : RowSpan<TERMS, STRIDE, MOST, Word> {
  float* values;
};
template <int TERMS, int STRIDE, int MOST, class Word>
KOG_DEVICE OwnRows<TERMS, STRIDE, MOST, Word> span(float* values, RowSpan<TERMS, STRIDE, MOST, Word> rows) {
  return {rows, values};
}

}  // namespace kog
