// The kernel. It must be launched cooperatively, BLOCKS blocks of THREADS + PRODUCER_WARPS * WARP_LANES threads:
// blocks wait for one another, which is safe only while all are resident.
#pragma once

#include "token_loop.h"

namespace kog {

// Wide steps and narrow ones divide shared memory differently, so each stage starts its own ring, and drains it.
template <bool WIDE>
KOG_DEVICE void run_stage(const Launch& launch, char* shared) {
  constexpr u32 START = WIDE ? WIDE_LOCAL_BYTES : LOCAL_BYTES, SIZE = WIDE ? WIDE_RING_BYTES : RING_BYTES;
  Reserved& reserved = *(Reserved*)shared;
  if (thread_index() == 0)
    reserved.ring.initialise(), reserved.fault.step = reserved.rejection.step = reserved.stop = reserved.signalled = 0;
#ifdef KOG_TRACED
  if (thread_index() == 0) reserved.tracer = {};
#endif
  if (thread_index() < sizeof reserved.zeros / sizeof(Quad)) reserved.zeros[thread_index()] = {};
  sync_block();

  const u32 block = opaque(block_index());  // a scalar register would be held through all the consumers' code
  if (first_lane(thread_index()) >= THREADS) {
    const Stream& stream = stream_of(first_lane(block));
    if constexpr (WIDE)
      produce(reserved.ring, shared + START, SIZE,
              WideCursor(reread(launch), stream.wide_segments, shared, &reserved.signalled));
    else
      produce(reserved.ring, shared + START, SIZE,
              StreamCursor(reread(launch), stream.segments, shared, &reserved.signalled));
    return;
  }

  Block b(launch, shared, START, SIZE);
  if constexpr (WIDE) {
    const bool halted = !read_prompt(b);
    if (b.thread == 0) reserved.halted = halted;
  } else {
    decode(b);
  }
  if (b.thread != 0) return;
  store_flag(&reserved.ring.finished, 1);
  const Fault& fault = b.failed() ? reserved.fault : reserved.rejection;
  if (!load_flag(&fault.step)) return;
  Fault* report = reread(launch).faults + b.index;
  store_host(&report->phase, load_flag(&fault.phase));
  store_host(&report->word, load_flag(&fault.word));
  store_host(&report->step, load_flag(&fault.step));
}

}  // namespace kog

KOG_KERNEL(kog::THREADS + kog::PRODUCER_WARPS * kog::WARP_LANES) void kog_decode(const kog::Launch launch) {
  using namespace kog;
  char* shared = shared_memory<SHARED_BYTES>();
  if constexpr (STEP_TOKENS > 1)
    if (reread(launch).wide_tokens > 0) {
      run_stage<true>(launch, shared);
      leave_ring(), sync_block();
      if (first_lane(((Reserved*)shared)->halted)) return;
      if (thread_index() == 0) ((Reserved*)shared)->ring.retire();
    }
  run_stage<false>(launch, shared);
}
