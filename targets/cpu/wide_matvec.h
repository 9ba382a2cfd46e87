// A wide step's products: each tile is read once, for all the members that use its matrix.
#pragma once

#include "wide.h"
#include "wide_tile.h"

namespace kog {

struct Member {
  const float* x;
  float* products;
};

// What is asked of a panel: so many of its rows, whose totals are stored, or added to the last panel's.
struct Panel {
  int first, columns, rows;
  bool add;
};

template <int T, class Tile>
KOG_DEVICE void serve_members(const Tile& tile, const Member* members, Panel panel, int row, Lookahead& ahead) {
  const float* x[T];
  KOG_UNROLL for (int t = 0; t < T; ++t) x[t] = members[t].x + panel.first;
  Floats sums[T][4];
  tile.multiply(x, panel.columns, sums, ahead);
  KOG_UNROLL for (int t = 0; t < T; ++t) add_products(sums[t], panel.rows - row, members[t].products + row, panel.add);
}

template <class Tile>
KOG_DEVICE void stream_for_members(Substreams& substreams, const Member* members, int count, Panel panel) {
  constexpr int MOST = Tile::MEMBERS;
  Tile tile;
  Substreams w = substreams;
  for (int row = 0; row < panel.rows; row += 4) {
    const char* start = w.at;
    tile.decode(w, panel.columns);
    const int turns = panel.columns / Tile::STEP * ((count + MOST - 1) / MOST);
    Lookahead ahead = {w.at, w.stride, (int(w.at - start) + turns - 1) / turns};
    int done = 0;
    for (; done + MOST <= count; done += MOST) serve_members<MOST>(tile, members + done, panel, row, ahead);
    if constexpr (MOST > 3)
      for (; done + 2 <= count; done += 2) serve_members<2>(tile, members + done, panel, row, ahead);
    for (; done < count; ++done) serve_members<1>(tile, members + done, panel, row, ahead);
  }
  substreams = w;
}

#ifdef KOG_AVX2
typedef float SixteenFloats __attribute__((vector_size(64)));

// Asked as the kernel runs, so that a `compile` folder still needs only AVX2. The system must save the registers too.
inline bool has_avx512() {
  u32 a = 7, b, c = 0, d;
  asm("cpuid" : "+a"(a), "=b"(b), "+c"(c), "=d"(d));
  asm("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
  return b >> 16 & 1 && (a & 0xe6) == 0xe6 && !getenv("KOGC_NO_AVX512");
}
static const bool HAS_AVX512 = has_avx512();

template <class Tile>
__attribute__((noinline, target("avx512f"), min_vector_width(512))) void stream_sixteens(Substreams& substreams,
                                                                                         const Member* members,
                                                                                         int count, Panel panel) {
  stream_for_members<Tile>(substreams, members, count, panel);
}
#endif

template <class Element, int SCALED>
__attribute__((noinline)) void stream_panel(Substreams& substreams, const Member* members, int count, Panel panel) {
#ifdef KOG_AVX2
  if constexpr (SCALED == 0)
    if (HAS_AVX512) return stream_sixteens<WidePlainTile<Element, SixteenFloats>>(substreams, members, count, panel);
#endif
  stream_for_members<WideTile<Element, SCALED>>(substreams, members, count, panel);
}

template <class Element, int SCALED>
__attribute__((noinline)) void prepare_operand(float* x, int real, int columns) {
  for (int i = real; i < columns; ++i) x[i] = 0;
#ifdef KOG_AVX2
  if constexpr (SCALED == 0)
    if (HAS_AVX512) return WidePlainTile<Element, SixteenFloats>::prepare(x, columns);
#endif
  WideTile<Element, SCALED>::prepare(x, columns);
}

// Streams each picked matrix once. With several slots, `results` is [member][slot][panel][MOST].
template <class L, int MOST, int APART, class Turn>
KOG_DEVICE void stream_picked(Block& b, const Turn& turn, int rows, const float* operands, float* results) {
  constexpr int PANELS = (L::PADDED + L::PANEL - 1) / L::PANEL, KEPT = L::SLOTS > 1 ? PANELS : 1;
  const auto expert_of = [&](u32 pick) { return turn.expert(pick / L::SLOTS, pick % L::SLOTS); };
  bool served[STEP_TOKENS * L::SLOTS] = {};
  for (u32 lead = 0; lead < turn.count * L::SLOTS; ++lead) {
    if (served[lead]) continue;
    Member members[STEP_TOKENS * L::SLOTS];
    int count = 0;
    for (u32 pick = lead; pick < turn.count * L::SLOTS; ++pick)
      if (expert_of(pick) == expert_of(lead))
        served[pick] = true, members[count++] = {operands + pick / L::SLOTS * APART + pick % L::SLOTS * L::PADDED,
                                                 results + pick * KEPT * MOST};
    Substreams substreams = {b.launch.streams + b.segment->offset_of(expert_of(lead)), b.segment->bytes / SUBSTREAMS};
    for (int line = 0; line < FLIGHT_BYTES / SUBSTREAMS; line += 64)
      substreams.prefetch(line - FLIGHT_BYTES / SUBSTREAMS);
    for (int first = 0; first < L::PADDED; first += L::PANEL) {
      stream_panel<typename L::Element, L::SCALED>(
          substreams, members, count, {first, min(L::PANEL, L::PADDED - first), rows, KEPT == 1 && first > 0});
      for (int i = 0; i < count && KEPT > 1; ++i) members[i].products += MOST;
    }
  }
}

// products[member][MOST]. prepare(member, supply) readies a member's operand, and calls supply with the `fill` of
// `matvec`.
template <class L, int MOST, class Turn, class Prepare>
KOG_DEVICE void wide_matvec(Block& b, const Turn& turn, int rows, float* operands, float* products, float* partials,
                            Prepare prepare) {
  using Element = typename L::Element;
  constexpr int APART = L::SLOTS * L::PADDED + OPERAND_SKEW / 4;
  for (u32 member = 0; member < turn.count; ++member)
    prepare(member, [&](auto fill) {
      for (int slot = 0; slot < L::SLOTS; ++slot)
        for (int first = 0; first < L::PADDED; first += L::PANEL) {
          const int columns = min(L::PANEL, L::PADDED - first), real = min(columns, L::COLUMNS - first);
          float* x = operands + member * APART + slot * L::PADDED + first;
          fill(u32(slot * L::COLUMNS + first), u32(real), Operand{x});
          check_operand(b, x, real);
          prepare_operand<Element, L::SCALED>(x, real, columns);
        }
    });
  if constexpr (!L::ROUTED) {
    Member members[STEP_TOKENS];
    for (u32 member = 0; member < turn.count; ++member)
      members[member] = {operands + member * APART, products + member * MOST};
    Substreams substreams = {b.next, b.stream.substream_stride};
    for (int first = 0; first < L::PADDED; first += L::PANEL)
      stream_panel<Element, L::SCALED>(substreams, members, turn.count,
                                       {first, min(L::PANEL, L::PADDED - first), rows, first > 0});
    b.next = substreams.at;
  } else if constexpr (L::SLOTS == 1) {
    stream_picked<L, MOST, APART>(b, turn, rows, operands, products);
  } else {
    stream_picked<L, MOST, APART>(b, turn, rows, operands, partials);
    constexpr int TERMS = L::SLOTS * ((L::PADDED + L::PANEL - 1) / L::PANEL);
    for (u32 member = 0; member < turn.count; ++member, products += MOST)
      for (int term = 0; term < TERMS; ++term, partials += MOST)
        for (int row = 0; row < rows; ++row) products[row] = term ? products[row] + partials[row] : partials[row];
  }
}

}  // namespace kog
