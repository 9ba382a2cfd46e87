// 16 rows times 128 columns of quantised weights.
#pragma once

#include "quantised.h"
#include "tile.h"

namespace kog {

// Lane 16 q + n takes quarter q of row n. Its results are the sums of rows 4 q to 4 q + 3 over quarter n % 8 / 2.
// One token's scales take eight columns, so an MFMA serves two tokens, and all share the decoding.
template <class L, int TOKENS, int APART>
struct QuantisedTile {
  using KTile = QuantisedKTile<L>;
  using Codes = Decoder<typename L::Element>;
  static constexpr int COUPLES = (TOKENS + 1) / 2;
  float sums[COUPLES][4] = {};
  u32 rows, members, own, scale, second;
  typename KTile::Activations activations;

  KOG_DEVICE QuantisedTile(u32 rows_, u32 members_, const char* first, const Quad* zeros, u32 lane)
      : rows(rows_),
        members(members_),
        own((lane / 16 * rows + min(lane % 16, rows - 1)) * 16),
        scale(KTile::scale_at(rows, lane / 2 % 4, min(lane / 16, (rows - 1) / 4) * 4)),
        second(lane / 8 % 2),
        activations(first, zeros, lane % 8, lane / 16) {}

  KOG_DEVICE void multiply(RingPosition ring, u32 k_tile) {
    u32 a[4 * KTile::UNITS][Codes::PAIRS];
    KOG_UNROLL for (int unit = 0; unit < KTile::UNITS; ++unit) {
      const Quad w = *(const Quad*)ring.at(own + unit * 4 * rows * 16);
      KOG_UNROLL for (int word = 0; word < 4; ++word) Codes::decode(w.word[word], a[4 * unit + word]);
    }
    typedef typename KTile::Scale Four __attribute__((vector_size(4 * sizeof(typename KTile::Scale))));
    const Four scales = *(const Four*)ring.at(scale);
    KOG_UNROLL for (u32 c = 0; c < COUPLES; ++c) {
      if (c > 0 && 2 * c >= members) break;
      Quad x[4];
      activations.load(k_tile, x, min(2 * c + second, members - 1) * APART);
      Floats4 d = {};
      KOG_UNROLL for (int pair = 0; pair < 16; pair += 2) {
        const u32* codes = a[pair / Codes::PAIRS] + pair % Codes::PAIRS;
        d = mfma_f16(u64(codes[1]) << 32 | codes[0],
                     u64(x[pair / 4].word[pair % 4 + 1]) << 32 | x[pair / 4].word[pair % 4], d);
      }
      KOG_UNROLL for (int i = 0; i < 4; ++i) sums[c][i] += scale_of(typename L::Element(), scales[i]) * d[i];
    }
  }

  // by_row[member][row].
  KOG_DEVICE void store(float* by_row, u32 lane) const {
    KOG_UNROLL for (u32 c = 0; c < COUPLES; ++c) {
      if (c > 0 && 2 * c >= members) break;
      KOG_UNROLL for (int i = 0; i < 4; ++i) {
        const float sum = across_lanes<Sum, 8>(unit_of(f16(), lane) * sums[c][i]);
        if (lane % 8 == 0 && 2 * c + second < members)
          by_row[(2 * c + second) * TILE_ROWS + lane / 16 * 4 + i] = sum * Codes::FACTOR;
      }
    }
  }
};

}  // namespace kog
