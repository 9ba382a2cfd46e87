// 16 rows times 64 columns of 16-bit weights, on MFMA. The weights are operand A. The activation's high and low
// halves alternate over B's columns, so the sum of two neighbouring results has about twice the format's precision.

KOG_DEVICE Floats4 mfma(bf16, u64 a, u64 b, Floats4 d) { return mfma_bf16(a, b, d); }
KOG_DEVICE Floats4 mfma(f16, u64 a, u64 b, Floats4 d) { return mfma_f16(a, b, d); }

// Even lanes hold the results of high halves.
template <class Half>
KOG_DEVICE float unit_of(Half, u32 lane) { return lane % 2 ? 1 : high_unit(Half()); }

template <class Element>
struct Tile {
  Floats4 sums[2] = {};  // two chains, so that one MFMA need not wait for the last
  u32 rows, own;
  const char* operand;

  // A lane takes eight neighbouring columns of both operands, for two MFMAs; the order of k does not matter to a sum.
  // A short tile's missing rows repeat its last, and their results are never read.
  KOG_DEVICE Tile(u32 rows_, const char* operand_, u32 lane)
      : rows(rows_), own((lane / 16 * rows + min(lane % 16, rows - 1)) * 16), operand(operand_ + lane / 16 * 32 + lane % 2 * 16) {}

  KOG_DEVICE void multiply(RingPosition ring, u32 step) {
    Quad a[2], x[2];
    KOG_UNROLL for (int i = 0; i < 2; ++i) {
      a[i] = *(const Quad*)ring.at(own + 4 * i * rows * 16);
      x[i] = *(const Quad*)(operand + 256 * step + 128 * i);
    }
    const auto half = [](const Quad& q, int h) { return u64(q.word[2 * h + 1]) << 32 | q.word[2 * h]; };
    KOG_UNROLL for (int i = 0; i < 4; ++i) sums[i % 2] = mfma(Element(), half(a[i / 2], i % 2), half(x[i / 2], i % 2), sums[i % 2]);
  }

  KOG_DEVICE void store(float* by_row, u32 lane) const {
    KOG_UNROLL for (int i = 0; i < 4; ++i) {
      const float sum = across_lanes<Sum, 2>(unit_of(Element(), lane) * (sums[0][i] + sums[1][i]));
      if (lane % 16 == 0) by_row[lane / 16 * 4 + i] = sum;
    }
  }
};

// Shifted right by one under its sign, a code is the half of 2^-8 times its value, subnormals included. This is the
// checkpoints' E4M3 on every chip: gfx942's own conversions read FNUZ, in which each value is half, and -0 is NaN.
template <>
struct Decoder<fp8> {
  static constexpr int PAIRS = 2;
  static constexpr float FACTOR = 0x1p8f;
  static KOG_DEVICE u32 place(u32 c) { return c / 4 * 4 + c % 2 * 2 + c % 4 / 2; }
  static KOG_DEVICE void decode(u32 word, u32 (&pairs)[2]) {
    pairs[0] = halve_shorts(word << 8) & 0xbf80bf80, pairs[1] = halve_shorts(word) & 0xbf80bf80;
  }
};

// Lane 16 q + n takes quarter q of row n. Its results are the sums of rows 4 q to 4 q + 3 over quarter n / 2, or zeros.
template <class L>
struct QuantisedTile {
  using Step = QuantisedStep<L>;
  using Codes = Decoder<typename L::Element>;
  float sums[4] = {};
  u32 rows, own, scale;
  typename Step::Activations activations;

  KOG_DEVICE QuantisedTile(u32 rows_, const char* operand, const Quad* zeros, u32 lane)
      : rows(rows_), own((lane / 16 * rows + min(lane % 16, rows - 1)) * 16),
        scale(Step::scale_at(rows, lane / 2 % 4, min(lane / 16, (rows - 1) / 4) * 4)), activations(operand, zeros, lane % 16, lane / 16) {}

  KOG_DEVICE void multiply(RingPosition ring, u32 step) {
    Quad x[4];
    activations.load(step, x);
    Floats4 d = {};
    KOG_UNROLL for (int unit = 0; unit < Step::UNITS; ++unit) {
      const Quad w = *(const Quad*)ring.at(own + unit * 4 * rows * 16);
      KOG_UNROLL for (int word = 0; word < 4; ++word) {
        u32 a[Codes::PAIRS];
        Codes::decode(w.word[word], a);
        KOG_UNROLL for (int p = 0; p < Codes::PAIRS; p += 2) {
          const int pair = (4 * unit + word) * Codes::PAIRS + p;
          d = mfma_f16(u64(a[p + 1]) << 32 | a[p], u64(x[pair / 4].word[pair % 4 + 1]) << 32 | x[pair / 4].word[pair % 4], d);
        }
      }
    }
    typedef typename Step::Scale Four __attribute__((ext_vector_type(4)));
    const Four scales = *(const Four*)ring.at(scale);
    KOG_UNROLL for (int i = 0; i < 4; ++i) sums[i] += scale_of(typename L::Element(), scales[i]) * d[i];
  }

  KOG_DEVICE void store(float* by_row, u32 lane) const {
    KOG_UNROLL for (int i = 0; i < 4; ++i) {
      const float sum = across_lanes<Sum, 8>(unit_of(f16(), lane) * sums[i]);
      if (lane % 16 == 0) by_row[lane / 16 * 4 + i] = sum * Codes::FACTOR;
    }
  }
};
