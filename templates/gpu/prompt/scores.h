// Scores a cache's rows for one token, on one warp's matrix unit.
#pragma once

#include "fragments.h"
#include "prompt/caches.h"

namespace kog {

// scores[row] is the sum over i of term(i, the row's product with query i). The queries are from `make_queries`.
template <u32 TERMS, class R, class Term>
KOG_DEVICE void score_rows(Worker& b, R rows, u32 live, const char* queries, float* scores, Term term) {
  using C = typename R::Shape;
  constexpr u32 BYTES = (C::KEY + 31) / 32 * 64, LAST = C::QUERIES - 1;  // of a query, and among them
  KOG_ROLLED for (u32 first = 0; first < live; first += 16) {
    float totals[4] = {};
    KOG_ROLLED for (u32 query = 0; query <= LAST; query += 16) {
      Sums products;
      _Pragma("unroll 4") for (u32 done = 0; done < BYTES; done += 64) {
        const Fragments keys = fetch_fragments<true>(b.thread, [&](u32 row, u32 byte) {
          return (const char*)rows.key(0, min(first + row, live - 1)) + min(done + byte, 2u * C::KEY_PADDED - 16);
        });
        KOG_UNROLL for (u32 t = 0; t < TERMS; ++t) {
          const Fragments lines = fetch_fragments<false>(b.thread, [&](u32 line, u32 byte) {
            return queries + ((t * C::QUERIES + min(query + line, LAST)) * BYTES + done + byte);
          });
          products.add(lines.of[0], keys.of[0]), products.add(lines.of[1], keys.of[1]);
        }
      }
      KOG_UNROLL for (int i = 0; i < 4 * OWN_LINES; ++i) {
        const u32 own = query + line_at(b.thread, i / 4);
        const float found = term(min(own, LAST), products.get(i / 4, i % 4));
        totals[i % 4] += own <= LAST ? found : 0;
      }
    }
    KOG_UNROLL for (int c = 0; c < 4; ++c) {
      const float total = across_lines(totals[c]);
      if (const u32 row = first + column_at(b.thread, c); line_at(b.thread, 0) == 0 && row < live) scores[row] = total;
    }
  }
}

}  // namespace kog
