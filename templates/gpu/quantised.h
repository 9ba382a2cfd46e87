// Quantised codes as pairs of halves, in registers, for the matrix units. A lane takes a quarter of a step: 32 columns of
// one row, which lie under one scale. Each quarter has two columns of operand B to itself, for the activation's high
// and low halves, and lanes of other quarters give them zeros. So sums stay apart by quarter, and are scaled once a step.

constexpr int QUARTER = 32;

// A Decoder gives a word's codes in PAIRS registers, as 1 / FACTOR of their values; column c's is half number place(c).
template <class Format>
struct Decoder;

struct Nibbles {
  static constexpr int PAIRS = 4;
  static KOG_DEVICE u32 place(u32 c) { return c / 8 * 8 + c % 4 * 2 + c % 8 / 4; }
};

// Under its sign, a code is the last two bits of a half's exponent and the first of its mantissa. 0.5 is a subnormal.
template <>
struct Decoder<mxfp4> : Nibbles {
  static constexpr float FACTOR = 0x1p14f;
  static KOG_DEVICE void decode(u32 word, u32 (&pairs)[4]) {
    constexpr u32 SIGNS = 0x80808080, KEPT = 0x8e008e00;
    const u32 low = blend(SIGNS, word << 4, word << 1), high = blend(SIGNS, word, word >> 3);
    pairs[0] = low << 8 & KEPT, pairs[1] = high << 8 & KEPT, pairs[2] = low & KEPT, pairs[3] = high & KEPT;
  }
};

// In the mantissa of 1024, a low nibble counts in ones and a high one in sixteens.
template <>
struct Decoder<int4> : Nibbles {
  static constexpr float FACTOR = 1;
  static KOG_DEVICE void decode(u32 word, u32 (&pairs)[4]) {
    constexpr u32 BASE = 0x64006400, ONE = 0x3c003c00, SIXTEENTH = 0x2c002c00, MINUS_1032 = 0xe408e408, MINUS_72 = 0xd480d480;
    KOG_UNROLL for (int i = 0; i < 4; i += 2, word >>= 8) {
      pairs[i] = fma_halves(blend(0x000f000f, word, BASE), ONE, MINUS_1032);
      pairs[i + 1] = fma_halves(blend(0x00f000f0, word, BASE), SIXTEENTH, MINUS_72);
    }
  }
};

// One step of a tile of `rows`, at the ring's position. kogc/abi/layout.py has the same numbers.
template <class L>
struct QuantisedStep {
  using Format = typename L::Element;
  using Scale = typename Format::Scale;
  static constexpr int UNITS = Format::BITS / 4, ROW_BYTES = L::STEP * Format::BITS / 8;  // 16-byte units in a quarter
  static_assert(L::STEP == 4 * QUARTER && L::SCALED % QUARTER == 0, "a step is four quarters");

  static KOG_DEVICE u32 scale_stride(u32 rows) { return (rows + 3) / 4 * 4 * sizeof(Scale); }
  static KOG_DEVICE u32 bytes(u32 rows) { return rows * ROW_BYTES + (L::STEP / L::SCALED * scale_stride(rows) + 15) / 16 * 16; }
  static KOG_DEVICE u32 scale_at(u32 rows, u32 quarter, u32 row) {
    return rows * ROW_BYTES + quarter * QUARTER / L::SCALED * scale_stride(rows) + row * sizeof(Scale);
  }

  // A step's operand is [8 halves of a quarter's 32][quarter][high or low]: 16 bytes for each of B's first 8 columns.
  static KOG_DEVICE u32 half_of(u32 column) {
    const u32 place = Decoder<Format>::place(column % QUARTER);
    return column / L::STEP * 2 * L::STEP + place / 8 * 64 + column % L::STEP / QUARTER * 16 + place % 8;
  }

  // A lane's part of operand B: for one column, over one quarter.
  struct Activations {
    const char* first;
    u32 stride;

    KOG_DEVICE Activations(const char* operand, const Quad* zeros, u32 column, u32 quarter)
        : first((const char*)zeros + opaque(column / 2 == quarter ? operand - (const char*)zeros + 16 * column : 0)),
          stride(opaque(column / 2 == quarter ? 4 * L::STEP : 0)) {}

    // `further` is the way to another token's operand.
    KOG_DEVICE void load(u32 step, Quad (&x)[4], u32 further = 0) const {
      KOG_UNROLL for (int i = 0; i < 4; ++i) x[i] = ((const Quad*)(first + step * stride + (stride ? further : 0)))[8 * i];
    }
  };
};
