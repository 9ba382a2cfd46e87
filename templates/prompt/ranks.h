// Sums over ranks. Each token has an owner, which gets every rank's term, adds them up in order, and sends all the
// total. So a link carries each token's row about twice, however many ranks there are.
#pragma once

#include "prompt/tokens.h"

namespace kog {

// Workers that have a few tokens each still send to all the ranks at once.
KOG_DEVICE u32 owner_of(u32 token) { return (token + token / RANKS) % RANKS; }

// In its owner's buffer, a token's terms take the places of RANKS tokens.
template <int COUNT, class Terms, class Value>
KOG_DEVICE void send_term(Worker& b, Terms terms, Value value) {
  send_to<COUNT>(b, owner_of(b.token), terms.of(b.token / RANKS * RANKS + b.launch.rank), value);
}

template <int COUNT, class Terms>
KOG_DEVICE void send_total(Worker& b, Terms terms, float* total) {
  if (owner_of(b.token) != u32(b.launch.rank)) return;
  const float* const first = terms.of(b.token / RANKS * RANKS);
  send_to_all<COUNT>(b, total, [&](Count i) {
    float sum = first[i];
    KOG_UNROLL for (u32 rank = 1; rank < RANKS; ++rank) sum += (first + rank * (Terms::BYTES / 4))[i];
    return sum;
  });
}

}  // namespace kog
