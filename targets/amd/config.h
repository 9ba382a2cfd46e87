// Example values, with which an editor or a compiler can read each header alone. A kernel has its own in their place,
// from kogc/codegen/config.py.
#pragma once

#define KOG_AMD
#define KOG_GPU

namespace kog {

constexpr int RANKS = 2;
constexpr int BLOCKS = 2;
constexpr int WARP_LANES = 64;
constexpr int CONSUMER_WARPS = 8;
constexpr int PRODUCER_WARPS = 4;
constexpr int TILE_ROWS = 16;
constexpr int SUBSTREAMS = 1;
constexpr int UNIT_BYTES = 16;
constexpr int K_TILE_COLUMNS = 64;
constexpr int QUANTISED_COLUMNS = 128;
constexpr int PANEL_COLUMNS = 3072;
constexpr int SLOT_BYTES = 4096;
constexpr int PIECE_BYTES = 1024;
constexpr int FLIGHT_BYTES = 32768;
constexpr int ATTENTION_CHUNK = 64;
constexpr int ATTENTION_QUERIES = 4;
constexpr int ATTENTION_PREFETCH_BYTES = 0;
constexpr int TIMEOUT_SECONDS = 10;
constexpr int THREADS = 512;
constexpr int OPERAND_SKEW = 64;
constexpr int RESERVED_BYTES = 2176;
constexpr int SELECT_ROUNDS = 8;
constexpr int SELECT_BINS = 256;
constexpr int ARRIVAL_WORDS = 2;
constexpr int PASS_QUERIES = 16;
constexpr int SEARCHED_ROWS = 16;
constexpr int SELECTION_WORDS = 272;
constexpr int UNFOLDED_ROWS = 32;
constexpr int SHORT_OPERAND_WORDS = 4;
constexpr int POLLED_TOKENS = 4;
constexpr int SHARED_BYTES = 65408;
constexpr int RING_BYTES = 49152;
constexpr int STEP_TOKENS = 8;
constexpr int CHANNEL_WORDS = 7296;
constexpr int PEER_BUFFER_WORDS = 5392;
constexpr int ROUTES = 2;
constexpr int SPILLED_LOGITS = 0;
constexpr int SKIPS_POLLS = 0;
constexpr int VOCAB = 67;
constexpr int RANK_VOCAB = 34;
constexpr int TRACED_STEPS = 4;
constexpr int VERSIONS = 8;
constexpr int WINDOWS = 1;
constexpr int SPREAD_WINDOWS = 0;
constexpr int SAVES_AT = 13824;
constexpr int MATCHES_AT = 7264;
constexpr int DRAFTER = 0;
constexpr int DRAFT_VOCAB = 67;
constexpr int DRAFT_RANK_VOCAB = 34;
constexpr int DRAFT_OFFSETS_AT = -1;
constexpr int CARRY_AT = 0;
constexpr int CARRY_ROWS = 16;
constexpr int CARRY_WORDS = 0;
constexpr int PROMPT_WARPS = 8;
constexpr int PROMPT_SHARED_BYTES = 61568;
constexpr int PROMPT_STEPS = 30;
constexpr int PROMPT_MODEL_STEPS = 30;

struct Decode {
  static constexpr int TOKENS = 1, DRAFTS = 0;
  static constexpr int FIRST_PHASE = 0, PHASES = 22;
  static constexpr int LOCAL_BYTES = 4480, RING_BYTES = 49152;
};

struct MultiToken {
  static constexpr int TOKENS = 8, DRAFTS = 0;
  static constexpr int FIRST_PHASE = 22, PHASES = 20;
  static constexpr int LOCAL_BYTES = 16256, RING_BYTES = 49152;
};
using DraftDecode = Decode;
using DraftMultiToken = Decode;

}  // namespace kog
