// Up to 16 rows times 128 columns of quantised weights.
#pragma once

#include "quantised.h"
#include "tile.h"

namespace kog {

// Lane 16 q + n takes quarter q of row n, and its results are of rows 4 q to 4 q + 3. One token's scales take eight
// columns, so an MFMA serves a couple of tokens, and all share the decoding. For couple c, column n sums over quarter
// n % 8 / 2 ^ c. So each lane has its part of operand B for just one couple, and gives the others zeros.
template <class L, int ROWS, int TOKENS>
struct QuantisedTile {
  using KTile = QuantisedKTile<L>;
  using Format = typename L::Element;
  using Codes = typename Format::Codes;
  static constexpr int COUPLES = (TOKENS + 1) / 2;
  typedef typename KTile::Scale Scales __attribute__((vector_size(4 * sizeof(typename KTile::Scale))));
  typedef u16 Fines __attribute__((vector_size(8)));
  static KOG_DEVICE u32 couple_of(u32 lane) { return lane / 2 % 4 ^ lane / 16; }

  struct Weights {
    QuarterCodes<Format> codes;
    Scales scales[L::SCALED < L::K_TILE ? COUPLES : 1];
    Fines fines[COUPLES];
  };
  struct Operands : HeldOperands<L, 4> {
    typename KTile::Activations own;
    KOG_DEVICE Operands(Block& b, char* bytes, u32)
        : own(b, SharedOperands<L>(b, bytes, 1).k_tile(0, 0), b.lane() / 16, b.lane() % 2,
              COUPLES > 1 || couple_of(b.lane()) == 0) {
      this->bytes = bytes, this->warp = b.warp(), this->own_member = 2 * couple_of(b.lane()) + b.lane() / 8 % 2;
    }
    KOG_DEVICE void keep(u32 member, u32 k_tiles) {
      HeldOperands<L, 4>::keep(member, k_tiles,
                               [&](int j, Quad(&x)[4]) { unrolled<4>([&](int i) { x[i] = own.load(j, i); }); });
    }
  };

  float sums[COUPLES][4] = {};
  u32 rows, members, lane;

  KOG_DEVICE QuantisedTile(u32 rows_, u32 members_, u32 lane_) : rows(rows_), members(members_), lane(lane_) {}

  KOG_DEVICE Weights load(RingPosition ring) const {
    Weights w = {};
    KOG_UNROLL for (int unit = 0; unit < KTile::UNITS; ++unit) {
      w.codes.units[unit] = *(const Quad*)ring.at(((4 * unit + lane / 16) * rows + min(lane % 16, rows - 1)) * 16);
    }
    KOG_UNROLL for (int word = 0; word < KTile::HIGH; ++word) {
      w.codes.high[word] = *(const u32*)ring.at(KTile::high_at(rows, lane / 16, min(lane % 16, rows - 1), word));
    }
    const u32 first = min(lane / 16, (rows - 1) / 4) * 4;
    KOG_UNROLL for (u32 c = 0; c < Format::FINE * COUPLES; ++c) {
      w.fines[c] = *(const Fines*)ring.at(KTile::fine_at(rows, lane / 2 % 4 ^ c, first));
    }
    KOG_UNROLL for (u32 c = 0; c < sizeof w.scales / sizeof(Scales); ++c) {
      w.scales[c] = *(const Scales*)ring.at(KTile::scale_at(rows, lane / 2 % 4 ^ c, first));
    }
    return w;
  }

  KOG_DEVICE void multiply(const Weights& w, const Operands& operands, int j) {
    u32 a[4 * KTile::UNITS][Codes::PAIRS];
    KOG_UNROLL for (int word = 0; word < 4 * KTile::UNITS; ++word) w.codes.decode(word, a[word]);
    KOG_UNROLL for (u32 c = 0; c < COUPLES; ++c) {
      if (c > 0 && 2 * c >= members) break;
      const bool is_own = COUPLES == 1 || opaque(couple_of(lane)) == c;  // or all couples' operands would be held
      Floats4 d[Format::GROUPS] = {}, added = {};
      KOG_UNROLL for (int pair = 0; pair < 16; pair += 2) {
        const u32* codes = a[pair / Codes::PAIRS] + pair % Codes::PAIRS;
        const u64 x = is_own ? half_of(operands.x[j][pair / 4], pair / 2 % 2) : 0;
        Floats4& own = d[pair * Format::GROUPS / 16];
        own = mfma_f16(u64(codes[1]) << 32 | codes[0], x, own);
        if constexpr (Format::OFFSET) added = mfma_f16(u64(TWO_ONES) << 32 | TWO_ONES, x, added);
      }
      KOG_UNROLL for (int i = 0; i < 4; ++i) {
        const u32 scale = w.scales[L::SCALED < L::K_TILE ? c : 0][i], fine = w.fines[c][i];
        float& sum = sums[c][i];
        KOG_UNROLL for (int g = 0; g < Format::GROUPS; ++g) sum = fused(Format::factor(scale, fine, g), d[g][i], sum);
        if constexpr (Format::OFFSET) sum = fused(Format::offset(scale, fine), added[0], sum);
      }
    }
  }

  // Whichever quarters a couple's columns have, they are added in the same pairs.
  template <class Put>
  KOG_DEVICE void results(u32, Put put) const {
    KOG_UNROLL for (u32 c = 0; c < COUPLES; ++c) {
      if (c > 0 && 2 * c >= members) break;
      float totals[4];
      KOG_UNROLL for (int i = 0; i < 4; ++i) totals[i] =
          across_lanes<Sum, 8>(unit_of(f16(), lane) * Codes::FACTOR * sums[c][i]);
      const u32 member = 2 * c + lane / 8 % 2;
      if (lane % 8 == 0 && member < members)
        KOG_UNROLL for (int i = 0; i < 4; ++i) put(TOKENS > 1 ? member : 0, lane / 16 * 4 + i, totals[i]);
    }
  }
};

}  // namespace kog
