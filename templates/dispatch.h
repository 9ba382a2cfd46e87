// Groups a step's tokens by the experts that they picked, so that each expert is streamed once.
#pragma once

#include "task.h"
#include "tokens.h"

namespace kog {

// Every block works this out alike. A *pick* counts [token][slot]. Each distinct expert gets a run of picks, and the
// runs are dealt to the route's slots, so that the tasks of one slot stream an expert for all that picked it.
template <int SLOTS>
struct DispatchTable {
  static constexpr int PICKS = STEP_TOKENS * SLOTS;
  static_assert(PICKS < 1 << 16, "too long a route");

  u32 experts[PICKS];     // of each pick, or ABSENT
  u32 runs[PICKS];        // [slot][run]: its expert, or ABSENT
  u16 leaders[PICKS];     // the first pick of each one's run. An expert with more picks than a run holds gets several
  u16 order[PICKS];       // the picks, run by run
  u16 lengths[PICKS];     // of the run of each of those
  u16 starts[SLOTS + 1];  // of each slot's runs, in that order
};

// `routes` is [token][SLOTS]. The table is then signalled, as the step's `number`th route.
template <int SLOTS>
KOG_DEVICE void dispatch(Block& b, DispatchTable<SLOTS>& table, const int* routes, u32 number) {
  const u32 picks = Tokens<STEP_TOKENS>(b).count * SLOTS;
  const auto each_pick = [&](auto visit) {  // whole tokens, so that a route's loads are in flight together
    KOG_ROLLED for (u32 first = 0; first < picks; first += SLOTS) {
      KOG_UNROLL for (u32 slot = 0; slot < SLOTS; ++slot) visit(first + slot);
    }
  };
  b.await_pause();
  b.sync();
  KOG_ROLLED for (u32 done = 0; done + b.warp() * WARP_LANES <= table.PICKS; done += THREADS) {
    const u32 i = done + b.thread;
    const int expert = routes[min(i, picks - 1)];
    u32 earlier = 0, leader = 0;
    each_pick([&](u32 j) {
      const bool same = (j <= i) & (routes[j] == expert);
      leader = same & (earlier % STEP_TOKENS == 0) ? j : leader, earlier += same;
    });
    if (i <= SLOTS) table.starts[i] = picks;
    if (i >= table.PICKS) continue;
    store_flag(table.experts + i, i < picks ? max(expert, 0) : Segment::ABSENT);
    store_flag(table.runs + i, Segment::ABSENT), table.leaders[i] = leader;
  }
  b.sync();
  KOG_ROLLED for (u32 done = 0; done + b.warp() * WARP_LANES < picks; done += THREADS) {
    const u32 i = min(done + b.thread, picks - 1), leader = table.leaders[i];
    u32 runs = 0, run = 0, place = 0, length = 0;
    each_pick([&](u32 j) {
      const u32 other = table.leaders[j];
      runs += other == j, run += (other == j) & (j < leader), length += other == leader;
      place += (other << 16 | j) < (leader << 16 | i);
    });
    if (done + b.thread >= picks) continue;
    table.order[place] = i, table.lengths[place] = length;
    if (i != leader) continue;
    const u32 each = (runs + SLOTS - 1) / SLOTS, slot = run / each;
    store_flag(table.runs + slot * STEP_TOKENS + run % each, max(routes[i], 0));
    if (run % each == 0) table.starts[slot] = place;
  }
  b.sync();
  b.signal_route(number);
}

// The picks of a task's slot, in groups of whole runs. For each member, the task stands in for that of the slot that
// made the pick. Each slot has ITEMS items, and ROWS rows, and all are cut alike.
template <int SLOTS, int ITEMS, int ROWS>
struct ExpertGroup {
  static constexpr int MOST = STEP_TOKENS, RUN = STEP_TOKENS;
  const DispatchTable<SLOTS>& table;
  u32 slot, first, count = 0;

  KOG_DEVICE ExpertGroup(const DispatchTable<SLOTS>& table_, u32 item)
      : table(table_), slot(item / ITEMS), first(first_lane(table.starts[slot])) {}
  KOG_DEVICE bool next() {
    first += count, count = first_lane(table.starts[slot + 1]) - first;
    if (count > MOST)
      for (count = 0; count + run_from(count) <= MOST;) count += run_from(count);
    return count > 0;
  }

  KOG_DEVICE u32 run_from(u32 member) const { return first_lane(table.lengths[first + member]); }
  KOG_DEVICE u32 pick(u32 member) const { return first_lane(table.order[first + member]); }
  KOG_DEVICE u32 token(u32 member) const { return pick(member) / SLOTS; }
  KOG_DEVICE int expert(u32 member, u32) const { return table.experts[pick(member)]; }
  KOG_DEVICE Task<1> task(Task<1> own, u32 member) const {
    const int further = int(pick(member) % SLOTS - slot);
    own.item += further * ITEMS, own.rows[0].begin += further * ROWS;
    return own;
  }
};

}  // namespace kog
