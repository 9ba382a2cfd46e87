// Times the kernels' own ring and polls. The usual consumer warps do nothing but empty the ring. As many more, which
// follow the producers, do rounds of one kind meanwhile, so a round never waits for a weight.
// `kogc gpu-report` reads the times.
#pragma once

#include "handoff.h"

namespace kog {

#ifndef KOG_EMULATED
KOG_DEVICE u64 timestamp() { return ticks() * (1000000000 / TICKS_PER_SECOND); }
#endif

constexpr int MOST_WORDS = 2048, CHUNK_BYTES = 16384;

enum Kind : u32 { BARRIER = 0, LOAD = 1, HANDOFF = 2, LINK = 3, LONE_LOAD = 4 };
struct Order {
  u32 kind, words, rounds, chunks;
};
struct Times {
  i64 stream_start, stream_end, rounds_start, rounds_end, failed, mixed;
};
constexpr int FIRST_POLLER = THREADS + PRODUCER_WARPS * WARP_LANES;
static_assert(MOST_WORDS <= THREADS * POLL_BATCH && CHUNK_BYTES <= RING_BYTES,
              "a poll is one trip, and a chunk fits the ring");

KOG_DEVICE void empty_ring(Block& b, Order order, Times& times) {
  if (b.thread == 0) times.stream_start = timestamp();
  KOG_ROLLED for (u32 chunk = 0; chunk < order.chunks; ++chunk) b.ring.skip(chunk ? CHUNK_BYTES : 0, b, CHUNK_BYTES);
  // What this warp has seen land is there for the others too, so the producer may go.
  if (b.thread == 0) times.stream_end = timestamp(), store_flag(&b.reserved().ring.finished, 1);
}

// Rounds alternate between two channels. Each reader of one is also a writer of the other, after its barrier, so
// nobody can rewrite a word that is still awaited.
KOG_DEVICE void do_round(Block& b, u32 kind, u32 words, u32 round) {
  const auto use = [&](u32, u32 bits) { b.token ^= bits; };  // or only each word's tag would be loaded
  if (kind == LINK) {
    const u32 first = (round % 2 * BLOCKS + b.index) * RANKS;
    const Channel<Packet<u64>> packets{(Packet<u64>*)b.launch.peer_buffer + first, b.launch.first_tag + round};
    if (b.thread == 0) publish_bits(b, packets + b.launch.rank, round);
    poll<RANKS>(b, RANKS, packets, use);
  } else if (kind != BARRIER && (kind != LONE_LOAD || b.index == 0 || round == 0)) {
    if (kind != HANDOFF) round = 0;  // the first round's words, which stay there
    const Channel<u64> own{(u64*)b.launch.channels + round % 2 * MOST_WORDS, b.launch.first_tag + round};
    const u32 begin = b.index * words / BLOCKS, end = (b.index + 1) * words / BLOCKS;
    if (b.turn != own.tag) {
      b.turn = own.tag;
      for (u32 i = begin + b.thread; i < end; i += THREADS) publish_bits(b, own + i, round);
    }
    if (words <= BLOCKS)
      poll<BLOCKS>(b, words, own, use);  // a long batch's instructions would count as latency
    else
      poll<MOST_WORDS>(b, words, own, use);
  }
  b.sync();
}

KOG_DEVICE void do_rounds(Block& b, Order order, Times& times) {
  const u32 untimed = order.rounds / 8 + 1;  // until all blocks and ranks are in step, and the streams are flowing
  b.thread -= FIRST_POLLER;
  KOG_ROLLED for (u32 round = 0; round < untimed + order.rounds; ++round) {
    if (round == untimed && b.thread == 0) times.rounds_start = timestamp();
    do_round(b, order.kind, order.words, round);
  }
  if (b.thread == 0) times.rounds_end = timestamp(), times.mixed = b.token;
}

}  // namespace kog

KOG_KERNEL(kog::FIRST_POLLER + kog::THREADS) void kog_decode(const kog::Launch launch) {
  using namespace kog;
  char* shared = shared_memory<RESERVED_BYTES + RING_BYTES>();
  Reserved& reserved = *(Reserved*)shared;
  if (thread_index() == 0) reserved.ring.initialise(), reserved.fault.step = 0;
  sync_block();

  const u32 leader = first_lane(thread_index());
  if (leader >= THREADS && leader < FIRST_POLLER) {
    const i64 segments = 2 * sizeof(Segment) * block_index();
    return produce(reserved.ring, shared + RESERVED_BYTES, RING_BYTES,
                   StreamCursor(launch.streams, segments, shared, &reserved.signalled, 0, true));
  }
  Block b(launch, shared, block_index(), RESERVED_BYTES, RING_BYTES);
  const Order order = load_uniform((const Order*)launch.tables);
  Times& times = ((Times*)launch.logits)[block_index()];
  if (leader < THREADS)
    empty_ring(b, order, times);
  else
    do_rounds(b, order, times);
  if (b.thread == 0 && b.failed()) times.failed = 1;
}
