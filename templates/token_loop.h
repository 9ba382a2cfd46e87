// Every block of every rank runs this loop, in step with the others. Whatever lives through it takes a register from
// every phase, so nothing is worked out ahead of its use.
#pragma once

#include "model.h"

namespace kog {

KOG_DEVICE bool is_multi_token(const StepRange& range) { return STEP_TOKENS > 1 && first_lane(range.program); }
KOG_DEVICE int tokens_of(const StepRange& range) { return range.program ? STEP_TOKENS : 1; }
KOG_DEVICE bool delivers(const Block& b) { return b.launch.tokens && b.index == 0 && b.thread == 0; }

// Gives a step the next of its range's slots, if any are left. Thread t alone ever writes token t.
KOG_DEVICE void take_slots(Block& b) {
  CurrentStep& current = b.current();
  const int most = tokens_of(current.range), taken = (b.step - current.range.first_step) * most;
  const int count = min(current.range.slots - taken, most);
  KOG_ROLLED for (int token = b.thread; token < count; token += THREADS) {
    const TokenSlot* slot = b.launch.slots + current.range.first_slot + taken + token;
    current.tokens[token].sequence = b.launch.sequences[slot->sequence], current.tokens[token].slot = *slot;
  }
  // A copy of the channels starts with each block's own count of the writes to it, which so outlasts the launch.
  KOG_ROLLED for (u32 token = b.thread; token < (count > 0 ? count : current.count); token += THREADS) {
    u32& writes = b.launch.channels[token * CHANNEL_WORDS + 2 * b.index];
    const u32 samples = current.range.samples != 0;
    current.writes[token] = writes = (writes + 1 + (samples << SAMPLED_SHIFT)) & (TAG_BITS | TAG_BITS << SAMPLED_SHIFT);
  }
  if (b.thread == 0 && count > 0) current.count = count;
  b.sync();
#ifdef KOG_TRACED
  if (b.thread == 0) b.tracer().barriers = 0;  // a phase's barriers show that the block had a task
#endif
}

// Tells the host how many slots have been used, so that it knows what a stopped launch has left in the state.
KOG_DEVICE void report_slots(Block& b) {
  if (!delivers(b)) return;
  const StepRange& range = b.current().range;
  const int taken = (b.step - range.first_step) * tokens_of(range);
  if (taken < range.slots) b.deliver(b.launch.stop + 1, range.first_slot + taken + b.current().count);
}

// All but the last.
template <class Program>
KOG_DEVICE void run_phases(Block& b) {
  b.use_ring(Program::LOCAL_BYTES, Program::RING_BYTES);
  for (Phases<Program> phases(b); phases.kind != phases.NONE;) run_some(phases);
  b.begin_phase(Program::FIRST_PHASE + Program::PHASES - 1);
  b.end_stream(stream_of(b.index));
}

// The last phase of either program. False if the kernel is to stop.
KOG_DEVICE bool sample_tokens(Block& b) {
  CurrentStep& current = b.current();
  const u32 count = STEP_TOKENS > 1 ? opaque(current.count) : 1;
  u32 ends = 0;
  KOG_ROLLED for (u32 token = 0; first_lane(token < count); token = opaque(token + 1)) {
    b.token = token, b.afresh();
    TokenSlot& slot = current.tokens[token].slot;
    const int output = slot.output;
    const Choice choice =
        Sampler{is_multi_token(current.range) ? logits_of(MultiToken(), b) : logits_of(Decode(), b), b}.sample();
    if (choice.stop || !first_lane(current.range.samples)) return !choice.stop;
    if (delivers(b)) b.deliver(b.launch.tokens + output, choice.token);
    if (b.thread == token % THREADS) slot.token = choice.token, slot.pos += 1, slot.output += count;
    KOG_ROLLED for (int i = 0; i < b.launch.eos_count; ++i) ends = opaque(ends | (choice.token == b.launch.eos[i]));
  }
  return !first_lane(ends);
}

// Runs the block's current range of steps. False if the kernel is to stop.
KOG_DEVICE bool run_steps(Block& b) {
  const StepRange& range = b.current().range;
  for (int step = range.first_step; step < int(first_lane(range.first_step + range.steps)); step = b.step + 1) {
    b.begin_step(step);
    take_slots(b);
    if (is_multi_token(range))
      run_phases<MultiToken>(b);
    else
      run_phases<Decode>(b);
    const bool goes_on = sample_tokens(b);
#ifdef KOG_TRACED
    record_phase(b);
#endif
    report_slots(b);
    if (!goes_on) return false;
  }
  return true;
}

}  // namespace kog
