// Causal attention for a chunk, on the matrix units, with a running softmax in base 2.
//
// A *line* is one query of one token. A warp keeps 16 lines' queries and results in registers, while the block brings
// the cache through shared memory, ROWS at a time. Where a head is too wide for that, PARTS warps share the lines, each
// with a slice of the channels, and add up their scores.
#pragma once

#include "fragments.h"
#include "prompt/caches.h"

namespace kog {

// A token's ROWS queries as halves, each times a factor. A second term holds what the first leaves over.
template <u32 ROWS, u32 KEY, u32 TERMS, class Value>
KOG_DEVICE void make_queries(Worker& b, char* queries, float factor, Value value) {
  constexpr u32 PADDED = (KEY + 31) / 32 * 32;
  in_padded_pieces<ROWS, KEY, PADDED>(b, value, [&](u32 i, const auto& piece) {
    const Quad high = ((Quad*)queries)[i] = halves_of(piece, factor);
    Piece<float, 8> rest;
    bool fits = true;
    KOG_UNROLL for (int j = 0; j < 8; ++j) {
      fits &= fits_cache(piece.of[j] * factor);
      rest.of[j] = piece.of[j] * factor - half_to_float(u16(high.word[j / 2] >> j % 2 * 16));
    }
    if constexpr (TERMS > 1) ((Quad*)queries)[ROWS * PADDED / 8 + i] = halves_of(rest);
    if (__builtin_expect(!fits, 0)) b.reject(BAD_PRODUCT);
  });
}

// kogc/ir/tiles.py chooses the numbers, and sizes shared memory by them.
template <class R, u32 TERMS, u32 PARTS, u32 ROWS, u32 BUFFERS>
struct FlashTile {
  using C = typename R::Shape;
  static constexpr u32 LINES = 16 * PROMPT_WARPS / PARTS, QUERY_PADDED = (C::KEY + 31) / 32 * 32;
  static constexpr u32 KEY_STEPS = (C::KEY - 1) / (32 * PARTS) + 1, VALUE_STEPS = (C::VALUE - 1) / (64 * PARTS) + 1;
  // In units of 16 bytes. Padding repeats a row's last unit, and meets a query's zeros or is never stored.
  static constexpr u32 VALUE_UNITS = 8 * PARTS * VALUE_STEPS, OF_KEY = 4 * PARTS * KEY_STEPS;
  static constexpr u32 KEY_UNITS = C::INSIDE && VALUE_UNITS > OF_KEY ? VALUE_UNITS : OF_KEY;
  static constexpr u32 VALUES_AT = C::INSIDE ? 0 : 16 * KEY_UNITS;
  static constexpr u32 PITCH = (16 * KEY_UNITS + !C::INSIDE * 16 * VALUE_UNITS + 127) / 128 * 128 + ROW_SKEW;
  static constexpr u32 BYTES = BUFFERS * ROWS * PITCH + (PARTS > 1) * PROMPT_WARPS * 16 * ROWS * 4;
  static constexpr u32 COPIERS = PROMPT_THREADS / ROWS;  // of a row
  static constexpr u32 KEY_COPIES = (KEY_UNITS - 1) / COPIERS + 1;
  static constexpr u32 COPIES = KEY_COPIES + (C::INSIDE ? 0 : (VALUE_UNITS - 1) / COPIERS + 1);
  static constexpr float HEADROOM = 8;  // bits by which weights are raised, so that small ones keep theirs in fp16
  static_assert(BUFFERS > 1 || sizeof(InFlight) == sizeof(Quad), "the next rows have no place to wait");

  Worker& b;
  R rows;
  u32 batch, first_line;
  u32 part = b.warp_in_block() % PARTS, own_line = first_line + b.warp_in_block() / PARTS * 16;
  Fragments queries[TERMS][KEY_STEPS];
  Sums mixed[4 * VALUE_STEPS] = {};
  float top[OWN_LINES], total[OWN_LINES] = {};  // each lane has a part of the total
  InFlight copies[COPIES];

  KOG_DEVICE u32 lines() const { return b.launch.chunk_tokens * C::QUERIES; }
  // Missing lines repeat the last.
  KOG_DEVICE u32 token_of(u32 line) const { return min(line, lines() - 1) / C::QUERIES; }
  KOG_DEVICE u32 pos_of(u32 line) const { return b.launch.chunk_first + token_of(line); }

  template <class Queries>
  KOG_DEVICE void load_queries(Queries from) {
    KOG_UNROLL for (u32 i = 0; i < TERMS * KEY_STEPS; ++i) {
      // The constant is added last, or each load would hold an address of its own.
      const u32 channel = 32 * KEY_STEPS * part, further = 32 * (i % KEY_STEPS);
      queries[i / KEY_STEPS][i % KEY_STEPS] = {};
      if (8 * OF_KEY > QUERY_PADDED && channel + further >= QUERY_PADDED) continue;
      queries[i / KEY_STEPS][i % KEY_STEPS] = fetch_lines(b.thread, [&](u32 line, u32 byte) {
        const u32 query = (i / KEY_STEPS * R::BATCHES + batch) * C::QUERIES + (own_line + line) % C::QUERIES;
        return from.of(token_of(own_line + line)) + (2 * (query * QUERY_PADDED + channel) + byte) + 2 * further;
      });
    }
  }

  // Calls use(the copy's number, its place, whether it is of the value, its unit) for each of this thread's.
  template <class Use>
  KOG_DEVICE void each_copy(char* tile, Use use) const {
    Quad* const own = (Quad*)(tile + b.in_block / COPIERS * PITCH) + b.in_block % COPIERS;
    KOG_UNROLL for (u32 i = 0; i < COPIES; ++i) {
      const bool of_value = i >= KEY_COPIES;
      const u32 done = (i - of_value * KEY_COPIES) * COPIERS, unit = done + b.in_block % COPIERS;
      const u32 units = of_value ? VALUE_UNITS : KEY_UNITS, real = (of_value ? C::VALUE_PADDED : C::KEY_PADDED) / 8;
      if (done + COPIERS <= units || unit < units)
        use(i, own + (of_value * KEY_UNITS + done), of_value, done + COPIERS <= real ? unit : min(unit, real - 1));
    }
  }
  // Rows that no line sees repeat one that some line does, which is finite.
  KOG_DEVICE void begin_copies(char* tile, u32 first, u32 begin, u32 end) {
    const u32 row = min(max(first + b.in_block / COPIERS, begin), end - 1);
    const Quad *key = (const Quad*)rows.key(batch, row), *value = (const Quad*)rows.value(batch, row);
    each_copy(tile, [&](u32 i, Quad* to, bool of_value, u32 unit) {
      copies[i] = begin_copy(to, (of_value ? value : key) + unit);
    });
  }
  KOG_DEVICE void end_copies(char* tile) {
    await_copies();
    each_copy(tile, [&](u32 i, Quad* to, bool, u32) { end_copy(to, copies[i]); });
  }

  KOG_DEVICE void score(const char* tile, Sums (&scores)[ROWS / 16]) const {
    const u32 own = place_in_columns(b.thread, PITCH) + part * (64 * KEY_STEPS);
    KOG_UNROLL for (u32 step = 0; step < KEY_STEPS; ++step) {
      KOG_UNROLL for (u32 f = 0; f < ROWS / 16; ++f) {
        const Fragments keys = load_fragments(tile, own + (16 * f * PITCH + 64 * step));
        KOG_UNROLL for (u32 i = 0; i < 2 * TERMS; ++i) scores[f].add(queries[i / 2][step].of[i % 2], keys.of[i % 2]);
      }
    }
  }

  // All the parts add them in the same order. A piece is four neighbouring registers: so many columns of each line.
  KOG_DEVICE void add_parts(char* area, Sums (&scores)[ROWS / 16]) {
    constexpr u32 EACH = ROWS / 16 * OWN_LINES, COLUMNS = 4 / OWN_LINES;
    Piece<float, 4>* const first = (Piece<float, 4>*)area + (b.warp_in_block() - part) * (EACH * WARP_LANES) + b.thread;
    KOG_UNROLL for (u32 i = 0; i < EACH; ++i) {
      const auto own = [&](int c) {
        return scores[i / OWN_LINES].get(c / COLUMNS, i % OWN_LINES * COLUMNS + c % COLUMNS);
      };
      first[(part * EACH + i) * WARP_LANES] = {{own(0), own(1), own(2), own(3)}};
    }
    b.sync();
    const auto add = [&](u32 other, bool is_first) {
      KOG_UNROLL for (u32 i = 0; i < EACH; ++i) {
        const Piece<float, 4> more = first[(other * EACH + i) * WARP_LANES];
        KOG_UNROLL for (int c = 0; c < 4; ++c) {
          Sums& sums = scores[i / OWN_LINES];
          const int line = c / COLUMNS, column = i % OWN_LINES * COLUMNS + c % COLUMNS;
          sums.set(line, column, is_first ? more.of[c] : sums.get(line, column) + more.of[c]);
        }
      }
    };
    add(0, true);
    // Without a loop, ptxas asks for every part's pieces at once, and runs out of registers.
    constexpr u32 AT_ONCE = EACH * PARTS <= 16 ? PARTS - 1 : 1;
    KOG_ROLLED for (u32 done = 1; done < PARTS; done += AT_ONCE) {
      KOG_UNROLL for (u32 i = 0; i < AT_ONCE; ++i) add(done + i, false);
    }
  }

  KOG_DEVICE void cap(Sums (&scores)[ROWS / 16]) const {
    KOG_UNROLL for (u32 each = 0; each < OWN_LINES * ROWS / 4; ++each) {
      const u32 f = each / 4 / OWN_LINES, i = each / 4 % OWN_LINES, c = each % 4;
      scores[f].set(i, c, C::capped(scores[f].get(i, c)));
    }
  }

  template <class Marks>
  KOG_DEVICE void mask(u32 first, Marks marks, Sums (&scores)[ROWS / 16]) const {
    const u32 lane = opaque(b.thread);  // or all of this would be worked out before the loop, and held
    KOG_UNROLL for (int i = 0; i < OWN_LINES; ++i) {
      const u32 line = own_line + line_at(lane, i), begin = R::begin_at(pos_of(line)), end = R::end_at(pos_of(line));
      KOG_UNROLL for (u32 f = 0; f < ROWS / 16; ++f) {
        const u32 start = first + 16 * f;
        u32 picked = ~0u;
        if constexpr (R::PICKED) picked = marks.of(token_of(line))[start / 32] >> start % 32;
        KOG_UNROLL for (int c = 0; c < 4; ++c) {
          const u32 row = column_at(lane, c);
          if (start + row - begin >= end - begin || !(picked >> row & 1)) scores[f].set(i, c, -infinity());
        }
      }
    }
  }

  // Turns scores into weights. The results are scaled only where some line has a new highest.
  KOG_DEVICE void weigh(Sums (&scores)[ROWS / 16]) {
    KOG_UNROLL for (int i = 0; i < OWN_LINES; ++i) {
      float highest = top[i];
      KOG_UNROLL for (u32 c = 0; c < ROWS / 4; ++c) highest = larger(highest, scores[c / 4].get(i, c % 4));
      if (any_lane(highest > top[i])) {
        highest = across_quarters<Larger>(highest);
        const float decay = exp2(top[i] - highest);
        top[i] = highest, total[i] *= decay;
        KOG_UNROLL for (u32 c = 0; c < 16 * VALUE_STEPS; ++c) mixed[c / 4].set(i, c % 4,
                                                                               mixed[c / 4].get(i, c % 4) * decay);
      }
      const float base = top[i] - HEADROOM;
      KOG_UNROLL for (u32 c = 0; c < ROWS / 4; ++c) {
        const float weight = exp2(scores[c / 4].get(i, c % 4) - base);
        scores[c / 4].set(i, c % 4, weight), total[i] += weight;
      }
    }
  }

  KOG_DEVICE void mix(const char* tile, const Sums (&weights)[ROWS / 16]) {
    const u32 own = VALUES_AT + place_across(b.thread, PITCH) + part * (128 * VALUE_STEPS);
    KOG_UNROLL for (u32 f = 0; f < ROWS / 16; ++f) {
      const Fragment lines = weights[f].as_lines();
      KOG_UNROLL for (u32 step = 0; step < VALUE_STEPS; ++step) {
        load_across<PITCH>(tile, own + (16 * f * PITCH + 128 * step),
                           [&](int i, const Fragment& values) { mixed[4 * step + i].add(lines, values); });
      }
    }
  }

  template <class Marks>
  KOG_DEVICE void run(Marks marks) {
    char* const area = b.area<BYTES>();
    const u32 begin = R::begin_at(pos_of(first_line)), end = R::end_at(pos_of(first_line + LINES - 1));
    const u32 seen_from = R::begin_at(pos_of(own_line + 15)),
              seen_to = R::end_at(pos_of(own_line));  // by all its lines
    KOG_UNROLL for (float& each : top) each = -1e30f;
    const auto tile_at = [&](u32 first) { return area + first / ROWS % BUFFERS * (ROWS * PITCH); };
    if (begin < end) begin_copies(tile_at(begin), begin / ROWS * ROWS, begin, end);
    KOG_ROLLED for (u32 first = begin / ROWS * ROWS; first < end; first += ROWS) {
      if constexpr (BUFFERS == 1) b.sync();  // the rows before these have been read
      end_copies(tile_at(first));
      b.sync();  // fault: flash-tile
      if (first + ROWS < end) begin_copies(tile_at(first + ROWS), first + ROWS, begin, end);
      Sums scores[ROWS / 16] = {};
      if (PARTS == 1 && own_line >= lines()) continue;
      score(tile_at(first), scores);
      if constexpr (PARTS > 1) add_parts(area + BUFFERS * ROWS * PITCH, scores);
      if constexpr (C::CAPPED) cap(scores);
      if (__builtin_expect(R::PICKED || first < seen_from || first + ROWS > seen_to, R::PICKED))
        mask(first, marks, scores);
      weigh(scores), mix(tile_at(first), scores);
    }
    b.sync();
  }

  // A token's results are every query's mean of the values, and then every query's log-sum-exp.
  template <class Results>
  KOG_DEVICE void store(Results results) const {
    KOG_UNROLL for (int i = 0; i < OWN_LINES; ++i) {
      const u32 line = own_line + line_at(b.thread, i), query = batch * C::QUERIES + line % C::QUERIES;
      const float sum = across_quarters<Sum>(total[i]), scale = sum == 0 ? 0 : div(1.f, sum);
      if (line >= lines()) continue;
      float* const own = results.of(line / C::QUERIES);
      const u32 first = part * (64 * VALUE_STEPS) + channel_at(b.thread, 0, 0);
      KOG_UNROLL for (u32 c = 0; c < 16 * VALUE_STEPS; ++c) {
        const u32 further = c / 16 * 64 + channel_at(0, c / 4 % 4, c % 4);
        if (8 * VALUE_UNITS == C::VALUE || first + further < C::VALUE)
          (own + (query * C::VALUE + first))[further] = mixed[c / 4].get(i, c % 4) * scale;
      }
      if (first == 0) own[R::BATCHES * C::QUERIES * C::VALUE + query] = (top[i] - HEADROOM + log2(sum)) * LN_2;
    }
  }
};

// The last lines see the most rows, so they go first.
template <u32 TERMS, u32 PARTS, u32 ROWS, u32 BUFFERS, class R, class Queries, class Results, class Marks = int>
KOG_DEVICE void attend_all(Worker& b, R rows, Queries queries, Results results, Marks marks = {}) {
  using Tile = FlashTile<R, TERMS, PARTS, ROWS, BUFFERS>;
  const u32 tiles = (b.launch.chunk_tokens * R::Shape::QUERIES + Tile::LINES - 1) / Tile::LINES;
  const auto line_of = [&](char* start) { return u32(u64(start - b.launch.work) / LINE_BYTES); };
  const u32 from = line_of(queries.start), to = line_of(results.start);  // the tile leaves no room for pointers
  KOG_ROLLED for (u32 next = b.index; next < tiles * R::BATCHES; next += BLOCKS) {
    b.afresh(), queries.start = b.launch.work + u64(opaque_uniform(from)) * LINE_BYTES;
    Tile tile{b, rows, next % R::BATCHES, (tiles - 1 - next / R::BATCHES) * Tile::LINES};
    tile.load_queries(queries), tile.run(marks);
    b.afresh(), results.start = b.launch.work + u64(opaque_uniform(to)) * LINE_BYTES, tile.store(results);
  }
}

}  // namespace kog
