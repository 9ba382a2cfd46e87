// A thread of the prompt program. Its small maths is decoding's.
#pragma once

#include "attention.h"
#include "panel.h"
#include "prompt/chunk.h"

namespace kog {

constexpr bool KEYS_BY_CHANNEL = true;

struct Worker : Block, InChunk<Worker> {
  u32 barriers = 0;

  KOG_DEVICE explicit Worker(const Block& block) : Block(block) {}

  KOG_DEVICE u32 number() const { return index; }
  template <class T>
  KOG_DEVICE T& area() const {
    static_assert(sizeof(T) <= PROMPT_SHARED_BYTES, "the scheduler set aside too little");
    return *(T*)shared;
  }
  template <class Pass>
  KOG_DEVICE bool at_barrier(Pass pass) {
    return pass(++barriers);
  }
};

template <int COUNT, class Value>
KOG_DEVICE void evaluate(Worker&, int* values, Value value) {
  for (Count i = 0; i < COUNT; ++i) values[i] = value(i);
}

template <int COUNT, class Value>
KOG_DEVICE void send_to(Worker& b, u32 rank, float* values, Value value) {
  evaluate<COUNT>(b, b.on_rank(rank, values), value);
}

// Into the same place of every rank's peer buffer.
template <int COUNT, class Value>
KOG_DEVICE void send_to_all(Worker& b, float* values, Value value) {
  evaluate<COUNT>(b, values, value);
  for (int rank = 0; rank < RANKS; ++rank)
    if (rank != b.launch.rank) __builtin_memcpy(b.on_rank(rank, values), values, 4 * COUNT);
}

// Works out a new row of each of ROWS caches, and writes its channels STRIDE apart from place(its number).
template <u32 ROWS, u32 WIDTH, u32 STRIDE, class Value, class Place>
KOG_DEVICE void write_rows(Worker& b, Value value, Place place) {
  float* const rows = b.area<float[ROWS * WIDTH]>();
  evaluate<ROWS * WIDTH>(b, rows, value);
  for (u32 row = 0; row < ROWS; ++row) store_row<WIDTH, STRIDE>(b, place(row), rows + row * WIDTH);
}

}  // namespace kog
