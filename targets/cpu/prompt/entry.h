// What each of a launch's threads does with a chunk of a prompt.
#pragma once

#include "prompt/steps.h"

namespace kog {

static void run_prompt(Block& block) {
  Worker b(block);
  if (read_chunk(b) && b.index == 0) b.deliver(&((Outcome*)b.launch.stop)->steps, 1);
}

}  // namespace kog
