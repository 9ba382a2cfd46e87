// A block's consumer warps, and what they do together.
#pragma once

#include "ring.h"
#include "step.h"

namespace kog {

// The start of shared memory. The scheduler's buffers follow it, and the ring comes last.
struct Reserved {
  RingState ring;
  u64 by_warp[2][CONSUMER_WARPS];
  CurrentStep current;
  u32 stop, signalled;
  Fault rejection, fault;
#ifdef KOG_TRACED
  Tracer tracer;  // the watchdog finds it after the fault
#endif
  u32 ranges_begun, halted;
  Quad zeros[25];  // the operand of lanes that must add nothing
};
static_assert(sizeof(Reserved) <= RESERVED_BYTES, "the scheduler set aside too little");

template <class Move>
KOG_DEVICE u32 moved(u32 x, Move move) {
  return move(x);
}
template <class Move>
KOG_DEVICE float moved(float x, Move move) {
  return from_bits(move(to_bits(x)));
}
template <class Move>
KOG_DEVICE u64 moved(u64 x, Move move) {
  return u64(move(u32(x >> 32))) << 32 | move(u32(x));
}

// Combines each aligned group of LANES lanes, in all of them.
template <class Op, int LANES, class T>
KOG_DEVICE T across_lanes(T x) {
  if constexpr (LANES > 1) {
    x = across_lanes<Op, LANES / 2>(x);
    x = Op::apply(x, moved(x, [](u32 bits) { return other_half<LANES / 2>(bits); }));
  }
  return x;
}

// Combines the lanes that have the same place in their groups of LANES.
template <class Op, int LANES>
KOG_DEVICE float across_groups(float x) {
  if constexpr (LANES < WARP_LANES)
    x = across_groups<Op, 2 * LANES>(Op::apply(x, from_bits(lane_xor<LANES>(to_bits(x)))));
  return x;
}

struct Block : Watchdog {
  const Launch& arguments;
  Launch launch;
  char* shared;
  Ring ring;
  ConsumerBarrier barrier;
  u32 thread = thread_index(), index;
  u32 token = 0;  // whose turn it is, among the step's
  u32 tag = 0;
  u32 turn = 0;  // which half of `by_warp` is next

  KOG_DEVICE Block(const Launch& launch_, char* shared_, u32 index_, u32 ring_start, u32 ring_bytes)
      : Watchdog{&((Reserved*)shared_)->fault},
        arguments(launch_),
        launch(launch_),
        shared(shared_),
        ring(reserved().ring, shared + ring_start, ring_bytes),
        barrier(reserved().ring),
        index(index_) {}

  KOG_DEVICE u32 lane() const { return thread % WARP_LANES; }
  KOG_DEVICE u32 warp() const { return first_lane(thread / WARP_LANES); }
  template <class T>
  KOG_DEVICE T* local(i64 offset) const {
    return (T*)(shared + u32(offset));
  }
  KOG_DEVICE Reserved& reserved() const { return *local<Reserved>(0); }
  KOG_DEVICE CurrentStep& current() const { return reserved().current; }
  // Loaded where they are used. Held through a phase, eight would take a sixth of CDNA's scalar registers.
  KOG_DEVICE Packet* const* peers() const { return reread(arguments).peers; }
  KOG_DEVICE void sync() {
    barrier.sync();  // fault: barrier
#ifdef KOG_TRACED
    tracer().pass_barrier(thread);
#endif
  }

  // Combines a value from every thread, in all of them. One barrier is enough: a warp comes back to this half of
  // the buffer only after another barrier, which every reader has then passed.
  template <class Op, class T>
  KOG_DEVICE T all(T value) {
    static_assert((CONSUMER_WARPS & (CONSUMER_WARPS - 1)) == 0, "lanes combine the warps' results in pairs");
    T* by_warp = (T*)reserved().by_warp[turn ^= 1];
    value = across_lanes<Op, WARP_LANES>(value);
    if (lane() == 0) by_warp[thread / WARP_LANES] = value;
    sync();
    // Taking one lane's copy tells the compiler that what follows from it, the token loop included, is uniform.
    return moved(across_lanes<Op, CONSUMER_WARPS>(by_warp[thread % CONSUMER_WARPS]),
                 [](u32 bits) { return first_lane(bits); });
  }

  // What the compiler knows to be constant it lifts out of the token loop, for all phases at once, and then spills.
  // What only vector instructions use is kept out of CDNA's scalar registers, which are the scarcer.
  KOG_DEVICE void afresh() {
    launch = reread(arguments), thread = opaque(thread) % THREADS, index = opaque_uniform(index);
    step = opaque_uniform(step), tag = opaque(launch.first_tag + step);
  }
  KOG_DEVICE void begin_step(int step_) {
    step = step_, afresh();
    if (index == 0 && thread == 0 && launch.rank == 0 && load_host(launch.stop)) store_flag(&reserved().stop, 1);
  }
  KOG_DEVICE void begin_phase(int phase_) { afresh(), phase = opaque(phase_), token = 0, turn = opaque(turn); }
  KOG_DEVICE u32 begin_token(u32 token_) { return afresh(), token = token_; }
  // These are the ring's own values again, but as constants.
  KOG_DEVICE void use_ring(u32 start, u32 bytes) { ring.data = shared + start, ring.size = bytes; }

  // The experts are in shared memory, and have been through a barrier. The stream has a pause here.
  KOG_DEVICE void signal_route(u32 routes) {
    if (thread == 0) release_flag(&reserved().signalled, route_ticket(step, routes));
    ring.skip(rest_of_slot(ring.offset), *this);
  }
  // Before a dispatch table is written over the last, whose absent experts a producer may still be passing. This
  // pause is a slot longer, and producers have left that table behind once the slot has landed.
  KOG_DEVICE void await_pause() {
    ring.skip(rest_of_slot(ring.offset) + SLOT_BYTES - UNIT_BYTES, *this, UNIT_BYTES), ring.skip(UNIT_BYTES, *this);
  }
  KOG_DEVICE void pass_experts() {}  // the producers follow the segments
  KOG_DEVICE void end_stream(const Stream& stream) { ring.skip(rest_of_slot(ring.offset) + u32(stream.rest), *this); }

  // For a number out of range. Unlike a time-out, it lets the step run as usual, up to the grid barrier.
  KOG_DEVICE void reject(u32 code) const {
    Fault& first = reserved().rejection;
    if (!load_flag(&first.step))
      store_flag(&first.phase, phase), store_flag(&first.word, code), store_flag(&first.step, step + 1);
  }
  KOG_DEVICE bool wants_stop() const {
    return load_flag(&reserved().stop) | load_flag(&reserved().rejection.step) | failed();
  }
  KOG_DEVICE void deliver(u32* slot, int chosen) { store_host(slot, chosen); }
  KOG_DEVICE bool keep_waiting(Patience& patience, const u64* word) { return allows(patience, launch.number_of(word)); }
  KOG_DEVICE bool keep_waiting(Patience& patience, const Packet* word) {
    return allows(patience, launch.number_of(word), launch.stop);
  }
};

// Calls body(i, j) for each i * INNER + j < count.
template <int INNER, class Body>
KOG_DEVICE void each(Block& b, u32 count, Body body) {
  for (u32 flat = b.thread; flat < count; flat += THREADS) body(flat / INNER, flat % INNER);
}

template <class Op, class Term>
KOG_DEVICE float reduce(Block& b, u32 count, Term term) {
  float own = Op::identity();
  for (u32 i = b.thread; i < count; i += THREADS) own = Op::apply(own, float(term(i)));
  return b.all<Op>(own);
}

// As many lanes to a result as the block can spare, but no more than it has terms.
constexpr KOG_DEVICE int lanes_for(int results, int count) {
  int lanes = 1;
  while (lanes < WARP_LANES && lanes < count && 2 * lanes * results <= THREADS) lanes *= 2;
  return lanes;
}

template <class Op, int RESULTS, int COUNT, class Term>
KOG_DEVICE void reduce_each(Block& b, float* results, Term term) {
  constexpr int LANES = lanes_for(RESULTS, COUNT);
  for (u32 first = 0; first < RESULTS; first += THREADS / LANES) {
    const u32 i = first + b.thread / LANES;
    float own = Op::identity();
    if (i < RESULTS)
      for (u32 j = b.thread % LANES; j < COUNT; j += LANES) own = Op::apply(own, float(term(i, j)));
    own = across_lanes<Op, LANES>(own);
    if (i < RESULTS && b.thread % LANES == 0) results[i] = own;
  }
}

// For each i < RESULTS, the j < COUNT with the K largest term(i, j), best first. Lanes of one warp take an i. Each
// round finds the best that is worse than the last, so nothing is struck out, and no register is indexed at run time.
template <int RESULTS, int COUNT, int K, class Term>
KOG_DEVICE void find_top_k(Block& b, int* results, Term term) {
  constexpr int LANES = lanes_for(RESULTS, COUNT), EACH = (COUNT + LANES - 1) / LANES, HELD = EACH <= 16 ? EACH : 0;
  KOG_ROLLED for (u32 first = b.warp() * (WARP_LANES / LANES); first < RESULTS; first += THREADS / LANES) {
    const u32 i = first + b.lane() / LANES;
    const auto column = [&](u32 e) { return min(b.thread % LANES + e * LANES, COUNT - 1u); };
    const auto key = [&](u32 e) { return key_of(term(min(i, RESULTS - 1u), column(e))); };
    u32 keys[HELD + 1];
    KOG_UNROLL for (int e = 0; e < HELD; ++e) keys[e] = key(e);
    u64 last = ~u64(0);
    KOG_ROLLED for (int k = 0; k < K; ++k) {
      u64 best = 0;
      const auto consider = [&](u32 e, u32 found) {
        const u64 entry = u64(found) << 32 | ~column(e);
        best = entry < last ? max(best, entry) : best;
      };
      KOG_UNROLL for (int e = 0; e < HELD; ++e) consider(e, keys[e]);
      KOG_ROLLED for (int e = HELD; e < EACH; ++e) consider(e, key(e));
      last = across_lanes<Max, LANES>(best);
      if (i < RESULTS && b.thread % LANES == 0) results[i * K + k] = int(~u32(last));
    }
  }
}

}  // namespace kog
