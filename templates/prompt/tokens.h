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
// All of them, on this worker alone.
template <class Use>
KOG_DEVICE void tokens_in_order(Worker& b, Use use) {
  KOG_ROLLED for (u32 token = 0; token < b.launch.chunk_tokens; ++token) b.begin_token(token), use();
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
