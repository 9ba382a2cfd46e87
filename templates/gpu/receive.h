// Receiving on a GPU, where a poll is a round trip through L2, so as many as possible are in flight together.
#pragma once

#include "handoff.h"
#include "layout.h"

namespace kog {

// Polls in flight, and keep(polls), which puts their words in place.
template <class Polls, class Keep>
struct Batch {
  Polls polls;
  Keep keep;
};
template <class Polls, class Keep>
KOG_DEVICE Batch<Polls, Keep> batch_of(Polls polls, Keep keep) {
  return {polls, keep};
}

// How SIZE threads share the polls of a slice. Each has POLLS, in BATCHES.
template <int SIZE, class Slice>
struct Turns;

// A long one is taken two words at a time.
template <int SIZE, int COUNT, class Word, int TERMS>
struct Turns<SIZE, Span<COUNT, Word, TERMS>> {
  static constexpr int WIDTH = COUNT % 2 || COUNT <= SIZE ? 1 : 2, EACH = (COUNT / WIDTH + SIZE - 1) / SIZE;
  static constexpr int POLLS = EACH * TERMS, FIT = POLL_BATCH / TERMS;
  static constexpr int BATCHES = (EACH + FIT - 1) / FIT, BATCH = (EACH + BATCHES - 1) / BATCHES;

  template <class B>
  static KOG_DEVICE auto start(B& b, Span<COUNT, Word, TERMS> span, u32 batch) {
    const auto at = [=, thread = b.thread](u32 j) { return ((batch * BATCH + j) * SIZE + thread) * WIDTH; };
    const auto clamped = [=](u32 j) { return min(at(j), u32(COUNT - WIDTH)); };
    const auto is_inside = [](u32 j) { return ((BATCHES - 1) * BATCH + j + 1) * SIZE * WIDTH <= COUNT; };
    const auto further = [=](u32 j) { return is_inside(j) ? j * SIZE * WIDTH : clamped(j) - clamped(0); };
    const auto of_term = [=](u32 j) { return further(j / TERMS) + j % TERMS * COUNT; };
    return batch_of(start_polls<BATCH * TERMS, WIDTH>(span.from + clamped(0), of_term), [=](const auto& polls) {
      KOG_UNROLL for (int j = 0; j < BATCH; ++j) {
        if (is_inside(j) || at(j) < COUNT)
          KOG_UNROLL for (int i = 0; i < WIDTH; ++i) span.values[at(j) + i] = polls.template sum<TERMS>(j, i);
      }
    });
  }
};

// A task with fewer than MOST rows reads its last again.
template <int SIZE, int TERMS, int STRIDE, int MOST, class Word>
struct Turns<SIZE, OwnRows<TERMS, STRIDE, MOST, Word>> {
  static constexpr int POLLS = (TERMS * MOST + SIZE - 1) / SIZE, BATCH = POLLS < POLL_BATCH ? POLLS : POLL_BATCH;
  static constexpr int BATCHES = (POLLS + BATCH - 1) / BATCH;

  template <class B>
  static KOG_DEVICE auto start(B& b, OwnRows<TERMS, STRIDE, MOST, Word> rows, u32 batch) {
    const u32 first = batch * BATCH * SIZE + b.thread, count = rows.count ? TERMS * MOST : 0;
    const auto word = [=](u32 j) {
      const u32 i = min(first + j * SIZE, TERMS * MOST - 1u);
      return i / MOST * STRIDE + min(i % MOST, rows.count - 1);
    };
    const bool is_wanted = batch * BATCH * SIZE + b.warp() * WARP_LANES < count;
    auto polls = start_polls<BATCH>(rows.from, word, is_wanted);
    if (!is_wanted) polls.add(rows.from.tag);  // as if zeros had arrived
    return batch_of(polls, [=](const auto& arrived) {
      KOG_UNROLL for (int j = 0; j < BATCH; ++j) {
        if (first + j * SIZE < count) rows.values[first + j * SIZE] = from_bits(arrived.got[j][0]);
      }
    });
  }
};

template <class... Batches>
KOG_DEVICE void finish(Block& b, Batches... batches) {
  await_polls(b, batches.polls...), (batches.keep(batches.polls), ...);
}

// In one round trip, if all their polls fit in a batch.
template <class B, class First, class... Others>
KOG_DEVICE void receive(B& b, First first, Others... others) {
  using Own = Turns<B::SIZE, First>;
  if constexpr ((Own::POLLS + ... + Turns<B::SIZE, Others>::POLLS) <= POLL_BATCH) {
    finish(b, Own::start(b, first, 0), Turns<B::SIZE, Others>::start(b, others, 0)...);
  } else {
    KOG_ROLLED for (u32 batch = 0; batch < Own::BATCHES; ++batch) finish(b, Own::start(b, first, batch));
    if constexpr (sizeof...(Others) > 0) receive(b, others...);
  }
}

template <class Rows>
KOG_DEVICE void prefetch_rows(Block&, Rows) {}

// A thread's elements of a short table, as they are stored. Their loads are in flight with the polls that follow.
template <int COUNT, int SIZE, class T>
struct LoadedTable {
  static constexpr int EACH = (COUNT + SIZE - 1) / SIZE;
  T own[EACH];

  KOG_DEVICE void store(Block& b, float* values) const {
    KOG_UNROLL for (int j = 0; j < EACH; ++j) {
      if (j * SIZE + b.thread < COUNT) values[j * SIZE + b.thread] = to_float(own[j]);
    }
  }
};
// A thread beyond the end loads the last element again, since a branch would wait for its loads.
template <int COUNT, class B, class Element>
KOG_DEVICE auto load_table(B& b, Element element) {
  LoadedTable<COUNT, B::SIZE, decltype(element(0))> table;
  KOG_UNROLL for (int j = 0; j < table.EACH; ++j) table.own[j] = element(min(j * B::SIZE + b.thread, COUNT - 1u));
  return table;
}

// Where a thread has at most one row, it polls that row's terms itself. It starts before the task's matrices, so what
// was sent long ago costs no round trip after them.
template <int TERMS, int STRIDE, int MOST, class Word>
KOG_DEVICE auto start_total(Block& b, RowSpan<TERMS, STRIDE, MOST, Word> rows) {
  return start_polls<TERMS>(
      rows.from + min(b.thread, rows.count - 1), [](u32 term) { return term * STRIDE; },
      b.warp() * WARP_LANES < rows.count);
}
template <int TERMS, class Word, class At>
KOG_DEVICE float total_of(Block& b, Polls<TERMS, 1, Word, At>& terms, u32 rows) {
  if (b.warp() * WARP_LANES >= rows) return 0;
  await_polls(b, terms);
  return terms.template sum<TERMS>(0);
}

}  // namespace kog
