// What a task does with its own part of the state, alike on every target.
#pragma once

#include "block.h"

namespace kog {

// An array as it stands before a position. `bytes` is the size of a version, with every task's copy.
template <class B>
KOG_DEVICE char* version_of(B& b, char* array, u32 pos, i64 bytes) {
  return array + (VERSIONS > 1 ? pos & b.launch.versions : 0) * bytes;
}

// A sequence starts from `fill`, so the host never has to clear a state.
template <int COUNT>
KOG_DEVICE void load_state(Block& b, float* values, const float* copy, float fill, int pos) {
  constexpr int EACH = (COUNT + THREADS - 1) / THREADS, BATCH = EACH < 8 ? EACH : 8;  // loads in flight together
  KOG_ROLLED for (Count first = b.thread; first < COUNT; first += BATCH * THREADS) {
    float held[BATCH];
    KOG_UNROLL for (int j = 0; j < BATCH; ++j) {
      held[j] = copy[COUNT % (BATCH * THREADS) ? min(first + j * THREADS, Count(COUNT - 1)) : first + j * THREADS];
    }
    KOG_UNROLL for (int j = 0; j < BATCH; ++j) {
      if (COUNT % (BATCH * THREADS) == 0 || first + j * THREADS < COUNT)
        values[first + j * THREADS] = pos ? held[j] : fill;
    }
  }
}

}  // namespace kog
