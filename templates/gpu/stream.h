// A block's stream of weights, as its producers and its consumers each follow it.
#pragma once

#include "abi.h"
#include "config.h"
#include "scalar.h"

namespace kog {

// Counts the routes of all steps, so that it only ever grows.
KOG_DEVICE u32 route_ticket(u32 step, u32 routes) { return step * ROUTES + routes; }

// Walks a block's segments from step to step without end. Steps that give no logits end sooner.
struct StreamCursor {
  const char* streams;
  const char* shared;
  const u32* signalled;  // the last route's ticket
  const Segment *first, *next;
  Segment segment = {}, upcoming;  // the next is loaded a segment early, though compilers may still wait for it at once
  u32 piece = 0, at = 0, step = 0, short_steps;

  KOG_DEVICE StreamCursor(const Launch& launch, i64 segments, const char* shared_, const u32* signalled_)
      : streams(launch.streams),
        shared(shared_),
        signalled(signalled_),
        first((const Segment*)(launch.streams + segments)),
        next(first + 1),
        upcoming(load_uniform(first)),
        short_steps(launch.scores(0) ? 0 : launch.prompt_length - 1) {}

  // Moves on by bytes of the ring. It must be called once, if only with 0, before the others.
  KOG_DEVICE void advance(u32 bytes) {
    KOG_ROLLED for (at += bytes; at >= segment.span;) {
      at -= segment.span;
      if (++piece < segment.pieces) continue;
      step += segment.end != Segment::NOTHING;
      segment = upcoming, piece = 0;
      if (segment.end == Segment::SHORT_STEP && step >= short_steps) segment.span = 0, segment.end = Segment::NOTHING;
      if (segment.end != Segment::NOTHING) next = first;
      upcoming = load_uniform(next++);
    }
  }

  KOG_DEVICE bool routed() const { return ROUTES > 0 && segment.experts; }
  KOG_DEVICE bool route_known() const { return int(acquire_flag(signalled) - route_ticket(step, segment.routes)) >= 0; }
  // Consumers keep a route until they have used all that it picks, so it is there for as long as it is read here.
  KOG_DEVICE u32 expert() const { return load_flag((const u32*)(shared + segment.picks) + piece); }
};

// In a wide step, what is streamed depends on the routes. So a pause lasts to the end of its slot, and then for
// another.
KOG_DEVICE u32 wide_pause(u32 position) { return SLOT_BYTES + (SLOT_BYTES - position % SLOT_BYTES) % SLOT_BYTES; }

// The same for wide steps, whose plans leave out some pieces. It can pass a routed piece only once it knows the plan.
struct WideCursor : StreamCursor {
  using StreamCursor::StreamCursor;
  u32 start = 0;  // of this piece, in its slot
  bool settled = false;

  KOG_DEVICE void advance(u32 bytes) {
    at += bytes;
    if (at >= segment.span) settled = settle();
  }
  KOG_DEVICE bool route_known() { return settled || (settled = settle()); }

  static KOG_DEVICE u32 agreed(u32 value) {
    return PRODUCER_WARPS > 1 ? first_lane(value) : value;
  }  // whole waves load, or one lane

  KOG_DEVICE bool settle() {
    KOG_ROLLED for (;;) {
      if (routed() && !agreed(StreamCursor::route_known())) return false;
      const u32 span = routed() && agreed(expert()) == Segment::ABSENT ? 0 : segment.span;
      if (at < span) return true;
      at -= span, start = (start + span) % SLOT_BYTES;
      if (++piece < segment.pieces) continue;
      step += segment.end != Segment::NOTHING;
      segment = upcoming, piece = 0;
      if (segment.bytes == 0) segment.span = wide_pause(start);
      if (segment.end != Segment::NOTHING) next = first;
      upcoming = load_uniform(next++);
    }
  }
};

// Where a consumer warp is in the ring.
struct RingPosition {
  static constexpr int LARGEST_STEP = 4 * TILE_ROWS * STEP_COLUMNS;  // in bytes: fp32's
  static_assert(RING_BYTES % SLOT_BYTES == 0 && WIDE_RING_BYTES % SLOT_BYTES == 0 && WIDE_RING_BYTES <= RING_BYTES,
                "a ring is whole slots");
  static_assert(WIDE_RING_BYTES >= SLOT_BYTES + LARGEST_STEP, "too small a ring");

  const char* data;
  u32 size;  // a constant, once all is inlined
  u32 offset = 0;

  // The address `ahead` bytes on. No 16-byte unit straddles the ring's end.
  KOG_DEVICE const char* at(u32 ahead) const {
    return data + min(offset + ahead, offset + ahead - size);  // fault: ring-address
  }
  KOG_DEVICE RingPosition after(u32 bytes) const { return {data, size, offset + bytes}; }
};

}  // namespace kog
