// What becomes of a sampled token. Every row is sampled as plain decoding would sample it, and a draft stays only if it
// is that very token. So drafts change how many steps a text takes, and never the text.
#pragma once

#include "sample.h"

namespace kog {

KOG_DEVICE bool delivers(const Block& b) { return b.launch.tokens && b.index == 0 && b.thread == 0; }

KOG_DEVICE int drafts_wanted(const Launch& launch, const Sequence& s, u32 level) {
  return max(min(int(launch.drafts >> 4 * level) & MOST_DRAFTS, s.end - s.known), 0);
}

// A running mean over some sixteen drafts. With none to judge it creeps up, so that the drafter is tried again.
KOG_DEVICE int judged(int trust, bool had_drafts, bool guessed, bool right) {
  if (!had_drafts) return min(trust + FULL_TRUST / 128, FULL_TRUST);
  return guessed ? trust + (right * FULL_TRUST - trust) / 16 : trust;
}

// Every block writes the same word of the text, so each sees it whatever the others have done.
KOG_DEVICE void extend_text(Block& b, const Token& row, int token, bool ends) {
  CurrentStep& current = b.current();
  Progress& s = current.sequences[row.sequence];
  store_word(b.launch.texts + s.text + s.known, u32(token));
  s.last = token, s.read = s.known++, s.drafts = 0;
  if (ends) s.end = s.read;
  if (delivers(b))
    b.deliver(b.launch.tokens + current.delivered++,
              token | row.sequence << SEQUENCE_SHIFT | (row.guess ? 0 : STARTS_STEP));
}

// For the row whose turn it is. False if its sequence's later rows are void. Only the first thread writes, and only
// what no other reads before the next barrier.
KOG_DEVICE bool accept(Block& b, int token) {
  CurrentStep& current = b.current();
  const Token& row = current.tokens[b.token];
  Progress& s = current.sequences[row.sequence];
  if (is_drafting(first_lane(current.program))) {
    if (b.thread == 0) current.drafts[row.sequence * b.launch.most_drafts + s.drafts++] = token;
    return true;
  }
  u32 ends = 0;
  KOG_ROLLED for (u32 i = 0; first_lane(i < u32(s.eos_count)); i = opaque(i + 1)) {
    ends |= token == b.launch.eos[s.first_eos + i];
  }
  const Token& next = current.tokens[b.token + (row.pos < row.horizon)];
  const bool guessed = next.guess > row.guess, right = guessed && next.id == token;
  if (b.thread == 0 && row.pos + 1 == s.known) {
    extend_text(b, row, token, ends);
    if (DRAFTER != NO_DRAFTER && b.launch.drafter == LEARNED) {
      s.trust = judged(s.trust, guessed || row.guess, guessed, right);
      s.wanted = drafts_wanted(b.launch, s, s.trust / ((FULL_TRUST + 1) / LEVELS));
      s.drafter_read = min(s.drafter_read, s.read);
    }
  }
  return first_lane(!guessed || (right && !ends));
}

}  // namespace kog
