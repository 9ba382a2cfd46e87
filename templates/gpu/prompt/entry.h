// The prompt program's kernel. It must be launched cooperatively, BLOCKS blocks of PROMPT_THREADS threads.
#pragma once

#include "prompt/steps.h"

KOG_KERNEL(kog::PROMPT_THREADS) void kog_prompt(const kog::Launch launch) {
  using namespace kog;
  Worker b(launch, shared_memory<PROMPT_SHARED_BYTES>(), block_index());
  PromptReserved& reserved = b.reserved();
  if (thread_index() == 0) reserved.fault.step = reserved.rejection.step = reserved.barriers = 0;
  sync_block();
  const bool is_whole = read_chunk(b);
  b.afresh();
  if (b.in_block != 0) return;
  if (is_whole && b.index == 0) store_host(&((Outcome*)b.launch.stop)->steps, 1);
  report_fault(b.launch.faults + b.index, b.failed() ? reserved.fault : reserved.rejection);
}
