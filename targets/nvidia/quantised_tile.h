// 16 rows times 128 columns of quantised weights.
#pragma once

#include "quantised.h"
#include "tile.h"

namespace kog {

// Lane 4 g + t takes quarter t of rows g and g + 8, and its results are those rows' sums over that quarter.
// One token's scales take all eight columns, so tokens share only the decoding.
template <class L, int TOKENS, int APART>
struct QuantisedTile {
  using KTile = QuantisedKTile<L>;
  using Codes = Decoder<typename L::Element>;
  float sums[TOKENS][2] = {};
  u32 members, own[KTile::UNITS][2], scale[2];
  typename KTile::Activations activations;

  KOG_DEVICE QuantisedTile(u32 rows, u32 members_, const char* first, const Quad* zeros, u32 lane)
      : members(members_), activations(first, zeros, lane / 4, lane % 4) {
    KOG_UNROLL for (int r = 0; r < 2; ++r) {
      const u32 row = min(lane / 4 + 8 * r, rows - 1);
      KOG_UNROLL for (int unit = 0; unit < KTile::UNITS; ++unit) {
        own[unit][r] = opaque(((unit * rows + row) * 4 + lane % 4) * 16);
      }
      scale[r] = opaque(KTile::scale_at(rows, lane % 4, row));
    }
  }

  KOG_DEVICE void multiply(RingPosition ring, u32 k_tile) {
    u32 a[2][4 * KTile::UNITS][Codes::PAIRS];
    float scales[2];
    KOG_UNROLL for (int r = 0; r < 2; ++r) {
      KOG_UNROLL for (int unit = 0; unit < KTile::UNITS; ++unit) {
        const Quad w = *(const Quad*)ring.at(own[unit][r]);
        KOG_UNROLL for (int word = 0; word < 4; ++word) Codes::decode(w.word[word], a[r][4 * unit + word]);
      }
      scales[r] = scale_of(typename L::Element(), *(const typename KTile::Scale*)ring.at(scale[r]));
    }
    KOG_UNROLL for (u32 m = 0; m < TOKENS; ++m) {
      if (m > 0 && m >= members) break;
      Quad x[4];
      activations.load(k_tile, x, m * APART);
      float d[4] = {};
      KOG_UNROLL for (int pair = 0; pair < 16; pair += 2) {
        const u32 *top = a[0][pair / Codes::PAIRS] + pair % Codes::PAIRS,
                  *bottom = a[1][pair / Codes::PAIRS] + pair % Codes::PAIRS;
        mma_f16(d, {{top[0], bottom[0], top[1], bottom[1]}}, x[pair / 4].word[pair % 4],
                x[pair / 4].word[pair % 4 + 1]);
      }
      KOG_UNROLL for (int r = 0; r < 2; ++r) sums[m][r] += scales[r] * (high_unit(f16()) * d[2 * r] + d[2 * r + 1]);
    }
  }

  // by_row[member][row].
  KOG_DEVICE void store(float* by_row, u32 lane) const {
    KOG_UNROLL for (u32 m = 0; m < TOKENS; ++m) {
      if (m > 0 && m >= members) break;
      KOG_UNROLL for (int r = 0; r < 2; ++r) {
        const float sum = across_lanes<Sum, 4>(sums[m][r]);
        if (lane % 4 == 0) by_row[m * TILE_ROWS + lane / 4 + 8 * r] = sum * Codes::FACTOR;
      }
    }
  }
};

}  // namespace kog
