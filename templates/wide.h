// The tokens of a wide step, and the turns in which they share a pass over a task's matrices. A turn's *members* are
// the tokens that it serves. Each token has its own copy of the channels and of the kept values.
#pragma once

#include "handoff.h"
#include "task.h"

namespace kog {

KOG_DEVICE int wide_steps(const Launch& launch) { return u32(launch.wide_tokens + STEP_TOKENS - 1) / STEP_TOKENS; }
KOG_DEVICE u32 tokens_in_step(const Block& b) { return min(STEP_TOKENS, b.launch.wide_tokens - b.step * STEP_TOKENS); }

KOG_DEVICE void begin_wide_phase(Block& b, int phase) {
  b.token = 0;  // or every phase would load each token's id, for the next to keep
  b.begin_phase(WIDE_PHASE + phase);
  b.tag = b.launch.first_tag + b.step - wide_steps(b.launch);
}

KOG_DEVICE u32 begin_token(Block& b, u32 token) {
  b.begin_token();
  const int before = b.launch.wide_tokens - b.step * STEP_TOKENS - token;
  b.pos = b.launch.first_pos - before, b.token = b.launch.prompt[-before];
  return token;
}

// One turn for all the tokens.
struct Together {
  u32 count;

  KOG_DEVICE explicit Together(const Block& b) : count(tokens_in_step(b)) {}
  KOG_DEVICE u32 token(u32 member) const { return member; }
  template <class T>
  KOG_DEVICE T task(T own, u32) const {
    return own;
  }
};

// What the tokens' routes picked, which every block works out alike. A *pick* counts [token][slot]. Each distinct
// expert becomes a turn, and the turns are assigned to the slots, so that the tasks of one slot stream it for all that
// picked it.
template <int SLOTS>
struct Plan {
  static constexpr int PICKS = STEP_TOKENS * SLOTS;
  static_assert(PICKS <= 1 << 16, "too long a route");

  u32 experts[PICKS];  // of each pick, or ABSENT
  u32 turns[PICKS];    // [slot][turn]: its expert, or ABSENT
  u32 counts[PICKS];   // and its members
  u32 leaders[PICKS];  // the expert of each pick that starts a turn, or ABSENT
  u16 places[PICKS];   // of each pick in its turn. An expert that has more picks than a turn holds gets several
  u16 members[PICKS][STEP_TOKENS];
};

// `routes` is the first token's. The plan is then signalled, as the step's `number`th.
template <int SLOTS>
KOG_DEVICE void make_plan(Block& b, Plan<SLOTS>& plan, const char* routes, u32 number) {
  const u32 picks = tokens_in_step(b) * SLOTS;
  const auto up_to = [](u32 pick, auto visit) {  // whole tokens, so that a route's loads are in flight together
    KOG_ROLLED for (u32 first = 0; first <= pick; first += SLOTS) {
      KOG_UNROLL for (u32 slot = 0; slot < SLOTS; ++slot) visit(first + slot);
    }
  };
  b.await_pause();
  b.sync();
  for (u32 i = b.thread; i < plan.PICKS; i += THREADS) {
    store_flag(plan.experts + i,
               i < picks ? max(((const int*)(routes + i / SLOTS * RESIDENT_BYTES))[i % SLOTS], 0) : Segment::ABSENT);
    store_flag(plan.turns + i, Segment::ABSENT), plan.counts[i] = 0;
  }
  b.sync();
  for (u32 i = b.thread; i < picks; i += THREADS) {
    const u32 expert = plan.experts[i];
    u32 earlier = 0;
    up_to(i, [&](u32 j) { earlier += (j < i) & (plan.experts[j] == expert); });
    plan.places[i] = earlier % STEP_TOKENS, plan.leaders[i] = earlier % STEP_TOKENS ? Segment::ABSENT : expert;
  }
  b.sync();
  for (u32 i = b.thread; i < picks; i += THREADS) {
    const u32 expert = plan.experts[i];
    u32 turns = 0, own = 0;
    up_to(i, [&](u32 j) {
      own = (j <= i) & (plan.leaders[j] == expert) ? turns : own, turns += plan.leaders[j] != Segment::ABSENT;
    });
    const u32 turn = own % SLOTS * STEP_TOKENS + own / SLOTS;
    plan.members[turn][plan.places[i]] = i;
    shared_add(plan.counts + turn, 1);
    if (plan.places[i] == 0) store_flag(plan.turns + turn, expert);
  }
  b.sync();
  b.signal_plan(number);
}

// One turn for all the tokens, each with its own experts: those from `first_slot` on.
template <int SLOTS>
struct Routed : Together {
  const u32* experts;

  KOG_DEVICE Routed(const Block& b, const Plan<SLOTS>& plan, u32 first_slot)
      : Together(b), experts(plan.experts + first_slot) {}
  KOG_DEVICE u32 expert(u32 member, u32 slot) const { return experts[member * SLOTS + slot]; }
};

// The turns that were assigned to a task's slot. For each member, it stands in for the task of the slot that made the
// pick. Each slot has ITEMS items, and ROWS rows, and all are cut alike.
template <int SLOTS, int ITEMS, int ROWS>
struct Union {
  const Plan<SLOTS>& plan;
  u32 slot, turn, count = 0;

  KOG_DEVICE Union(const Plan<SLOTS>& plan_, u32 item)
      : plan(plan_), slot(item / ITEMS), turn(slot * STEP_TOKENS - 1) {}
  KOG_DEVICE bool next() { return ++turn < (slot + 1) * STEP_TOKENS && (count = first_lane(plan.counts[turn])) > 0; }

  KOG_DEVICE u32 pick(u32 member) const { return first_lane(plan.members[turn][member]); }
  KOG_DEVICE u32 token(u32 member) const { return pick(member) / SLOTS; }
  KOG_DEVICE u32 expert(u32, u32) const { return plan.turns[turn]; }
  KOG_DEVICE Task<1> task(Task<1> own, u32 member) const {
    const int further = int(pick(member) % SLOTS - slot);
    own.item += further * ITEMS, own.rows[0].begin += further * ROWS;
    return own;
  }
};

}  // namespace kog
