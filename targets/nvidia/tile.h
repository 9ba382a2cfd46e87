// 16 rows times 64 columns of 16-bit weights, on mma.sync. The weights are operand A. The activation's high and low
// halves alternate over B's columns, so the sum of two neighbouring results has about twice the format's precision.

KOG_DEVICE void mma(bf16, float (&d)[4], const Quad& a, u32 b0, u32 b1) { mma_bf16(d, a, b0, b1); }
KOG_DEVICE void mma(f16, float (&d)[4], const Quad& a, u32 b0, u32 b1) { mma_f16(d, a, b0, b1); }

// Of row g + 8 r, from two chains of results.
template <class Half>
KOG_DEVICE float row_sum(Half, const float (&sums)[2][4], int r) {
  return high_unit(Half()) * (sums[0][2 * r] + sums[1][2 * r]) + (sums[0][2 * r + 1] + sums[1][2 * r + 1]);
}

template <class Element>
struct Tile {
  float sums[2][4] = {};  // two chains, so that one mma need not wait for the last
  u32 own[4];
  const char* operand;

  // A short tile's missing rows repeat its last, and their results are never read. The offsets are opaque, or the
  // compiler would work them out again at every step.
  KOG_DEVICE Tile(u32 rows, const char* operand_, u32 lane) : operand(operand_ + opaque(lane / 8 * 32 + lane % 2 * 16)) {
    KOG_UNROLL for (int i = 0; i < 4; ++i) own[i] = opaque(((2 * i + lane / 16) * rows + min(lane % 16, rows - 1)) * 16);
  }

  KOG_DEVICE void multiply(RingPosition ring, u32 step) {
    Quad a[4], x[2];
    KOG_UNROLL for (int i = 0; i < 4; ++i) a[i] = load_matrices(ring.at(own[i]));
    KOG_UNROLL for (int i = 0; i < 2; ++i) x[i] = load_matrices(operand + 256 * step + 128 * i);
    KOG_UNROLL for (int i = 0; i < 4; ++i) mma(Element(), sums[i % 2], a[i], x[i / 2].word[i % 2 * 2], x[i / 2].word[i % 2 * 2 + 1]);
  }

  KOG_DEVICE void store(float* by_row, u32 lane) const {
    if (lane % 4) return;
    KOG_UNROLL for (int r = 0; r < 2; ++r) by_row[lane / 4 + 8 * r] = row_sum(Element(), sums, r);
  }
};

template <>
struct Decoder<fp8> {
  static constexpr int PAIRS = 2;
  static constexpr float FACTOR = 1;
  static KOG_DEVICE u32 place(u32 c) { return c; }
  static KOG_DEVICE void decode(u32 word, u32 (&pairs)[2]) { widen_fp8(word, pairs); }
};

// Lane 4 g + t takes quarter t of rows g and g + 8, and its results are those rows' sums over that quarter.
template <class L>
struct QuantisedTile {
  using Step = QuantisedStep<L>;
  using Codes = Decoder<typename L::Element>;
  float sums[2] = {};
  u32 own[Step::UNITS][2], scale[2];
  typename Step::Activations activations;

  KOG_DEVICE QuantisedTile(u32 rows, const char* operand, const Quad* zeros, u32 lane) : activations(operand, zeros, lane / 4, lane % 4) {
    KOG_UNROLL for (int r = 0; r < 2; ++r) {
      const u32 row = min(lane / 4 + 8 * r, rows - 1);
      KOG_UNROLL for (int unit = 0; unit < Step::UNITS; ++unit) own[unit][r] = opaque(((unit * rows + row) * 4 + lane % 4) * 16);
      scale[r] = opaque(Step::scale_at(rows, lane % 4, row));
    }
  }

  KOG_DEVICE void multiply(RingPosition ring, u32 step) {
    Quad x[4];
    activations.load(step, x);
    float d[4] = {};
    KOG_UNROLL for (int unit = 0; unit < Step::UNITS; ++unit) {
      Quad w[2];
      KOG_UNROLL for (int r = 0; r < 2; ++r) w[r] = *(const Quad*)ring.at(own[unit][r]);
      KOG_UNROLL for (int word = 0; word < 4; ++word) {
        u32 top[Codes::PAIRS], bottom[Codes::PAIRS];
        Codes::decode(w[0].word[word], top), Codes::decode(w[1].word[word], bottom);
        KOG_UNROLL for (int p = 0; p < Codes::PAIRS; p += 2) {
          const int pair = (4 * unit + word) * Codes::PAIRS + p;
          mma_f16(d, {{top[p], bottom[p], top[p + 1], bottom[p + 1]}}, x[pair / 4].word[pair % 4], x[pair / 4].word[pair % 4 + 1]);
        }
      }
    }
    KOG_UNROLL for (int r = 0; r < 2; ++r)
      sums[r] += scale_of(typename L::Element(), *(const typename Step::Scale*)ring.at(scale[r])) * (high_unit(f16()) * d[2 * r] + d[2 * r + 1]);
  }

  KOG_DEVICE void store(float* by_row, u32 lane) const {
    KOG_UNROLL for (int r = 0; r < 2; ++r) {
      const float sum = across_lanes<Sum, 4>(sums[r]);
      if (lane % 4 == 0) by_row[lane / 4 + 8 * r] = sum * Codes::FACTOR;
    }
  }
};
