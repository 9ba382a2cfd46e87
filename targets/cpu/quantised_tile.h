// Four rows of quantised weights. A k-tile is two quarters, which take a vector's even lanes and its odd ones. Each
// lane sums 8 columns, and the sums are scaled once a k-tile. A format's Codes name the Products that make those sums.
#pragma once

#include "tile.h"
#include "whole_products.h"

namespace kog {

template <class Format, int SCALED, bool VNNI>
struct QuantisedTile : TileCodes<8 * Format::BITS> {
  using Products = typename Format::Codes::Products;
  using Scale = typename Format::Scale;
  using Vector = typename Products::Vector;
  static constexpr int K_TILE = 64, PARTS = Products::PARTS, MEMBERS = 1, EACH = SCALED / QUARTER;
  static_assert(QUANTISED_COLUMNS == K_TILE && EACH <= 4, "this is the CPU's k-tile");

  // In a row of so many columns.
  static constexpr KOG_DEVICE u32 fine_at(u32 columns) { return ((columns - 1) / SCALED * sizeof(Scale) / 4 + 1) * 4; }
  static constexpr KOG_DEVICE u32 codes_at(u32 columns) { return fine_at(columns) + Format::FINE * columns / 16; }
  static constexpr KOG_DEVICE u32 row_bytes(u32 columns) { return codes_at(columns) + columns * Format::BITS / 8; }

  KOG_DEVICE QuantisedTile(Substreams& w, int columns)
      : QuantisedTile::TileCodes(w, codes_at(columns), columns / K_TILE) {}

  KOG_DEVICE void get(Vector& found, u64 k_tile, int r, int part) const {
    found = Products::get(this->codes_of(k_tile, r), part);
  }

  // For eight quarters from one on. What this reads past the last is codes.
  static KOG_DEVICE Words load_scales(const char* row, u64 quarter) {
    const Words scales = load_widened<Scale>(row + quarter / EACH * sizeof(Scale));
    return shuffled<0, 1 / EACH, 2 / EACH, 3 / EACH, 4 / EACH, 5 / EACH, 6 / EACH, 7 / EACH>(scales);
  }

  template <int T, class Weights>
  KOG_DEVICE void multiply(Weights& weights, const float* const (&x)[T], int columns, Floats (&sums)[T][4]) const {
    static_assert(T == 1);
    alignas(32) float factors[MOST_COLUMNS / 256 + 1][Format::GROUPS][4][8];
    Floats own[4] = {};
    KOG_ROLLED for (u64 quarter = 0; quarter < u32(columns) / QUARTER; quarter += 8) {
      const float* const operand = x[0] + QUARTER * quarter;
      const Words live = Words(Ints{0, 1, 2, 3, 4, 5, 6, 7} < Ints{} + int(columns / QUARTER - quarter));
      KOG_UNROLL for (int r = 0; r < 4; ++r) {
        const char* const row = this->scales_of(r);
        const Words scale = Format::OFFSET ? load_scales(row, quarter) & live : load_scales(row, quarter);
        const Words fine = Format::FINE ? load_widened<u16>(row + fine_at(columns) + 2 * quarter) : Words{};
        KOG_UNROLL for (int g = 0; g < Format::GROUPS; ++g) {
          store_floats(factors[quarter / 8][g][r], Format::factor(scale, fine, g) * Products::units(operand));
        }
        if constexpr (Format::OFFSET) own[r] += Format::offset(scale, fine) * Products::totals(operand);
      }
    }
    KOG_ROLLED for (u64 k_tile = 0; k_tile < u32(columns) / K_TILE; ++k_tile) {
      weights.prefetch(k_tile);
      KOG_UNROLL for (int r = 0; r < 4; ++r) {
        Vector w[PARTS];
        KOG_UNROLL for (int part = 0; part < PARTS; ++part) weights.get(w[part], k_tile, r, part);
        const auto of_group = [&](int g) {
          return Floats(load_alternating(factors[k_tile / 4][g][r] + k_tile % 4 * 2));
        };
        const Floats factor =
            Format::GROUPS > 1 ? joined_halves(of_group(0), of_group(Format::GROUPS - 1)) : of_group(0);
        own[r] += Products::template multiply<VNNI>(w, x[0] + K_TILE * k_tile) * Products::by_lane(factor);
      }
    }
    KOG_UNROLL for (int r = 0; r < 4; ++r) sums[0][r] = own[r];
  }

  static KOG_DEVICE Floats joined_halves(Floats low, Floats high) {
    return Ints{0, 1, 2, 3, 4, 5, 6, 7} < 4 ? low : high;
  }

  // Its weights, in their order.
  static KOG_DEVICE void decode_quarter(const char* row, u32 columns, u32 quarter, float* to) {
    const u32 scale = read_as<Scale>(row + quarter / EACH * sizeof(Scale));
    const u32 fine = Format::FINE ? read_as<u16>(row + fine_at(columns) + 2 * quarter) : 0;
    const char* const own = row + codes_at(columns) + quarter / 2 * 8 * Format::BITS + quarter % 2 * 4;
    const auto word = [&](int i) { return Floats(Words{} + read_as<u32>(own + 8 * i)); };
    KOG_UNROLL for (u32 i = 0; i < 4; ++i) {
      Words codes = Words(word(i)) >> Words{0, 4, 8, 12, 16, 20, 24, 28} & 15;
      if constexpr (Format::BITS == 8) {
        codes = Words(joined_halves(word(i), word(4 + i))) >> Words{0, 8, 16, 24, 0, 8, 16, 24} & 255;
      } else if constexpr (Format::BITS > 4) {
        const auto bit = [&](u32 c) { return high_bit<Format::BITS>(8 * i + c) % 32; };
        const Words high = Format::BITS == 5 ? Words(word(4)) : Words(Ints{0, 1, 0, 1, 0, 1, 0, 1} ? word(5) : word(4));
        codes |= high >> Words{bit(0), bit(1), bit(2), bit(3), bit(4), bit(5), bit(6), bit(7)} << 4 &
                 (1 << Format::BITS) - 16;
      }
      Floats x = Format::Codes::value(codes) * Format::factor(scale, fine, i * Format::GROUPS / 4);
      if constexpr (Format::OFFSET) x += Format::offset(scale, fine);
      store_floats(to + 8 * i, x);
    }
  }
};

}  // namespace kog
