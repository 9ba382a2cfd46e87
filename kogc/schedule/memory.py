"""Gives block-local buffers their offsets by liveness, and puts a barrier wherever two instructions meet in one.

What shared memory cannot hold is spilled to global memory. Only its own block touches it, so the same barriers serve.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from kogc.abi.layout import round_up
from kogc.ir.instructions import Instruction, Rejoin, Sync, is_in_first_warp
from kogc.ir.places import FRESH_ROWS, SPILLED, Key, Local
from kogc.schedule.prologue import Access

ALIGNMENT = 32
K = TypeVar("K")
# Matrix units read the first, every tile waits for the second, atomics count in the next two, and the last is a copy.
_NEVER_SPILLED = ("operand", "sums", "selection", "tally", "logits")


class Room(NamedTuple):
    """What is free: shared memory from `start` to `end`, and the spill area from `spill` on."""

    start: int
    end: int = SPILLED
    spill: int = SPILLED

    def after(self, buffers: Iterable[Local]) -> Room:
        start, spill = self.start, self.spill
        for local in buffers:
            end = round_up(local.end, 2 * ALIGNMENT)  # a CPU's widest loads are of a phase's first buffer
            start, spill = (start, max(spill, end)) if local.is_spilled else (max(start, end), spill)
        return Room(start, self.end, spill)


def allocate(lives: Mapping[K, tuple[int, int, int]], start: int = 0) -> dict[K, int]:
    """First fit for buffers given as (bytes, first use, last use)."""
    offsets: dict[K, int] = {}
    live: list[tuple[int, int, int]] = []  # begin, end, last use
    for key, (size, first, last) in sorted(lives.items(), key=lambda entry: entry[1][1]):
        live = sorted(entry for entry in live if entry[2] >= first)
        at = start
        for begin, end, _ in live:
            if at + size <= begin:
                break
            at = max(at, round_up(end, ALIGNMENT))
        offsets[key] = at
        live.append((at, at + size, last))
    return offsets


def allocate_or_spill(lives: Mapping[K, tuple[int, int, int]], room: Room, movable: Iterable[K]) -> dict[K, int]:
    """Spills the smallest buffers whose going makes the rest fit; while none does, the largest.

    Buffers of one size go together, so that all layers are treated alike.
    """
    by_size: dict[int, set[K]] = {}
    for key in movable:
        by_size.setdefault(lives[key][0], set()).add(key)

    def rest(gone: set[K]) -> dict[K, int]:
        return allocate({key: life for key, life in lives.items() if key not in gone}, room.start)

    def fits(offsets: Mapping[K, int]) -> bool:
        return all(at + lives[key][0] <= room.end for key, at in offsets.items())

    spilled = set[K]()
    while not fits(offsets := rest(spilled)) and by_size:
        enough = (size for size in sorted(by_size) if fits(rest(spilled | by_size[size])))
        spilled |= by_size.pop(next(enough, max(by_size)))
    return offsets | allocate({key: life for key, life in lives.items() if key in spilled}, room.spill)


def lay_out(
    accesses: Sequence[Access], shapes: Mapping[Key, Local], kept: Collection[Key], room: Room, lanes: int
) -> tuple[tuple[Instruction, ...], dict[Key, Local]]:
    """A phase's instructions with their barriers, and its buffers. `shapes` has each buffer at offset 0."""
    instructions: list[Instruction] = []
    # Barriers so far; what was written since the last; and of that, what the first warp alone wrote, or has even seen.
    epoch, unseen, of_warp, seen_by_warp = 0, set[Key](), set[Key](), set[Key]()
    first, last, rejoined = dict[Key, int](), dict[Key, int](), 0
    for access in accesses:
        in_warp = is_in_first_warp(access.instruction, shapes[access.writes[0]].axes if access.writes else None, lanes)
        awaits = access.reads & unseen
        if isinstance(access.instruction, Rejoin):
            rejoined = epoch = epoch + 1
            unseen = set()
        elif isinstance(access.instruction, Sync) or not awaits <= (of_warp if in_warp else set()):
            instructions.append(Sync())
            epoch, unseen = epoch + 1, set()
        elif not awaits <= seen_by_warp:
            instructions.append(Sync(in_warp=True))
            seen_by_warp |= of_warp
        if not isinstance(access.instruction, Sync):
            instructions.append(access.instruction)
        unseen.update(access.writes)
        of_warp.update(access.writes if in_warp else ())
        seen_by_warp.difference_update(access.writes)
        own = tuple(key for key in access.writes if key not in kept)
        for key in own:
            first.setdefault(key, epoch)
        last |= dict.fromkeys([*access.reads, *own], epoch)
        for key in access.scratch:
            first[key] = last[key] = epoch + 1
        if access.scratch:
            epoch, unseen = epoch + 2, set()

    # Lives are counted in barriers, so a buffer is reused only after one. What all tokens' turns use lasts through the
    # prelude, or the rest of the phase, or both.
    lasting = {key for access in accesses if access.scratch for key in access.writes}
    lives = {
        key: (shapes[key].end, -1 if born < rejoined else rejoined, rejoined - 1 if last[key] < rejoined else epoch)
        for key, born in sorted(first.items(), key=lambda entry: entry[0] != "operand")
        if shapes[key].copies > 1 or key in lasting
    }
    lives |= {key: (shapes[key].bytes, born, last[key]) for key, born in first.items() if key not in lives}
    buffers = dict[Key, Local]()
    if lives.pop(FRESH_ROWS, None):
        buffers[FRESH_ROWS] = shapes[FRESH_ROWS]._replace(offset=room.spill)
    offsets = allocate_or_spill(
        lives, room.after(buffers.values()), (key for key in lives if key not in _NEVER_SPILLED)
    )
    return tuple(instructions), buffers | {key: shapes[key]._replace(offset=at) for key, at in offsets.items()}
