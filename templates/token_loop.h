// Every block of every rank runs these loops, in step with the others.
#pragma once

#include "model.h"

namespace kog {

// Feeds the caches with the launch's `wide_tokens`. False if the kernel is to stop.
KOG_DEVICE bool read_prompt(Block& b) {
  if constexpr (STEP_TOKENS == 1) return true;
  for (int step = 0; step < wide_steps(b.launch); ++step) {
    b.begin_step(step, 0);
    for (int phase = 0; phase < WIDE_PHASES; ++phase) {
      begin_wide_phase(b, phase);
      run_wide_phase(b, phase);
    }
    begin_wide_phase(b, WIDE_PHASES);
    step = b.step;
    b.end_wide_step();
    const bool stop = end_wide_step(b);
    if (b.launch.tokens && b.index == 0 && b.thread == 0) b.deliver(b.launch.stop + 1, step + 1);
    if (stop) return false;
  }
  return true;
}

KOG_DEVICE void decode(Block& b) {
  constexpr int LAST = PHASES - 1;
  const Launch& launch = b.launch;
  for (int step = 0; step < launch.steps; ++step) {
    b.begin_step(step, step < launch.prompt_length ? launch.prompt[step] : b.token);
    // Whatever lives through this loop takes a register from every phase, so nothing is worked out ahead of its use.
    for (int phase = 0; phase < PROMPT_PHASES || (phase < LAST && launch.scores(b.step)); ++phase) {
      b.begin_phase(phase);  // fault: phase-start
      run_phase(b, phase);
#ifdef KOG_TRACED
      record_phase(b);
#endif
    }
    b.begin_phase(LAST);
    step = b.step;
    b.rewind_stream(stream_of(b.index), launch.scores(step));
    const Choice choice = sample(b);
#ifdef KOG_TRACED
    record_phase(b);
#endif
    if (choice.stop) return;
    b.token = choice.token;
    if (step < launch.prompt_length - 1) continue;
    if (launch.tokens && b.index == 0 && b.thread == 0)
      b.deliver(launch.tokens + (step - launch.prompt_length + 1), choice.token);
    for (int i = 0; i < launch.eos_count; ++i)
      if (choice.token == launch.eos[i]) return;
  }
}

}  // namespace kog
