// What the host and the kernel share. kogc/abi/structs.py reads the members and the constants from here.
#pragma once

#include "base.h"

namespace kog {

struct Fault {  // what a block gave up waiting for, or the first number that it found out of range
  u32 step;     // counted from 1; 0 while there is no fault
  u32 phase;    // with WIDE_PHASE added in a wide step
  u32 word;     // a word of `channels`, IN_PEER_BUFFER plus one of `peer_buffer`, IN_BLOCK, or a BAD_ code
};
constexpr u32 IN_BLOCK = 0xffffffff, IN_PEER_BUFFER = 0x80000000, WIDE_PHASE = 0x40000000;
constexpr u32 BAD_CACHE_ROW = 0xfffffffe, BAD_PRODUCT = 0xfffffffd, BAD_LOGIT = 0xfffffffc;

// A word that other ranks write. Its type picks the scope with which it is read.
struct Packet {
  u64 bits;
};

// Values of Launch::stop other than 0. The grid barrier carries the first; after the second, a rank may never vote
// again.
constexpr u32 HOST_STOP = 1, HOST_ABORT = 2;
constexpr u32 NO_TOKEN = 0xffffffff;

struct Launch {         // one rank's
  const char* streams;  // every block's packed matrices
  const char* tables;   // vectors and look-up tables
  char* state;
  u64* channels;
  const int* prompt;
  const int* eos;
  float* logits;  // [steps][RANK_VOCAB], or null
  u32* tokens;    // host memory, filled with NO_TOKEN, so that each token is its own flag; null but on one rank
  u32* stop;      // host memory. In the word after it, the first rank counts the wide steps that it has finished
  Fault* faults;  // host memory, one for each block
  u64 seed;
  int first_pos, prompt_length, steps, eos_count, top_k;
  u32 first_tag;  // no word of `channels` or `peer_buffer` holds this tag, or any of the next `steps`
  float temperature, top_p;
  int rank;
  // Wide steps read these first. Their ids, positions and tags are those before `prompt`, `first_pos` and `first_tag`.
  int wide_tokens;
  const Packet* peer_buffer;
  Packet* peers[16];  // every rank's peer buffer, this one's included

  // Whether a step computes logits. Those that only feed the caches end early.
  KOG_DEVICE bool scores(int step) const { return logits != nullptr || step >= prompt_length - 1; }

  KOG_DEVICE u32 number_of(const u64* word) const { return u32(word - channels); }
  KOG_DEVICE u32 number_of(const Packet* word) const { return IN_PEER_BUFFER + u32(word - peer_buffer); }
};

// One block's part of Launch::streams. kogc/abi/segments.py lays it out.
struct Stream {
  i64 offset, substream_stride;  // with no ring: where its unrouted matrices are
  u32 short_padding, padding;    // with one: what fills the last slot of a step, without logits and with them
  i64 segments;                  // the offset of its first Segment
  i64 wide_segments;             // with a ring: the same for a wide step
};

// Equal pieces that a block streams one after another. With `experts`, a route picks the expert that each comes from.
struct Segment {
  enum End : u32 { NOTHING = 0, SHORT_STEP = 1, STEP = 2 };  // what ends with it; a short step has no logits

  i64 offset, stride;  // the first expert's piece, and how far on the next one's is
  u32 bytes, span;     // of a piece, in memory and in the ring
  u32 pieces, experts;
  u32 picks, routes;  // where the pieces' experts are in shared memory, once the step has signalled this many routes
  u32 end, unused;

  static constexpr u32 ABSENT = ~0u;  // in place of an expert, a piece that a wide step leaves out

  KOG_DEVICE i64 offset_of(int expert) const {
    return offset + stride * (expert < 0 ? 0 : u32(expert) < experts ? expert : experts - 1);
  }
};

// In a trace. A phase starts where the one before it ends. Every task has a barrier, so with none the block had no
// task.
struct Record {
  i64 end;
  u32 handoffs, weights, barriers, unused;
};

}  // namespace kog
