// Bounds every spin. A block that gives up stops waiting altogether, runs to the grid barrier, and stops the grid
// there.
#pragma once

#include "config.h"
#include "scopes.h"
#ifdef KOG_TRACED
#include "trace.h"
#endif

namespace kog {

struct Patience {
  u32 polls = 0;
  u32 since = 0;  // in units of 2^16 ticks
};

struct Watchdog {
  Fault* fault;  // in shared memory; the host gets it as the block leaves
  int step = 0, phase = 0;

  KOG_DEVICE bool failed() const { return load_flag(&fault->step); }
#ifdef KOG_TRACED
  KOG_DEVICE Tracer& tracer() const { return *(Tracer*)(fault + 1); }
#endif

  // `word` names what is awaited. The clock is slow to read, so short waits never do; long ones also heed an abort in
  // `stop`.
  KOG_DEVICE bool allows(Patience& patience, u32 word, const u32* stop = nullptr) const {
    relax();
    if (++patience.polls % 64) return true;
    if (failed()) return false;
    const u32 now = u32(ticks() >> 16);
    if (patience.polls == 64) patience.since = now;
    const u32 waited = now - patience.since;
    const bool aborted = stop && waited > (TICKS_PER_SECOND / 100 >> 16) && load_host(stop) == HOST_ABORT;
    if (!aborted && waited <= (TIMEOUT_SECONDS * TICKS_PER_SECOND >> 16)) return true;
    store_flag(&fault->phase, phase), store_flag(&fault->word, word), store_flag(&fault->step, step + 1);
    return false;
  }
};

// If it is one, from shared memory to the host.
KOG_DEVICE void report_fault(Fault* report, const Fault& fault) {
  if (!load_flag(&fault.step)) return;
  store_host(&report->phase, load_flag(&fault.phase));
  store_host(&report->word, load_flag(&fault.word));
  store_host(&report->step, load_flag(&fault.step));
}

}  // namespace kog
