// Scores a cache's rows for one token, as decoding does.
#pragma once

#include "prompt/caches.h"
#include "search.h"

namespace kog {

// scores[row] is the sum over i of term(i, the row's product with query i). It has room for whole chunks.
template <u32 TERMS, class R, class Term>
KOG_DEVICE void score_rows(Worker&, R rows, u32 live, const char* queries, float* scores, Term term) {
  for (u32 first = 0; first < live; first += ATTENTION_CHUNK) {
    float totals[ATTENTION_CHUNK] = {};
    const u16* const next = first + ATTENTION_CHUNK < live ? rows.key(0, first + ATTENTION_CHUNK) : nullptr;
    score_chunk<typename R::Shape>(totals, (const float*)queries, rows.key(0, first), next, term);
    __builtin_memcpy(scores + first, totals, sizeof totals);
  }
}

}  // namespace kog
