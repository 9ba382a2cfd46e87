// The prompt program reads a *chunk* of a prompt in one launch. It is a list of steps, each for all of the chunk's
// tokens, with every value in global memory. In a step, a *worker* takes whole tokens, or a block takes tiles of them.
// A worker is a GPU's warp, or a CPU's thread.
#pragma once

#include "abi.h"
#include "config.h"
#include "scalar.h"

namespace kog {

constexpr int WORKERS = BLOCKS * PROMPT_WARPS;

// A value for each token of the chunk.
template <class T, u32 BYTES_>
struct ByToken {
  static constexpr u32 BYTES = BYTES_;
  char* start;
  KOG_DEVICE T* of(u32 token) const { return (T*)__builtin_assume_aligned(start + u64(token) * BYTES, 32); }
};

// What each kind of device's Worker has in common.
template <class W>
struct InChunk {
  KOG_DEVICE const W& self() const { return *static_cast<const W*>(this); }
  KOG_DEVICE bool drafts() const { return PROMPT_MODEL_STEPS < PROMPT_STEPS && self().phase >= PROMPT_MODEL_STEPS; }

  // An address counts lines of the work memory, or from IN_PEER_BUFFER on, of the memory that other ranks write.
  template <class T>
  KOG_DEVICE T* whole(u32 address) const {
    const Launch& launch = self().launch;
    char* const memory = RANKS > 1 && address >= IN_PEER_BUFFER ? (char*)launch.peer_buffer : launch.work;
    return (T*)(memory + u64(address % IN_PEER_BUFFER) * LINE_BYTES);
  }
  template <class T, u32 BYTES>
  KOG_DEVICE ByToken<T, BYTES> by_token(u32 address) const {
    return {whole<char>(address)};
  }
  // Of the token whose turn it is.
  template <class T, u32 BYTES>
  KOG_DEVICE T* own(u32 address) const {
    return by_token<T, BYTES>(address).of(self().token);
  }
  template <u32 BYTES>
  KOG_DEVICE float* of_worker(u32 address) const {
    return by_token<float, BYTES>(address).of(self().number());
  }
  // The same place in another rank's peer buffer.
  KOG_DEVICE float* on_rank(u32 rank, float* place) const {
    return (float*)self().peers()[rank] + (place - (float*)self().launch.peer_buffer);
  }
};

}  // namespace kog
