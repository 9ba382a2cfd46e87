// The kernel. It must be launched cooperatively, BLOCKS blocks of THREADS + PRODUCER_WARPS * WARP_LANES threads:
// blocks wait for one another, which is safe only while all are resident.
#pragma once

#include "token_loop.h"

namespace kog {

// The hardware deals blocks to its dies in turn. Numbered die by die, evenly spaced tasks use every die's L2.
KOG_DEVICE u32 block_number() {
  return BLOCKS % DIES ? block_index() : block_index() % DIES * (BLOCKS / DIES) + block_index() / DIES;
}

KOG_DEVICE void produce_run(const Launch& launch, char* shared, u32 block, u32 ring_start, u32 ring_bytes) {
  Reserved& reserved = *(Reserved*)shared;
  const u32 program = first_lane(reserved.program);
  const i64 segments = stream_of(first_lane(block), is_drafting(program)).segments[is_multi_token(program)];
  const StreamCursor cursor(is_drafting(program) ? reread(launch).draft_streams : reread(launch).streams, segments,
                            shared, &reserved.signalled, first_lane(reserved.first_step), first_lane(reserved.samples));
  produce(reserved.ring, shared + ring_start, ring_bytes, cursor);
}

KOG_DEVICE void consume_run(const Launch& launch, char* shared, u32 block, u32 ring_start, u32 ring_bytes) {
  Block b(launch, shared, first_lane(block), ring_start, ring_bytes);
  const bool is_whole = run_steps(b);
  b.afresh();
  if (b.thread != 0) return;
  Reserved& reserved = b.reserved();
  store_flag(&reserved.ring.finished, 1);
  if (!(reserved.halted = !is_whole || reserved.current.program == NO_PROGRAM)) return;
  end_launch(b);
  report_fault(b.launch.faults + b.index, b.failed() ? reserved.fault : reserved.rejection);
}

// Programs divide shared memory differently, so each *run* of steps of one program starts its own ring, and drains it.
template <bool PRODUCER>
KOG_DEVICE void run_programs(const Launch& launch, char* shared, u32 block) {
  Reserved& reserved = *(Reserved*)shared;
  KOG_ROLLED for (;;) {
    // Only here, before a barrier. At the loop's end, a branch of one thread hides from ptxas that warps stay whole.
    if (!PRODUCER && opaque(thread_index()) == 0) {
      CurrentStep& current = reserved.current;
      current.program == NO_PROGRAM ? plan_step(reread(launch), current) : reserved.ring.retire();
      reserved.ring.initialise();
      reserved.program = current.program, reserved.samples = current.samples, reserved.first_step = current.number;
    }
    sync_block();
    const u32 program = first_lane(reserved.program);
    const u32 ring_start = with_program(program, [](auto each) { return u32(each.LOCAL_BYTES); });
    const u32 ring_bytes = with_program(program, [](auto each) { return u32(each.RING_BYTES); });
    if constexpr (PRODUCER)
      produce_run(launch, shared, block, ring_start, ring_bytes);
    else
      consume_run(launch, shared, block, ring_start, ring_bytes);
    leave_ring(), sync_block();
    if (first_lane(reserved.halted)) return;
  }
}

}  // namespace kog

KOG_KERNEL(kog::THREADS + kog::PRODUCER_WARPS * kog::WARP_LANES) void kog_decode(const kog::Launch launch) {
  using namespace kog;
  char* shared = shared_memory<SHARED_BYTES>();
  Reserved& reserved = *(Reserved*)shared;
  if (thread_index() == 0) {
    reserved.fault.step = reserved.rejection.step = reserved.stop = reserved.signalled = 0;
#ifdef KOG_TRACED
    reserved.tracer = {};
#endif
  }
  if (thread_index() < sizeof reserved.zeros / sizeof(Quad)) reserved.zeros[thread_index()] = {};
  const u32 block = opaque(block_number());  // a scalar register would be held through all the consumers' code
  if (thread_index() < THREADS) begin_launch(launch, reserved.current, block, thread_index());
  sync_block();
  // Each role has its own loop, or the producers' constants would take registers all through the consumers' code.
  if (first_lane(thread_index()) >= THREADS)
    run_programs<true>(launch, shared, block);
  else
    run_programs<false>(launch, shared, block);
}
