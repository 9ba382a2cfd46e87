// Matrix times vector from a block's stream: four rows at a time, each from its own substream.
#pragma once

#include "block.h"
#include "layout.h"
#include "rows.h"

namespace kog {

static_assert(TILE_ROWS == 4 && SUBSTREAMS == 4 && UNIT_BYTES == 64 && STEP_COLUMNS % 32 == 0,
              "this is the CPU's tile");

// Sixteen weights as two vectors.
KOG_DEVICE void to_floats(const bf16* w, Floats& first, Floats& second) {
  const Words pairs = read_as<Words>(w);
  first = Floats(pairs << 16), second = Floats(pairs & 0xffff0000u);
}
KOG_DEVICE void to_floats(const f16* w, Floats& first, Floats& second) {
  first = load_halves(w), second = load_halves(w + 8);
}
KOG_DEVICE void to_floats(const f32* w, Floats& first, Floats& second) {
  first = load_floats(w), second = load_floats(w + 8);
}

// A shift and a mask give bf16's even and odd columns, so its operand is put in the same order.
KOG_DEVICE void match_order(const bf16*, float* x, int count) {
  for (; count > 0; count -= 16, x += 16) {
    const Floats a = load_floats(x), b = load_floats(x + 8);
    store_floats(x, evens(a, b)), store_floats(x + 8, odds(a, b));
  }
}
KOG_DEVICE void match_order(const void*, float*, int) {}

struct Operand {
  float* x;
  KOG_DEVICE void put(u32 column, float value) const { x[column] = value; }
};

// The 4-bit formats take their operand as integers, which would hide a NaN.
KOG_DEVICE void check_operand(Block& b, const float* x, int columns) {
  u32 spoiled = 0;
  for (int i = 0; i < columns; ++i) spoiled |= !is_finite(x[i]);
  if (spoiled) b.reject(BAD_PRODUCT);
}

template <class Element>
__attribute__((noinline)) void stream_tiles(Substreams& substreams, float* x, int columns, int rows, float* products,
                                            bool add) {
  match_order((const Element*)nullptr, x, columns);
  Substreams w = substreams;
  for (int row = 0; row < rows; row += 4) {
    Floats even[4] = {}, odd[4] = {};
    for (int column = 0; column < columns; column += 32, w.at += 32 * sizeof(Element)) {
      KOG_UNROLL for (u32 line = 0; line < 32 * sizeof(Element); line += 64) w.prefetch(line);
      KOG_UNROLL for (int half = 0; half < 32; half += 16) {
        const Floats x0 = load_floats(x + column + half), x1 = load_floats(x + column + half + 8);
        KOG_UNROLL for (int r = 0; r < 4; ++r) {
          Floats w0, w1;
          to_floats((const Element*)(w.at + r * w.stride) + half, w0, w1);
          even[r] += w0 * x0, odd[r] += w1 * x1;
        }
      }
    }
    add_products({even[0] + odd[0], even[1] + odd[1], even[2] + odd[2], even[3] + odd[3]}, rows - row, products + row,
                 add);
  }
  substreams = w;
}

// products[r] = row r of the stream times the operand, whose columns fill(first, count, operand) supplies.
template <class L, class Fill>
KOG_DEVICE void matvec(Block& b, int rows, float* operand, float* products, Fill fill) {
  using Element = typename L::Element;
  Substreams substreams = {b.next, b.stream.substream_stride};
  for (int slot = 0; slot < L::SLOTS; ++slot) {
    if constexpr (L::ROUTED) {
      substreams = {b.launch.streams + b.segment->offset_of(b.local<int>(b.segment->picks)[slot]),
                    b.segment->bytes / SUBSTREAMS};
      for (int line = 0; line < FLIGHT_BYTES / SUBSTREAMS; line += 64)
        substreams.prefetch(line - FLIGHT_BYTES / SUBSTREAMS);
    }
    for (int first = 0; first < L::PADDED; first += L::PANEL) {
      const int columns = min(L::PANEL, L::PADDED - first), real = min(columns, L::COLUMNS - first);
      fill(u32(slot * L::COLUMNS + first), u32(real), Operand{operand});
      check_operand(b, operand, real);
      for (int i = real; i < columns; ++i) operand[i] = 0;
      if constexpr (L::SCALED > 0)
        QuantisedRows<Element, L::SCALED>::stream(substreams, operand, columns, rows, products, slot + first > 0);
      else
        stream_tiles<Element>(substreams, operand, columns, rows, products, slot + first > 0);
    }
  }
  if constexpr (L::ROUTED)
    ++b.segment;
  else
    b.next = substreams.at;
}

}  // namespace kog
