// Groups a step's tokens by the experts that they picked, so that each expert is streamed once.
#pragma once

#include "task.h"
#include "tokens.h"

namespace kog {

// Every block works this out alike. A *pick* counts [token][slot]. Each distinct expert gets a group, and the groups
// are assigned to the route's slots, so that the tasks of one slot stream an expert for all that picked it.
template <int SLOTS>
struct DispatchTable {
  static constexpr int PICKS = STEP_TOKENS * SLOTS;
  static_assert(PICKS <= 1 << 16, "too long a route");

  u32 experts[PICKS];  // of each pick, or ABSENT
  u32 groups[PICKS];   // [slot][group]: its expert, or ABSENT
  u32 counts[PICKS];   // and its members
  u32 leaders[PICKS];  // the expert of each pick that starts a group, or ABSENT
  u16 places[PICKS];   // of each pick in its group. An expert that has more picks than a group holds gets several
  u16 members[PICKS][STEP_TOKENS];
};

// `routes` is [token][SLOTS]. The table is then signalled, as the step's `number`th route.
template <int SLOTS>
KOG_DEVICE void dispatch(Block& b, DispatchTable<SLOTS>& table, const int* routes, u32 number) {
  const u32 picks = Tokens<STEP_TOKENS>(b).count * SLOTS;
  const auto up_to = [](u32 pick, auto visit) {  // whole tokens, so that a route's loads are in flight together
    KOG_ROLLED for (u32 first = 0; first <= pick; first += SLOTS) {
      KOG_UNROLL for (u32 slot = 0; slot < SLOTS; ++slot) visit(first + slot);
    }
  };
  b.await_pause();
  b.sync();
  for (u32 i = b.thread; i < table.PICKS; i += THREADS) {
    store_flag(table.experts + i, i < picks ? max(routes[i], 0) : Segment::ABSENT);
    store_flag(table.groups + i, Segment::ABSENT), table.counts[i] = 0;
  }
  b.sync();
  for (u32 i = b.thread; i < picks; i += THREADS) {
    const u32 expert = table.experts[i];
    u32 earlier = 0;
    up_to(i, [&](u32 j) { earlier += (j < i) & (table.experts[j] == expert); });
    table.places[i] = earlier % STEP_TOKENS, table.leaders[i] = earlier % STEP_TOKENS ? Segment::ABSENT : expert;
  }
  b.sync();
  for (u32 i = b.thread; i < picks; i += THREADS) {
    const u32 expert = table.experts[i];
    u32 groups = 0, own = 0;
    up_to(i, [&](u32 j) {
      own = (j <= i) & (table.leaders[j] == expert) ? groups : own, groups += table.leaders[j] != Segment::ABSENT;
    });
    const u32 group = own % SLOTS * STEP_TOKENS + own / SLOTS;
    table.members[group][table.places[i]] = i;
    shared_add(table.counts + group, 1);
    if (table.places[i] == 0) store_flag(table.groups + group, expert);
  }
  b.sync();
  b.signal_route(number);
}

// The groups that were assigned to a task's slot. For each member, the task stands in for that of the slot that made
// the pick. Each slot has ITEMS items, and ROWS rows, and all are cut alike.
template <int SLOTS, int ITEMS, int ROWS>
struct ExpertGroup {
  static constexpr int MOST = STEP_TOKENS;
  const DispatchTable<SLOTS>& table;
  u32 slot, group, count = 0;

  KOG_DEVICE ExpertGroup(const DispatchTable<SLOTS>& table_, u32 item)
      : table(table_), slot(item / ITEMS), group(slot * STEP_TOKENS - 1) {}
  KOG_DEVICE bool next() { return ++group < (slot + 1) * STEP_TOKENS && (count = first_lane(table.counts[group])) > 0; }

  KOG_DEVICE u32 pick(u32 member) const { return first_lane(table.members[group][member]); }
  KOG_DEVICE u32 token(u32 member) const { return pick(member) / SLOTS; }
  KOG_DEVICE int expert(u32, u32) const { return table.groups[group]; }
  KOG_DEVICE Task<1> task(Task<1> own, u32 member) const {
    const int further = int(pick(member) % SLOTS - slot);
    own.item += further * ITEMS, own.rows[0].begin += further * ROWS;
    return own;
  }
};

}  // namespace kog
