// A product's shape, its picks in the order of their experts, and where its packed rows are.
#pragma once

#include "layout.h"
#include "prompt/tokens.h"

namespace kog {

// A token has ITEMS products with ROWS rows each, for each of SLOTS picks. Their results lie PITCH apart. It has an
// operand for each item, and for each pick too, if OPERAND_SLOTS is not 1.
template <class Matrix_, u32 ROWS_, u32 PITCH_, u32 ITEMS_, u32 EXPERTS_ = 0, u32 SLOTS_ = 1, u32 OPERAND_SLOTS_ = 1>
struct Product {
  using Matrix = Matrix_;
  static constexpr u32 ROWS = ROWS_, PITCH = PITCH_, ITEMS = ITEMS_, EXPERTS = EXPERTS_, SLOTS = SLOTS_,
                       OPERANDS = OPERAND_SLOTS_ * ITEMS;
  const char* start;
  u64 expert_bytes;
  const RowPlace* places;
  const u32* sorted;  // where each expert's picks begin, and the last one's end; and then the picks
  u32 tokens;

  // The first two count lines.
  KOG_DEVICE Product(Worker& b, u32 offset, u32 expert_lines, u32 first_place, const u32* sorted_ = nullptr)
      : start((b.drafts() ? b.launch.draft_streams : b.launch.streams) + u64(offset) * LINE_BYTES),
        expert_bytes(u64(expert_lines) * LINE_BYTES),
        places(b.launch.rows + first_place),
        sorted(sorted_),
        tokens(b.launch.chunk_tokens) {}

  // Without experts, there is one, and each token picks it.
  KOG_DEVICE u32 begin_of(u32 expert) const { return EXPERTS ? first_lane(sorted[expert]) : expert * tokens; }
  KOG_DEVICE u32 pick(u32 i) const { return EXPERTS ? sorted[EXPERTS + 1 + i] : i; }
  static KOG_DEVICE u32 operand_of(u32 pick, u32 item) { return pick % OPERAND_SLOTS_ * ITEMS + item; }
  template <class Results>
  static KOG_DEVICE float* result_of(Results results, u32 pick, u32 item) {
    return results.of(pick / SLOTS) + (pick % SLOTS * ITEMS + item) * PITCH;
  }
  // Rows past the last repeat it.
  KOG_DEVICE RowPlace place_of(u32 item, u32 row) const { return places[item * ROWS + min(row, ROWS - 1)]; }
  KOG_DEVICE const char* task_of(u32 expert, const RowPlace& place) const {
    return start + expert * expert_bytes + place.offset;
  }
};

// A *pick* counts [token][slot]. A worker takes an expert, and each of its lanes lists those of its own picks.
template <int EXPERTS, u32 SLOTS, class Routes>
KOG_DEVICE void sort_picks(Worker& b, Routes routes, u32* sorted) {
  constexpr u32 BATCH = 8;  // loads in flight together
  const u32 picks = b.launch.chunk_tokens * SLOTS;
  const auto each_pick = [&](auto use) {
    KOG_ROLLED for (u32 first = b.thread; first < picks; first += BATCH * WARP_LANES) {
      int experts[BATCH];
      KOG_UNROLL for (u32 i = 0; i < BATCH; ++i) {
        const u32 pick = min(first + i * WARP_LANES, picks - 1);
        experts[i] = min(max(routes.of(pick / SLOTS)[pick % SLOTS], 0), EXPERTS - 1);
      }
      KOG_UNROLL for (u32 i = 0; i < BATCH; ++i) {
        if (first + i * WARP_LANES < picks) use(first + i * WARP_LANES, u32(experts[i]));
      }
    }
  };
  each_of(b, EXPERTS, [&](u32 own) {
    u32 before = 0, count = 0;
    each_pick([&](u32, u32 expert) { before += expert < own, count += expert == own; });
    sum_of_later_lanes(before, b.thread);
    u32 place = before + sum_of_later_lanes(count, b.thread);
    if (b.thread == 0) sorted[own] = before;
    if (b.thread == 0 && own == EXPERTS - 1) sorted[EXPERTS] = picks;
    each_pick([&](u32 pick, u32 expert) {
      if (expert == own) sorted[EXPERTS + 1 + place++] = pick;
    });
  });
}

}  // namespace kog
