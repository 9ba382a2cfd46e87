// Each block's own copy of where the sequences stand, and of what the current step is to do. Every block of every rank
// works out the same, from the tokens that the grid barrier gives them all.
#pragma once

#include "abi.h"
#include "config.h"

namespace kog {

// A program's number has these bits.
constexpr u32 MULTI_TOKEN = 1, DRAFTING = 2, NO_PROGRAM = 4;

// One row of a step. A sequence's rows lie together, in the order of their positions.
struct alignas(16) Token {
  i64 state;
  int pos, id;
  int sequence;
  int output;   // its row of the logits, or -1 if it does not sample
  int guess;    // 0 for a row that is sure to stay. The others are counted from 1
  int horizon;  // the last position among the rows that were added with it
};

struct Progress : Sequence {
  int drafter_read;
  int reach[2];        // how far the model's last rows went, and the drafter's, before any were taken back
  int wanted, drafts;  // for its next step, and how many of those it has
};

struct CurrentStep {
  u32 program, samples, count;  // of its rows
  u32 goes_on;                  // with the program of the step before, which also samples or not as this one does
  u32 number, ending, delivered;
  Token tokens[STEP_TOKENS];
  // For each row's copy of the channels, the steps that have written it, modulo 4. From SAMPLED_SHIFT on, the same
  // for the channels that only a step that samples writes; and from DRAFTER_SHIFT past each of those, the drafter's.
  u32 writes[STEP_TOKENS];
  int drafts[STEP_TOKENS];  // [sequence][Launch::most_drafts]
  Progress sequences[SEQUENCES < STEP_TOKENS ? SEQUENCES : STEP_TOKENS];
};

constexpr KOG_DEVICE bool is_drafting(u32 program) { return DRAFTER != NO_DRAFTER && program & DRAFTING; }
constexpr KOG_DEVICE bool is_multi_token(u32 program) { return STEP_TOKENS > 1 && program & MULTI_TOKEN; }

// Calls `use` with the type of a program.
template <class Use>
KOG_DEVICE auto with_program(u32 program, Use use) {
  if constexpr (DRAFTER != NO_DRAFTER)
    if (is_drafting(program)) return is_multi_token(program) ? use(DraftMultiToken()) : use(DraftDecode());
  if constexpr (STEP_TOKENS > 1)
    if (is_multi_token(program)) return use(MultiToken());
  return use(Decode());
}

}  // namespace kog
