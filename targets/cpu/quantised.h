// Quantised rows times an operand, four rows at a time. Codes are decoded in registers.

typedef short Shorts __attribute__((vector_size(32)));
typedef char Chars __attribute__((vector_size(32)));

// Rows of a tile, read in step.
struct Strands {
  const char* at;
  i64 stride;

  KOG_DEVICE void prefetch(int offset = 0) const {
    KOG_UNROLL for (int r = 0; r < 4; ++r) prefetch_near(at + r * stride + offset + FLIGHT_BYTES / STRANDS);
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

// ---- E4M3. Shifted right by one under its sign, a code is the half of 2^-8 times its value, subnormals included.

KOG_DEVICE Shorts as_halves(Shorts high_bytes) { return high_bytes >> 1 & short(0xbf80); }

KOG_DEVICE void add_halves(Floats& sum, Shorts high_bytes, const float* x) {
  const Shorts halves = as_halves(high_bytes);
  sum += load_halves(&halves) * load_floats(x);
  sum += load_halves((const char*)&halves + 16) * load_floats(x + 8);
}

KOG_DEVICE void match_order(fp8, float* x, int columns) {
  for (float* part = x; part < x + columns; part += 32) {  // even columns, then odd ones
    const Floats a = load_floats(part), b = load_floats(part + 8), c = load_floats(part + 16), d = load_floats(part + 24);
    store_floats(part, evens(a, b) * 256), store_floats(part + 8, evens(c, d) * 256);
    store_floats(part + 16, odds(a, b) * 256), store_floats(part + 24, odds(c, d) * 256);
  }
}

template <int SCALED>
__attribute__((noinline)) void stream_quantised(fp8, Strands& strands, float* x, int columns, int rows, float* products, bool add) {
  match_order(fp8(), x, columns);
  Strands w = strands;
  for (int row = 0; row < rows; row += 4) {
    const char* scales = w.at;
    for (int line = 0; line < columns / SCALED * 4; line += 64) w.prefetch(line);
    w.at += columns / SCALED * 4;
    Floats sums[4] = {};
    for (int column = 0; column < columns; column += SCALED, w.at += SCALED, scales += 4) {
      KOG_UNROLL for (int line = 0; line < SCALED; line += 64) w.prefetch(line);
      Floats unscaled[4] = {};
      KOG_ROLLED for (int i = 0; i < SCALED; i += 32)
        KOG_UNROLL for (int r = 0; r < 4; ++r) {
          const Shorts codes = read_as<Shorts>(w.at + r * w.stride + i);
          add_halves(unscaled[r], codes << 8, x + column + i), add_halves(unscaled[r], codes, x + column + i + 16);
        }
      KOG_UNROLL for (int r = 0; r < 4; ++r) sums[r] += unscaled[r] * read_as<float>(scales + r * w.stride);
    }
    add_products(sums, rows - row, products + row, add);
  }
  strands = w;
}

// ---- 4 bits. A table turns codes into whole numbers, and each group of the operand becomes 16-bit whole numbers with a
// scale of its own, which is within 2^-16 of the group's largest. One instruction then multiplies 16 pairs.

#define KOG_TWICE(...) Chars{__VA_ARGS__, __VA_ARGS__}
KOG_DEVICE Chars table_of(mxfp4) { return KOG_TWICE(0, 1, 2, 3, 4, 6, 8, 12, 0, char(-1), char(-2), char(-3), char(-4), char(-6), char(-8), char(-12)); }
KOG_DEVICE Chars table_of(int4) { return KOG_TWICE(char(-8), char(-7), char(-6), char(-5), char(-4), char(-3), char(-2), char(-1), 0, 1, 2, 3, 4, 5, 6, 7); }
KOG_DEVICE float unit_of(mxfp4) { return 0.5f; }
KOG_DEVICE float unit_of(int4) { return 1; }

#ifdef KOG_AVX2
KOG_DEVICE Shorts look_up(Chars table, Shorts codes) { return Shorts(__builtin_ia32_pshufb256(table, Chars(codes & 0x0f0f))); }
KOG_DEVICE Ints multiply_pairs(Shorts a, Shorts b) { return Ints(__builtin_ia32_pmaddwd256(a, b)); }
KOG_DEVICE Floats in_halves(const float* two) { return __builtin_ia32_permvarsf256(load_floats(two), Ints{0, 0, 0, 0, 1, 1, 1, 1}); }
#else
KOG_DEVICE Shorts look_up(Chars table, Shorts codes) {
  Chars found = Chars(codes);
  for (int i = 0; i < 32; ++i) found[i] = table[found[i] & 15];
  return Shorts(found);
}
KOG_DEVICE Ints multiply_pairs(Shorts a, Shorts b) {
  Ints sums;
  for (int i = 0; i < 8; ++i) sums[i] = a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1];
  return sums;
}
KOG_DEVICE Floats in_halves(const float* two) { return Floats{two[0], two[0], two[0], two[0], two[1], two[1], two[1], two[1]}; }
#endif

// Rewrites 64 floats as 64 shorts: for each of the four codes in 16 bits, its columns of both groups. Gives the groups' scales.
KOG_DEVICE void make_whole(float* x, float* scales) {
  short whole[64];
  for (int group = 0; group < 2; ++group) {
    const float* own = x + 32 * group;
    Floats most = {}, poison = {};  // an infinity or a NaN must reach the result
    for (int i = 0; i < 32; i += 8) most = larger(most, Floats(Words(load_floats(own + i)) & 0x7fffffffu)), poison += load_floats(own + i) * 0;
    const float largest = max(fold<Max>(most), 1e-30f), factor = 32767 / largest;
    scales[group] = largest * (1.f / 32767) + fold<Sum>(poison);
    for (int i = 0; i < 32; ++i) whole[i % 4 * 16 + group * 8 + i / 4] = short(to_bits(own[i] * factor + 12582912.f));
  }
  __builtin_memcpy(x, whole, sizeof whole);
}

template <class Format>
KOG_DEVICE Floats load_scales(Format, const char* from) {
  using Scale = typename Format::Scale;
  Words bits;
#ifdef KOG_AVX2  // g++ would widen them one at a time
  typedef u64 Pair __attribute__((vector_size(16)));
  if constexpr (sizeof(Scale) == 1) asm("vpmovzxbd %1, %0" : "=x"(bits) : "x"(Pair{read_as<u64>(from), 0}));
  else asm("vpmovzxwd %1, %0" : "=x"(bits) : "x"(read_as<Pair>(from)));
#else
  for (int i = 0; i < 8; ++i) bits[i] = read_as<Scale>(from + i * sizeof(Scale));
#endif
  return Floats(bits << (sizeof(Scale) == 1 ? 23 : 16));  // as in `scale_of`
}

template <int SCALED, class Format>
__attribute__((noinline)) void stream_quantised(Format, Strands& strands, float* x, int columns, int rows, float* products, bool add) {
  constexpr int ROOM = PANEL_COLUMNS / 32 + 16;
  const int groups = columns / 32, scale_bytes = (groups * sizeof(typename Format::Scale) + 3) / 4 * 4;
  float of_operand[ROOM] = {}, scales[4][ROOM] = {};
  for (int group = 0; group < groups; group += 2) make_whole(x + 32 * group, of_operand + group);
  for (int group = 0; group < groups; ++group) of_operand[group] *= unit_of(Format()) / 256;  // numbers are used as high bytes

  const Chars table = table_of(Format());
  Strands w = strands;
  for (int row = 0; row < rows; row += 4) {
    for (int line = 0; line < scale_bytes; line += 64) w.prefetch(line);
    for (int group = 0; group < groups; group += 8)  // what this reads past the scales is codes, and is not used
      KOG_UNROLL for (int r = 0; r < 4; ++r) {
        const Floats stored = load_scales(Format(), w.at + r * w.stride + group * sizeof(typename Format::Scale));
        store_floats(scales[r] + group, stored * load_floats(of_operand + group));
      }
    w.at += scale_bytes;
    Floats sums[4] = {};
    for (int group = 0; group < groups; group += 2, w.at += 32) {
      w.prefetch();
      const auto operand = [&](int i) { return read_as<Shorts>(x + 32 * group + 8 * i); };
      KOG_UNROLL for (int r = 0; r < 4; ++r) {
        const Shorts codes = read_as<Shorts>(w.at + r * w.stride), low = look_up(table, codes), high = look_up(table, codes >> 4);
        const Ints total = (multiply_pairs(low << 8, operand(0)) + multiply_pairs(high << 8, operand(1))) +
                           (multiply_pairs(low & short(0xff00), operand(2)) + multiply_pairs(high & short(0xff00), operand(3)));
        sums[r] += __builtin_convertvector(total, Floats) * in_halves(scales[r] + group);
      }
    }
    add_products(sums, rows - row, products + row, add);
  }
  strands = w;
}
