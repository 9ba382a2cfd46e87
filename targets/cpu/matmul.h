// A block's matrices, times the operands of a group of tokens. Each is read once, for all the members that use it.
#pragma once

#include "panel.h"
#include "receive.h"
#include "tokens.h"

namespace kog {

// Column i is value(i), or a channel's word i. A norm's is that times gain(i), and leaves the sum of the squares.
template <int COLUMNS>
struct Operand {
  float *x, *squares;

  template <class Value>
  KOG_DEVICE void fill(Block& b, Value value) const {
    evaluate<COLUMNS>(b, x, value);
  }
  KOG_DEVICE void receive(Block& b, Channel<u32> from) const { receive_words(b, x, from, COLUMNS); }

  template <class Gain>
  KOG_DEVICE void normalise(Block& b, Gain gain) const {
    squares[0] = reduce<Sum>(b, COLUMNS, [&](u64 i) { return x[i] * x[i]; });
    fill(b, [&](Count i) { return x[i] * gain(i); });
  }
  template <class Value, class Gain>
  KOG_DEVICE void fill_normed(Block& b, Value value, Gain gain) const {
    fill(b, value), normalise(b, gain);
  }
  template <class Gain>
  KOG_DEVICE void receive_normed(Block& b, Channel<u32> from, Gain gain) const {
    receive(b, from), normalise(b, gain);
  }
};

template <int MOST>
KOG_DEVICE float product(Block&, const float* products, Count row) {
  return products[row];
}

// Most quantised formats take their operand as integers, which would hide a NaN.
KOG_DEVICE void check_operand(Block& b, const float* x, int columns) {
  u32 spoiled = 0;
  for (int i = 0; i < columns; ++i) spoiled |= !is_finite(x[i]);
  if (spoiled) b.reject(BAD_PRODUCT);
}

// From [SLOTS][COLUMNS] to [SLOTS][PADDED], with each panel as its tiles take it.
template <class L>
KOG_RARE void prepare_operand(Block& b, float* x) {
  check_operand(b, x, L::SLOTS * L::COLUMNS);
  for (int slot = L::SLOTS - 1; slot >= 0; --slot) {
    float* own = x + slot * L::PADDED;
    if (slot > 0 && L::PADDED > L::COLUMNS) __builtin_memmove(own, x + slot * L::COLUMNS, 4 * L::COLUMNS);
    for (int i = L::COLUMNS; i < L::PADDED; ++i) own[i] = 0;
    for (int first = 0; first < L::PADDED; first += L::PANEL)
      prepare_panel<typename L::Element, L::SCALED>(own + first, min(L::PANEL, L::PADDED - first));
  }
}

KOG_DEVICE Substreams open_expert(const Block& b, int expert) {
  const Substreams substreams = {b.streams + b.segment->offset_of(expert), b.segment->bytes / SUBSTREAMS};
  for (int line = 0; line < FLIGHT_BYTES / SUBSTREAMS; line += 64)
    substreams.prefetch(line - FLIGHT_BYTES / SUBSTREAMS);
  return substreams;
}

// Several members that each add up several experts meet them out of order. So each panel's products are kept in
// `sums`, as [member][slot][panel][MOST], and are added up at the end.
template <class L, int MOST, int APART, class Group>
KOG_DEVICE void stream_experts(Block& b, const Group& group, int rows, const float* operands, float* products,
                               float* sums) {
  constexpr bool ALONE = Group::MOST == 1, IN_ORDER = ALONE || L::SLOTS == 1;
  constexpr int PANELS = (L::PADDED + L::PANEL - 1) / L::PANEL;
  const auto expert_of = [&](u32 pick) { return group.expert(pick / L::SLOTS, pick % L::SLOTS); };
  const u32 picks = group.count * L::SLOTS;
  bool served[Group::MOST * L::SLOTS] = {};
  KOG_ROLLED for (u32 lead = 0; lead < picks; ++lead) {
    if (served[lead]) continue;
    Member members[Group::MOST];  // a route may repeat an expert, which is then read again
    int count = 0;
    KOG_ROLLED for (u32 pick = lead; pick < (ALONE ? lead + 1 : picks); ++pick) {
      if (expert_of(pick) != expert_of(lead) || served[pick] || count == Group::MOST) continue;
      served[pick] = true;
      members[count++] = {operands + pick / L::SLOTS * APART + pick % L::SLOTS * L::PADDED,
                          IN_ORDER ? products + pick / L::SLOTS * MOST : sums + pick * PANELS * MOST};
    }
    Substreams substreams = open_expert(b, expert_of(lead));
    for (int first = 0; first < L::PADDED; first += L::PANEL) {
      const Panel panel = {first, min(L::PANEL, L::PADDED - first), rows, IN_ORDER && lead % L::SLOTS + first > 0};
      stream_panel<typename L::Element, L::SCALED, ALONE>(substreams, members, count, panel);
      for (int i = 0; i < count && !IN_ORDER; ++i) members[i].products += MOST;
    }
  }
  for (u32 member = 0; member < group.count && !IN_ORDER; ++member, products += MOST)
    for (int term = 0; term < L::SLOTS * PANELS; ++term, sums += MOST)
      for (int row = 0; row < rows; ++row) products[row] = term ? products[row] + sums[row] : sums[row];
}

// products[member][r] = row r of the stream times the member's operand, for r < rows <= MOST. Each operand is held
// whole, and comes from fill(member, operand).
template <class Program, class L, int MOST, bool NORMED = false, Source = Source::ANY, class Group, class Fill>
KOG_DEVICE void matmul(Block& b, const Group& group, int rows, float* operands, float* products, float* sums,
                       float* squares, Fill fill) {
  constexpr bool ALONE = Group::MOST == 1;
  constexpr int APART = L::SLOTS * L::PADDED + OPERAND_SKEW / 4;
  Member members[Group::MOST];
  KOG_ROLLED for (u32 member = 0; member < group.count; ++member) {
    members[member] = {operands + member * APART, products + member * MOST};
    fill(member, Operand<L::SLOTS * L::COLUMNS>{operands + member * APART, squares + NORMED * member * 2});
    prepare_operand<L>(b, operands + member * APART);
  }
  if constexpr (L::ROUTED) {
    stream_experts<L, MOST, APART>(b, group, rows, operands, products, sums);
  } else {
    Substreams substreams = {b.next, b.substream_stride};
    for (int first = 0; first < L::PADDED; first += L::PANEL)
      stream_panel<typename L::Element, L::SCALED, ALONE>(substreams, members, group.count,
                                                          {first, min(L::PANEL, L::PADDED - first), rows, first > 0});
    b.next = substreams.at;
  }
  if constexpr (!ALONE) b.sync();
}

}  // namespace kog
