// Four rows of a panel, decoded once and multiplied by several operands. Each sum is made of the same terms, in the same
// order, as in matvec.h and quantised.h, whatever the width of the vectors. MEMBERS at once fill the registers.

constexpr int MOST_COLUMNS = PANEL_COLUMNS + (QUANTISED_COLUMNS > STEP_COLUMNS ? QUANTISED_COLUMNS : STEP_COLUMNS) + 128;  // a panel is whole steps

// Asks for the next tile evenly over the work on this one, a strand at a time.
struct Lookahead {
  const char* at;
  i64 stride, pace;

  KOG_DEVICE void some(u32 turn) { prefetch_far(at + turn % 4 * stride), at += pace; }
};

// Each 16 columns go to two running sums of 8. A vector of 16 holds both. With vectors of 8 each sum takes a pass, and
// what a pass reads lies together.
template <class Element, class Vector>
struct WidePlainTile {
  static constexpr int STEP = 16, LANES = sizeof(Vector) / 4, PASSES = 16 / LANES, MEMBERS = LANES == 16 ? 6 : 3;
  alignas(64) float weights[MOST_COLUMNS / LANES][4][LANES];

  static KOG_DEVICE void prepare(float* x, int columns) {
    match_order((const Element*)nullptr, x, columns);
    if constexpr (PASSES == 1) return;
    float seconds[MOST_COLUMNS / 2];
    for (int i = 0; i < columns / 2; i += 8) store_floats(seconds + i, load_floats(x + 2 * i + 8)), store_floats(x + i, load_floats(x + 2 * i));
    __builtin_memcpy(x + columns / 2, seconds, 2 * columns);
  }

  KOG_DEVICE void decode(Strands& w, int columns) {
    for (int step = 0; step < columns / 16; ++step, w.at += 16 * sizeof(Element)) {
      if (step * 16 * sizeof(Element) % 64 == 0) w.prefetch();
      KOG_UNROLL for (int r = 0; r < 4; ++r) {
        Floats first, second;
        widen16((const Element*)(w.at + r * w.stride), first, second);
        store_floats(weights[step][r], first), store_floats(PASSES == 1 ? weights[step][r] + 8 : weights[columns / 16 + step][r], second);
      }
    }
  }

  template <int T>
  KOG_DEVICE void multiply(const float* const (&x)[T], int columns, Floats (&sums)[T][4], Lookahead& ahead) const {
    const u64 steps = u32(columns) / 16;
    KOG_UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      Vector own[T][4] = {};
      KOG_ROLLED for (u64 step = pass * steps; step < (pass + 1) * steps; ++step) {
        if (pass == 0) ahead.some(step);
        Vector operands[T], w;
        KOG_UNROLL for (int t = 0; t < T; ++t) __builtin_memcpy(operands + t, x[t] + LANES * step, sizeof w);
        KOG_UNROLL for (int r = 0; r < 4; ++r) {
          __builtin_memcpy(&w, weights[step][r], sizeof w);
          KOG_UNROLL for (int t = 0; t < T; ++t) own[t][r] += w * operands[t];
        }
      }
      KOG_UNROLL for (int t = 0; t < T; ++t)
        KOG_UNROLL for (int r = 0; r < 4; ++r) {
          const Vector& v = own[t][r];
          if constexpr (LANES == 8) sums[t][r] = pass ? sums[t][r] + v : v;
          else sums[t][r] = Floats{v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7]} + Floats{v[8], v[9], v[10], v[11], v[12], v[13], v[14], v[15]};
        }
    }
  }
};

template <int SCALED>
struct WideFp8Tile {
  static constexpr int STEP = 8, MEMBERS = 3;
  Floats weights[MOST_COLUMNS / 8][4];
  float scales[4][MOST_COLUMNS / SCALED];

  static KOG_DEVICE void prepare(float* x, int columns) { match_order(fp8(), x, columns); }

  KOG_DEVICE void decode(Strands& w, int columns) {
    KOG_UNROLL for (int r = 0; r < 4; ++r) __builtin_memcpy(scales[r], w.at + r * w.stride, columns / SCALED * 4);
    w.at += columns / SCALED * 4;
    for (int step = 0; step < columns / 8; step += 4, w.at += 32) {
      w.prefetch();
      KOG_UNROLL for (int r = 0; r < 4; ++r) {
        const Shorts codes = read_as<Shorts>(w.at + r * w.stride), halves[] = {as_halves(codes << 8), as_halves(codes)};
        KOG_UNROLL for (int i = 0; i < 4; ++i) weights[step + i][r] = load_halves((const char*)halves + 16 * i);
      }
    }
  }

  template <int T>
  KOG_DEVICE void multiply(const float* const (&x)[T], int columns, Floats (&sums)[T][4], Lookahead& ahead) const {
    KOG_UNROLL for (int i = 0; i < 4 * T; ++i) sums[i / 4][i % 4] = Floats{};
    for (int group = 0; group < columns / SCALED; ++group) {
      Floats unscaled[T][4] = {};
      KOG_ROLLED for (u64 step = group * (SCALED / 8); step < (group + 1) * (SCALED / 8); ++step) {
        ahead.some(step);
        Floats operands[T];
        KOG_UNROLL for (int t = 0; t < T; ++t) operands[t] = load_floats(x[t] + 8 * step);
        KOG_UNROLL for (int r = 0; r < 4; ++r)
          KOG_UNROLL for (int t = 0; t < T; ++t) unscaled[t][r] += weights[step][r] * operands[t];
      }
      KOG_UNROLL for (int t = 0; t < T; ++t)
        KOG_UNROLL for (int r = 0; r < 4; ++r) sums[t][r] += unscaled[t][r] * scales[r][group];
    }
  }
};

template <class Format>
struct WideNibbleTile {
  static constexpr int STEP = 64, MEMBERS = 3, SHORTS = 32;  // a step of the operand is so many floats' worth of shorts, then its scales
  struct Row {
    Shorts numbers[4];
    Floats scales;
  } weights[MOST_COLUMNS / 64][4];

  static KOG_DEVICE void prepare(float* x, int columns) {
    for (float* part = x; part < x + columns; part += 64) {
      float scales[8] = {};
      make_whole(part, scales);
      store_floats(part + SHORTS, in_halves(scales) * (unit_of(Format()) / 256));
    }
  }

  KOG_DEVICE void decode(Strands& w, int columns) {
    constexpr int SCALE = sizeof(typename Format::Scale);
    const Chars table = table_of(Format());
    const char* scales = w.at;
    w.at += (columns / 32 * SCALE + 3) / 4 * 4;
    for (int step = 0; step < columns / 64; ++step, w.at += 32, scales += 2 * SCALE) {
      w.prefetch();
      KOG_UNROLL for (int r = 0; r < 4; ++r) {
        const Shorts codes = read_as<Shorts>(w.at + r * w.stride), low = look_up(table, codes), high = look_up(table, codes >> 4);
        const Floats stored = load_scales(Format(), scales + r * w.stride);
        weights[step][r] = {{low << 8, high << 8, low & short(0xff00), high & short(0xff00)}, in_halves((const float*)&stored)};
      }
    }
  }

  template <int T>
  KOG_DEVICE void multiply(const float* const (&x)[T], int columns, Floats (&sums)[T][4], Lookahead& ahead) const {
    KOG_ROLLED for (int t = 0; t < T; ++t) {
      Floats own[4] = {};
      KOG_ROLLED for (u64 step = 0; step < u32(columns) / 64; ++step) {
        if (t == 0) ahead.some(step);
        const auto operand = [&](int i) { return read_as<Shorts>(x[t] + 64 * step + 8 * i); };
        KOG_UNROLL for (int r = 0; r < 4; ++r) {
          const auto pairs = [&](int i) { return multiply_pairs(weights[step][r].numbers[i], operand(i)); };
          const Ints total = (pairs(0) + pairs(1)) + (pairs(2) + pairs(3));
          own[r] += __builtin_convertvector(total, Floats) * (weights[step][r].scales * load_floats(x[t] + 64 * step + SHORTS));
        }
      }
      KOG_UNROLL for (int r = 0; r < 4; ++r) sums[t][r] = own[r];
    }
  }
};

template <class Format, int SCALED>
struct WideTile : WideNibbleTile<Format> {};
template <class Element>
struct WideTile<Element, 0> : WidePlainTile<Element, Floats> {};
template <int SCALED>
struct WideTile<fp8, SCALED> : WideFp8Tile<SCALED> {};
