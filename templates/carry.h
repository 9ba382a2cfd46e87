// What a row of the model hands to a learned drafter, and what a drafter's row hands to its next. Each has a ring of
// rows in the state, long enough for the most that a drafter lags. A fenced grid barrier lies between a write and its
// readers.
#pragma once

#include "handoff.h"
#include "tokens.h"

namespace kog {

KOG_DEVICE u32* carry_at(Block& b, bool of_drafter, u32 pos) {
  return (u32*)(state_of(b) + i64(CARRY_AT) * LINE_BYTES) + (of_drafter * CARRY_ROWS + pos % CARRY_ROWS) * CARRY_WORDS;
}

KOG_DEVICE float guess_of(Block& b) { return b.current().tokens[b.token].guess; }
KOG_DEVICE u32* carry_in(Block& b) { return carry_at(b, first_lane(guess_of(b) > 0), position(b)); }
KOG_DEVICE u32* model_carry_out(Block& b) { return carry_at(b, false, position(b)); }
KOG_DEVICE u32* drafter_carry_out(Block& b) { return carry_at(b, true, position(b) + 1); }

KOG_DEVICE float load_carry(u32* word) { return from_bits(load_word(word)); }
KOG_DEVICE void store_carry(u32* word, float value) { store_word(word, to_bits(value)); }

}  // namespace kog
