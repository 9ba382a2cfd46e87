// What the host and the kernel share. kogc/abi/structs.py mirrors it, and `compile` folders freeze it.

struct Fault {  // what a block gave up waiting for, or the first number that it found out of range
  u32 step;     // counted from 1; 0 while there is no fault
  u32 phase;    // with WIDE_PHASE added in a wide step
  u32 word;     // a word of `mail`, IN_INBOX plus one of `inbox`, IN_BLOCK, or a BAD_ code
};
constexpr u32 IN_BLOCK = ~0u, IN_INBOX = 1u << 31, WIDE_PHASE = 1u << 30;
constexpr u32 BAD_CACHE_ROW = ~1u, BAD_PRODUCT = ~2u, BAD_LOGIT = ~3u;

// A word that other ranks write. Its type picks the scope with which it is read.
struct Packet {
  u64 bits;
};

// Values of Launch::stop other than 0. The step's vote carries the first; after the second, a rank may never vote again.
constexpr u32 HOST_STOP = 1, HOST_ABORT = 2;

struct Launch {  // one rank's
  const char* streams;  // every block's packed matrices
  const char* tables;   // vectors and look-up tables
  char* state;
  u64* mail;
  const int* prompt;
  const int* eos;
  float* logits;    // [steps][RANK_VOCAB], or null
  u32* tokens;      // host memory, filled with ~0, so that each token is its own flag; null but on one rank
  u32* stop;        // host memory. In the word after it, the first rank counts the wide steps that it has finished
  Fault* faults;    // host memory, one for each block
  u64 seed;
  int first_pos, prompt_length, steps, eos_count, top_k;
  u32 first_tag;  // no word of `mail` or `inbox` holds this tag, or any of the next `steps`
  float temperature, top_p;
  int rank;
  int wide_tokens;  // that wide steps read first. Their ids, positions and tags are those before `prompt`, `first_pos` and `first_tag`
  const Packet* inbox;
  Packet* peers[16];  // every rank's inbox, this one's included

  // Whether a step computes logits. Those that only feed the caches end early.
  KOG_DEVICE bool scores(int step) const { return logits != nullptr || step >= prompt_length - 1; }

  KOG_DEVICE u32 number_of(const u64* word) const { return u32(word - mail); }
  KOG_DEVICE u32 number_of(const Packet* word) const { return IN_INBOX + u32(word - inbox); }
};

// One block's part of Launch::streams. kogc/abi/segments.py lays it out.
struct Stream {
  i64 offset, strand_stride;   // with no ring: where its unrouted matrices are
  u32 short_padding, padding;  // with one: what fills the last slot of a step, without logits and with them
  i64 segments;                // the offset of its first Segment
  i64 wide_segments;           // with a ring: the same for a wide step
};

// Equal pieces that a block streams one after another. With `experts`, a route picks the expert that each comes from.
struct Segment {
  enum End : u32 { NOTHING, SHORT_STEP, STEP };  // what ends with it; a short step is one with no logits

  i64 offset, stride;  // the first expert's piece, and how far on the next one's is
  u32 bytes, span;     // of a piece, in memory and in the ring
  u32 pieces, experts;
  u32 picks, routes;  // where the pieces' experts are in shared memory, once the step has announced this many routes
  u32 end, unused;

  static constexpr u32 ABSENT = ~0u;  // in place of an expert, a piece that a wide step leaves out

  KOG_DEVICE i64 offset_of(int expert) const { return offset + stride * (expert < 0 ? 0 : u32(expert) < experts ? expert : experts - 1); }
};

struct Rows {
  int begin, count, base;  // `base` of this block's rows come before `begin`
};

template <int ROW_SETS>
struct Task {
  u32 item;  // the flat index over the phase's pinned axes
  Rows rows[ROW_SETS];
};

// Stored formats.
struct bf16 {
  u16 bits;
};
struct f16 {
  u16 bits;
};
using f32 = float;
struct fp8 {  // E4M3
  using Scale = u32;  // a float's bits
  static constexpr int BITS = 8;
};
struct mxfp4 {  // E2M1, with a power of two for a scale
  using Scale = unsigned char;
  static constexpr int BITS = 4;
};
struct int4 {  // the code less 8
  using Scale = u16;
  static constexpr int BITS = 4;
};

KOG_DEVICE float widen(bf16 x) { return from_bits(u32(x.bits) << 16); }
KOG_DEVICE float widen(f16 x) { return half_to_float(x.bits); }
KOG_DEVICE float widen(f32 x) { return x; }

// A GPU multiplies by an activation as two 16-bit terms, high_unit * high + low. In fp16 that reaches 6.7e7, and the
// low term still holds the smallest values.
constexpr KOG_DEVICE float high_unit(bf16) { return 1; }
constexpr KOG_DEVICE float high_unit(f16) { return 1024; }

KOG_DEVICE float scale_of(fp8, u32 bits) { return from_bits(bits); }
KOG_DEVICE float scale_of(mxfp4, u32 bits) { return from_bits(bits << 23); }  // 2^-127, which is no normal float, counts as 0
KOG_DEVICE float scale_of(int4, u32 bits) { return from_bits(bits << 16); }

// See kogc/abi/layout.py, which packs by the same numbers. Only matrices that a route picks are given SLOTS.
template <class Format, int COLUMNS_, int PADDED_, int PANEL_, int STEP_, int SCALED_ = 0, int SLOTS_ = 0, int GROUP_ = 1>
struct Layout {
  using Element = Format;
  static constexpr bool ROUTED = SLOTS_ > 0;
  static constexpr int COLUMNS = COLUMNS_, PADDED = PADDED_, PANEL = PANEL_, STEP = STEP_, SCALED = SCALED_;
  static constexpr int SLOTS = ROUTED ? SLOTS_ : 1, GROUP = GROUP_;
};

// Each of a phase's TASKS has its own chunks of a cache. Chunk c of a head belongs to split c mod SPLITS.
// The last of EVERY steps adds a row.
template <int QUERIES_, int KEY_, int VALUE_, int WINDOW_, int SPLITS_, int TASKS_, int CHUNK_BYTES_, int EVERY = 1>
struct Cache {
  static constexpr int QUERIES = QUERIES_, KEY = KEY_, VALUE = VALUE_, WINDOW = WINDOW_, SPLITS = SPLITS_, CHUNK_BYTES = CHUNK_BYTES_;
  static constexpr int KEY_PADDED = (KEY + 7) / 8 * 8, VALUE_PADDED = (VALUE + 7) / 8 * 8;
  static constexpr bool INSIDE = CHUNK_BYTES == 2 * ATTENTION_CHUNK * KEY_PADDED;  // a value is the start of its key
  static constexpr bool PICKED = false;
  static constexpr u32 ROUND = ATTENTION_CHUNK * SPLITS;
  static_assert(INSIDE || CHUNK_BYTES == 2 * ATTENTION_CHUNK * (KEY_PADDED + VALUE_PADDED), "the scheduler sized it otherwise");

  char* first;
  u32 before, live;  // of all splits' rows: those before this task's first, and those written, this step's included
  int rows;          // live in this task's chunks
  int new_row;       // where this step's row goes, or -1 if there is none, or another split owns it

  KOG_DEVICE Cache(char* cache, u32 item, u32 pos) : first(cache + i64(item) * CHUNK_BYTES), before(item % SPLITS * ATTENTION_CHUNK) {
    const u32 added = (pos + 1) / EVERY, slot = pos / EVERY % WINDOW;
    live = added < WINDOW ? added : WINDOW;
    const int last = int(live % ROUND) - int(before), within = int(slot % ROUND) - int(before);
    rows = live / ROUND * ATTENTION_CHUNK + (last < 0 ? 0 : last < ATTENTION_CHUNK ? last : ATTENTION_CHUNK);
    new_row = within >= 0 && within < ATTENTION_CHUNK && (pos + 1) % EVERY == 0 ? int(slot / ROUND) * ATTENTION_CHUNK + within : -1;
  }

  KOG_DEVICE u32 row(u32 i) const { return i; }  // the ith that attention reads
  KOG_DEVICE u32 among_all(u32 row) const { return row / ATTENTION_CHUNK * ROUND + before + row % ATTENTION_CHUNK; }

  // Tasks' chunks alternate, so a short sequence touches only the start of the cache.
  KOG_DEVICE u16* keys(u32 row) const { return (u16*)(first + i64(row / ATTENTION_CHUNK) * TASKS_ * CHUNK_BYTES); }
  KOG_DEVICE u16* values(u32 row) const { return keys(row) + ATTENTION_CHUNK * KEY_PADDED; }
};
