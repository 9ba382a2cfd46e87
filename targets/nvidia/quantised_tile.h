// Up to 32 rows times 128 columns of quantised weights.
#pragma once

#include "quantised.h"
#include "tile.h"

namespace kog {

// Lane 4 g + t takes quarter t of rows g, g + 8 and so on, and its results are those rows' sums over that quarter.
// One token's scales take all eight columns, so tokens share only the decoding.
template <class L, int ROWS, int TOKENS>
struct QuantisedTile {
  using KTile = QuantisedKTile<L>;
  using Format = typename L::Element;
  using Codes = typename Format::Codes;
  static constexpr int EIGHTS = (ROWS + 7) / 8;
  // Where a token's products are one chain, two go side by side, but a full tile of 4-bit codes leaves too few
  // registers. A missing member repeats the last.
  static constexpr u32 ABREAST =
      TOKENS > 1 && (EIGHTS < 4 || KTile::UNITS > 1) && Format::GROUPS == 1 && !Format::OFFSET ? 2 : 1;
  // From one k-tile to the next. Several tokens' sums leave no registers for that beside offsets, nor do many tokens'
  // beside a full tile of 8-bit codes.
  static constexpr bool HOLDS_PLACES =
      TOKENS == 1 || !(Format::OFFSET || (TOKENS > 4 && EIGHTS == 4 && KTile::UNITS > 1));
  struct Eight {
    QuarterCodes<Format> codes;
    u32 scale, fine;
  };
  // Several tokens' sums leave too few registers for all rows' codes, so they are read as they are needed.
  struct Weights {
    Eight held[EIGHTS];
    RingPosition ring;
  };
  struct Operands : SharedOperands<L> {
    typename KTile::Activations own;
    KOG_DEVICE Operands(Block& b, char* bytes, u32 members)
        : SharedOperands<L>(b, bytes, members),
          own(b, this->k_tile(0, 0), b.lane() % 4, b.lane() / 4 % 2, b.lane() / 8 == b.lane() % 4) {}
  };

  // Where a lane's parts lie in a k-tile.
  struct Places {
    u32 own[EIGHTS], scale[EIGHTS], high[EIGHTS], fine[EIGHTS];
    KOG_DEVICE Places(u32 rows, u32 lane) {
      KOG_UNROLL for (int r = 0; r < EIGHTS; ++r) {
        const u32 row = min(lane / 4 + 8 * r, rows - 1);
        own[r] = (row * 4 + lane % 4) * 16, scale[r] = KTile::scale_at(rows, lane % 4, row);
        high[r] = KTile::high_at(rows, lane % 4, row, 0), fine[r] = KTile::fine_at(rows, lane % 4, row);
      }
    }
  };

  float sums[TOKENS][EIGHTS] = {};
  u32 rows, members, own_lane;
  Places places;

  KOG_DEVICE QuantisedTile(u32 rows_, u32 members_, u32 lane)
      : rows(rows_), members(members_), own_lane(lane), places(rows, lane) {}

  KOG_DEVICE Eight read(RingPosition ring, const Places& at, int r) const {
    Eight eight = {};
    KOG_UNROLL for (int unit = 0; unit < KTile::UNITS; ++unit) {
      eight.codes.units[unit] = *(const Quad*)ring.at(at.own[r] + unit * rows * 64);
    }
    KOG_UNROLL for (int word = 0; word < KTile::HIGH; ++word) {
      eight.codes.high[word] = *(const u32*)ring.at(at.high[r] + word * 16 * KTile::padded(rows));
    }
    if constexpr (Format::FINE) eight.fine = *(const u16*)ring.at(at.fine[r]);
    eight.scale = *(const typename KTile::Scale*)ring.at(at.scale[r]);
    return eight;
  }
  KOG_DEVICE Weights load(RingPosition ring) const {
    Weights w = {{}, ring};
    if constexpr (TOKENS == 1) KOG_UNROLL for (int r = 0; r < EIGHTS; ++r) w.held[r] = read(ring, places, r);
    return w;
  }

  KOG_DEVICE void multiply(const Weights& w, const Operands& operands, int j) {
    const auto joined = [](const float (&d)[4], int r) { return fused(high_unit(f16()), d[2 * r], d[2 * r + 1]); };
    Places at = HOLDS_PLACES ? places : Places(rows, opaque(own_lane));
    const auto eight_of = [&](int r) { return TOKENS > 1 ? read(w.ring, at, r) : w.held[r]; };
    // All rows take their offsets first, so that no token's sum over its operand's quarter is held for later rows.
    float offsets[EIGHTS] = {};
    if constexpr (Format::OFFSET)
      KOG_UNROLL for (int r = 0; r < EIGHTS; ++r) offsets[r] = Format::offset(eight_of(r).scale, eight_of(r).fine);
    KOG_UNROLL for (int first = 0; first < EIGHTS; first += 2) {
      // Or the offsets' reads would leave the later rows' places and scales in registers.
      if (TOKENS > 4 && Format::OFFSET && first > 0) at = Places(rows, opaque(own_lane));
      u32 a[2][4 * KTile::UNITS][Codes::PAIRS] = {};
      float factors[2][Format::GROUPS] = {};
      KOG_UNROLL for (int r = 0; r < 2 && first + r < EIGHTS; ++r) {
        const Eight eight = eight_of(first + r);
        KOG_UNROLL for (int g = 0; g < Format::GROUPS; ++g) factors[r][g] = Format::factor(eight.scale, eight.fine, g);
        KOG_UNROLL for (int word = 0; word < 4 * KTile::UNITS; ++word) eight.codes.decode(word, a[r][word]);
      }
      KOG_UNROLL for (u32 done = 0; done < TOKENS; done += ABREAST) {
        if (done > 0 && done >= members) break;
        float d[ABREAST][Format::GROUPS][4] = {}, added[4] = {};
        KOG_UNROLL for (u32 each = 0; each < 4 * ABREAST; ++each) {
          const u32 m = each % ABREAST, quad = each / ABREAST;
          const Quad x = operands.own.load(j, quad, (done + (m > 0 && done + m < members)) * Operands::APART);
          KOG_UNROLL for (int i = 0; i < 4; i += 2) {
            const int word = (4 * quad + i) / Codes::PAIRS, pair = (4 * quad + i) % Codes::PAIRS;
            const u32 *top = a[0][word] + pair, *bottom = a[1][word] + pair;
            const auto below = [&](int k) {
              return first + 1 < EIGHTS ? bottom[k] : any_bits();
            };  // its sums are unread
            mma_f16(d[m][quad * Format::GROUPS / 4], {{top[0], below(0), top[1], below(1)}}, x.word[i], x.word[i + 1]);
            if (Format::OFFSET && first == 0)
              mma_f16(added, {{TWO_ONES, TWO_ONES, TWO_ONES, TWO_ONES}}, x.word[i], x.word[i + 1]);
          }
        }
        if (Format::OFFSET && first == 0) {
          const float total = joined(added, 0);
          KOG_UNROLL for (int r = 0; r < EIGHTS; ++r) sums[done][r] = fused(offsets[r], total, sums[done][r]);
        }
        KOG_UNROLL for (u32 m = 0; m < ABREAST && done + m < TOKENS; ++m) {
          KOG_UNROLL for (int r = 0; r < 2 && first + r < EIGHTS; ++r) {
            float& sum = sums[done + m][first + r];
            KOG_UNROLL for (int g = 0; g < Format::GROUPS; ++g) sum = fused(factors[r][g], joined(d[m][g], r), sum);
          }
        }
      }
    }
  }

  template <class Put>
  KOG_DEVICE void results(u32 lane, Put put) const {
    KOG_UNROLL for (u32 m = 0; m < TOKENS; ++m) {
      if (m > 0 && m >= members) break;
      float totals[EIGHTS];
      KOG_UNROLL for (int r = 0; r < EIGHTS; ++r) totals[r] = across_lanes<Sum, 4>(sums[m][r]) * Codes::FACTOR;
      if (lane % 4 == 0) KOG_UNROLL for (int r = 0; r < EIGHTS; ++r) put(m, lane / 4 + 8 * r, totals[r]);
    }
  }
};

}  // namespace kog
