// Four rows of a matrix, and their products.
#pragma once

#include "config.h"
#include "simd.h"

namespace kog {

// Rows of a tile, read in step.
struct Substreams {
  const char* at;
  i64 stride;

  KOG_DEVICE void prefetch(int offset = 0) const {
    KOG_UNROLL for (int r = 0; r < 4; ++r) prefetch_near(at + r * stride + offset + FLIGHT_BYTES / SUBSTREAMS);
  }
};

static KOG_RARE void add_some_products(Four totals, int rows, float* products, bool add) {
  for (int r = 0; r < rows; ++r) products[r] = add ? products[r] + totals[r] : totals[r];
}

KOG_DEVICE void add_products(const Floats (&sums)[4], int rows, float* products, bool add) {
  const Four totals = sum_each(sums);
  if (__builtin_expect(rows < 4, 0)) return add_some_products(totals, rows, products, add);
  const Four result = add ? read_as<Four>(products) + totals : totals;
  __builtin_memcpy(products, &result, sizeof result);
}

// Each quantised format defines `stream(substreams, x, columns, rows, products, add)` in this, as `stream_tiles` is
// defined.
template <class Format, int SCALED>
struct QuantisedRows;

}  // namespace kog
