"""Replays each block's segments, which its producers follow, against the phases that its consumers run."""

from __future__ import annotations

import functools

import numpy as np
from numpy.typing import NDArray

from kogc.abi.layout import Layout, round_up
from kogc.abi.segments import Segments
from kogc.abi.structs import EARLY_END, END, OPTIONAL, PAUSE, SEGMENT, WEIGHTS
from kogc.base.errors import ScheduleFault
from kogc.ir.instructions import SignalRoute
from kogc.ir.phases import Phase
from kogc.ir.places import Partition
from kogc.ir.schedule import Program, Schedule
from kogc.target import Target

Numbers = NDArray[np.int64]


def check_streams(schedule: Schedule) -> None:
    mapped, target = schedule.streams, schedule.target
    first = mapped.bytes - mapped.segments.nbytes
    reach = mapped.segments["offset"] + mapped.segments["bytes"]
    if (
        reach + mapped.segments["stride"] * np.maximum(mapped.segments["experts"].astype(np.int64) - 1, 0) > first
    ).any():
        raise ScheduleFault("a segment reads past the packed weights")
    if any(_matmuls(program) != _matmuls(schedule.decode) for program in schedule.programs):
        raise ScheduleFault("the programs share the packed weights, but multiply by them otherwise")
    programs = schedule.programs if target.producer_warps else schedule.programs[:1]
    starts = [
        (stream.segments[i] - first) // SEGMENT.itemsize for i in range(len(programs)) for stream in mapped.streams
    ]
    edges = np.array([*starts, len(mapped.segments)])
    for number, program in enumerate(programs):
        own = edges[number * target.blocks :][: target.blocks + 1]
        segments, blocks = mapped.segments[own[0] : own[-1]], np.repeat(np.arange(target.blocks), np.diff(own))
        # Within a phase, a step's early end comes before a pause, and that before any weights.
        order = (blocks * len(program.phases) + segments["phase"]) * 4 + np.array([2, 2, 1, 0, 3])[segments["kind"]]
        if (np.diff(order) < 0).any():
            raise ScheduleFault("a block's segments are not in the order of its phases")
        _check_bytes(target, program, segments, blocks)
        _check_routes(program, segments)
        if target.producer_warps:
            _check_pauses(schedule, program, segments, blocks)


def _matmuls(program: Program) -> list[object]:
    return [(phase.partition, phase.matmul.dots, phase.matmul.layout) for phase in program.phases if phase.matmul]


def _table(target: Target, program: Program, segments: Segments, blocks: Numbers, values: Numbers) -> Numbers:
    """The sums of some segments' values, as [phase, block]."""
    size, places = len(program.phases) * target.blocks, segments["phase"].astype(np.int64) * target.blocks + blocks
    return np.bincount(places, values, size).astype(np.int64).reshape(-1, target.blocks)


def _check_bytes(target: Target, program: Program, segments: Segments, blocks: Numbers) -> None:
    """With no producer warps, a block takes one segment for each routed task, and no others."""
    amounts = segments["span"].astype(np.int64) * segments["pieces"] if target.producer_warps else 1
    found = _table(target, program, segments, blocks, amounts * (segments["kind"] <= OPTIONAL))
    for phase, produced in zip(program.phases, found, strict=True):
        if (wrong := np.flatnonzero(produced != _consumed(target, program, phase))).size:
            raise ScheduleFault(f"in `{phase.title}`, block {wrong[0]} streams other weights than it multiplies by")


def _consumed(target: Target, program: Program, phase: Phase) -> Numbers | int:
    """By each block, if no expert is left out."""
    if not (instruction := phase.matmul):
        return 0
    if not target.producer_warps:
        return np.bincount([task.block for task in phase.partition.tasks], None, target.blocks) * bool(
            instruction.route
        )
    passes = program.tokens if instruction.route else 1
    row_sets = tuple(row_set for _, row_set in instruction.dots)
    return passes * _one_pass(phase.taken, row_sets, instruction.layout, target.blocks, target.piece_bytes)


@functools.lru_cache(maxsize=256)
def _one_pass(partition: Partition, row_sets: tuple[int, ...], layout: Layout, blocks: int, piece: int) -> Numbers:
    """As `matmul` walks the ring. It skips to a whole piece after each matrix or, if they share a panel, each tile."""

    @functools.cache
    def of_task(rows: int) -> int:
        run = layout.tile_rows if layout.group > 1 else max(rows, 1)
        heights = (min(run, rows - row) for row in range(0, rows, run))
        return layout.slots * sum(round_up(layout.substream_bytes(height), piece) for height in heights)

    found = np.zeros(blocks, np.int64)
    for task in partition.tasks:
        found[task.block] += of_task(sum(task.rows[row_set].length for row_set in row_sets))
    return found


def _check_routes(program: Program, segments: Segments) -> None:
    """A segment waits for its own route or a later one, but for none that comes after it, and reads that route."""
    numbers, facts = dict[object, int](), np.zeros((len(program.phases), 5), np.int64)
    for fact, phase in zip(facts, program.phases, strict=True):
        numbers |= {
            instruction.route: instruction.number
            for instruction in phase.instructions
            if isinstance(instruction, SignalRoute)
        }
        if (instruction := phase.matmul) and instruction.route:
            size = 4 * program.tokens * instruction.route.size  # of a table's picks, which its groups follow
            start = program.experts[instruction.route].offset + size * phase.follows_runs
            fact[:] = instruction.dot.experts, numbers[instruction.route], len(numbers), start, start + size
    weights = segments[segments["kind"] <= OPTIONAL]
    experts, earliest, latest, start, end = facts[weights["phase"]].T
    routed = (earliest <= weights["routes"]) & (weights["routes"] <= latest) & (start <= weights["picks"])
    routed &= weights["picks"] + 4 * weights["pieces"] <= end
    kinds = np.where((experts > 0) & (program.tokens > 1), OPTIONAL, WEIGHTS)
    if (wrong := (weights["experts"] != experts) | (weights["kind"] != kinds) | (experts > 0) & ~routed).any():
        raise ScheduleFault(f"a segment of `{program.phases[weights['phase'][wrong][0]].title}` follows another route")


def _check_pauses(schedule: Schedule, program: Program, segments: Segments, blocks: Numbers) -> None:
    """Consumers skip to the end of a slot at each route and at the end of a step, and producers must pad just there."""
    target, kinds = schedule.target, segments["kind"]
    signals = [
        i
        for i, phase in enumerate(program.phases)
        for instruction in phase.instructions
        if isinstance(instruction, SignalRoute)
    ]
    rests = np.array([stream.rest for stream in schedule.streams.streams])
    for kind, phases, spans in (
        (PAUSE, signals, np.full(target.blocks, target.slot_bytes * (program.tokens > 1))),
        (EARLY_END, [program.prompt_phases], rests),
        (END, [len(program.phases) - 1], rests),
    ):
        own, whose = segments[kinds == kind], blocks[kinds == kind]
        everywhere = np.array_equal(whose, np.repeat(np.arange(target.blocks), len(phases)))
        if (
            not (everywhere and np.array_equal(own["phase"], np.tile(phases, target.blocks)))
            or ((own["span"] != spans[whose]) | (own["bytes"] > 0)).any()
        ):
            raise ScheduleFault("a block's stream pauses otherwise than its consumers do")
    certain = (segments["phase"] < program.prompt_phases) & (kinds != OPTIONAL) & (segments["span"] > 0)
    if not (np.bincount(blocks[certain], None, target.blocks) + rests).all():
        raise ScheduleFault("a block's step may take nothing of the ring, so its producer would never rest")
