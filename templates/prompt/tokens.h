// How workers share a step, and what a token knows of itself.
#pragma once

#include "prompt/worker.h"

namespace kog {

// Calls use(i) for this worker's share of the i < count. A worker has the same tokens in every step, so its own barrier
// is enough between two that go token by token.
template <class Use>
KOG_DEVICE void each_of(Worker& b, u32 count, Use use) {
  const u32 end = u32(u64(count) * (b.number() + 1) / WORKERS);
  KOG_ROLLED for (u32 i = u32(u64(count) * b.number() / WORKERS); i < end; ++i) use(i), sync_warp();
}
template <class Use>
KOG_DEVICE void each_token(Worker& b, Use use) {
  each_of(b, b.launch.chunk_tokens, [&](u32 token) { b.begin_token(token), use(); });
}

// A scan takes each of its TASKS through the tokens, in order. Where its states depend on only the last MEMORY tokens,
// it cuts them into runs, each of which starts so many early, with nothing to give until `begin`.
struct TokenRun {
  u32 first, begin, end;
  bool is_last;
};
template <u32 TASKS, u32 MEMORY, class Use>
KOG_DEVICE void each_run(Worker& b, Use use) {
  const u32 tokens = b.launch.chunk_tokens, runs = MEMORY ? max(min(WORKERS / TASKS, tokens / max(MEMORY, 1u)), 1u) : 1;
  each_of(b, TASKS * runs, [&](u32 i) {
    const u32 begin = tokens * (i / TASKS) / runs, end = tokens * (i / TASKS + 1) / runs;
    use(i % TASKS, TokenRun{max(begin, MEMORY) - MEMORY, begin, end, end == tokens});
  });
}
template <class Use>
KOG_DEVICE void tokens_in_order(Worker& b, TokenRun run, Use use) {
  KOG_ROLLED for (u32 token = run.first; token < run.end; ++token) b.begin_token(token), use();
}

KOG_DEVICE int position(Worker& b) { return b.launch.chunk_first + b.token; }
KOG_DEVICE char* state_of(Worker& b) { return b.launch.state; }
KOG_DEVICE int token_id(Worker& b) {
  return b.launch.texts[b.launch.sequences->text + position(b) + (DRAFTER == HEAD_DRAFTER && b.drafts())];
}

KOG_DEVICE void exchange_buffers(float*& first, float*& second) {
  float* const held = first;
  first = second, second = held;
}

}  // namespace kog
