// A block's stream of weights, as its producers and its consumers each follow it.
#pragma once

#include "abi.h"
#include "config.h"
#include "scalar.h"

namespace kog {

// Counts the routes of all steps, so that it only ever grows.
KOG_DEVICE u32 route_ticket(u32 step, u32 routes) { return step * ROUTES + routes; }

// A slot reaches consumers only when it is full, so the stream is padded wherever its producer may have to wait.
KOG_DEVICE u32 rest_of_slot(u32 position) { return (SLOT_BYTES - position % SLOT_BYTES) % SLOT_BYTES; }

// Walks a block's segments from step to step without end. It passes a routed piece only once it knows the route.
struct StreamCursor {
  const char* streams;
  const char* shared;
  const u32* signalled;  // the last route's ticket
  const Segment *first, *next;
  Segment segment = {}, upcoming;  // the next is loaded a segment early, though compilers may still wait for it at once
  u32 piece = 0, at = 0;
  u32 start = 0;  // of this piece, in its slot
  u32 step, last_kind;
  bool settled = false;

  KOG_DEVICE StreamCursor(const char* streams_, i64 segments, const char* shared_, const u32* signalled_, u32 step_,
                          bool samples)
      : streams(streams_),
        shared(shared_),
        signalled(signalled_),
        first((const Segment*)(streams + segments)),
        next(first + 1),
        upcoming(load_uniform(first)),
        step(step_),
        last_kind(samples ? Segment::END : Segment::EARLY_END) {}

  // Moves on by bytes of the ring. It must be called once, if only with 0, before the others.
  KOG_DEVICE void advance(u32 bytes) {
    at += bytes;
    if (at >= segment.span) settled = settle();
  }

  KOG_DEVICE bool routed() const { return ROUTES > 0 && segment.experts; }
  KOG_DEVICE bool route_known() { return settled || (settled = settle()); }
  // Consumers keep a route until they have used all that it picks, so it is there for as long as it is read here.
  KOG_DEVICE u32 expert() const { return load_flag((const u32*)(shared + segment.picks) + piece); }

#ifdef KOG_SM90
  static KOG_DEVICE u32 agreed(u32 value) { return value; }  // one lane loads
#else
  static KOG_DEVICE u32 agreed(u32 value) { return first_lane(value); }  // whole warps load
#endif

  // Finds the piece in which `at` lies. False if a route on the way is not known yet.
  KOG_DEVICE bool settle() {
    KOG_ROLLED for (;;) {
      u32 span = segment.span;
      if (routed()) {
        if (int(agreed(acquire_flag(signalled)) - route_ticket(step, segment.routes)) < 0) return false;
        if (segment.kind == Segment::OPTIONAL && agreed(expert()) == Segment::ABSENT) span = 0;
      }
      if (at < span) return true;
      at -= span, start = (start + span) % SLOT_BYTES;
      if (++piece < segment.pieces) continue;
      step += segment.kind == last_kind;
      segment = upcoming, piece = 0;
      if (segment.kind == Segment::PAUSE || segment.kind == last_kind)
        segment.span += rest_of_slot(start);
      else if (segment.kind == Segment::EARLY_END)
        segment.span = 0;
      if (segment.kind == last_kind) next = first;
      upcoming = load_uniform(next++);
    }
  }
};

// Where a consumer warp is in the ring.
struct RingPosition {
  static_assert(RING_BYTES % SLOT_BYTES == 0, "a ring is whole slots");

  const char* data;
  u32 size;  // a constant, once all is inlined
  u32 offset = 0;

  // Of the byte `ahead` bytes on. No 16-byte unit straddles the ring's end.
  KOG_DEVICE u32 place(u32 ahead) const {
    return min(offset + ahead, offset + ahead - size);  // fault: ring-address
  }
  KOG_DEVICE const char* at(u32 ahead) const { return data + place(ahead); }
  // By at most so many bytes, which is a constant.
  KOG_DEVICE void advance(u32 bytes, u32 most) { offset = most <= size ? place(bytes) : (offset + bytes) % size; }
  KOG_DEVICE RingPosition after(u32 bytes) const { return {data, size, offset + bytes}; }
};

}  // namespace kog
