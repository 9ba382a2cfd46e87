// Timestamps for `kogc bench --trace`, which kogc/tools/trace.py reads. Only a traced kernel has this file, and the
// other headers' KOG_TRACED lines. A block's first thread does it all, on words that no other touches, so tracing adds
// no barrier and no wait, and nothing that it finds steers the kernel.
#pragma once

#include "abi.h"
#include "config.h"

namespace kog {

#ifndef KOG_EMULATED
// In nanoseconds. All of a chip's blocks share this clock, which they would not a cycle counter.
KOG_DEVICE u64 timestamp() { return ticks() * (1000000000 / TICKS_PER_SECOND); }
#endif

// What a block has done in this phase. A wait takes its start from a total and adds its end, so no register holds it.
struct Tracer {
  u32 handoffs, weights, barriers, polling;

  // Threads poll different words, and the block has them all only at the next barrier. Of an operand, a
  // warp needs only its own.
  KOG_DEVICE void begin_poll(u32 thread) {
    if (thread == 0 && !polling) polling = 1, handoffs -= u32(timestamp());
  }
  KOG_DEVICE void end_poll(u32 thread) {
    if (thread == 0 && polling) polling = 0, handoffs += u32(timestamp());
  }
  KOG_DEVICE void pass_barrier(u32 thread) {
    if (thread == 0) ++barriers, end_poll(thread);
  }
};

// Adds the rest of its scope to a total.
struct Stopwatch {
  u32& total;
  const u32 thread;

  KOG_DEVICE Stopwatch(u32& total_, u32 thread_) : total(total_), thread(thread_) {
    if (thread == 0) total -= u32(timestamp());
  }
  KOG_DEVICE ~Stopwatch() {
    if (thread == 0) total += u32(timestamp());
  }
};

// Records follow the channels, as [block][step][phase]. Only decoding steps leave any. They overwrite older ones, so a
// launch leaves its last few.
template <class Block>
KOG_DEVICE void record_phase(Block& b) {
  if (b.thread != 0) return;
  Tracer& tracer = b.tracer();
  if (b.phase < Decode::PHASES) {
    Record* records = (Record*)(b.launch.channels + i64(STEP_TOKENS) * CHANNEL_WORDS);
    const u64 now = timestamp();
    Record& record =
        records[(u32(b.index) * TRACED_STEPS + u32(b.step) % TRACED_STEPS) * Decode::PHASES + u32(b.phase)];
    record.end = now, record.handoffs = tracer.handoffs + (tracer.polling ? u32(now) : 0);
    record.weights = tracer.weights, record.barriers = tracer.barriers;
  }
  tracer.handoffs = tracer.weights = tracer.barriers = tracer.polling = 0;
}

}  // namespace kog
