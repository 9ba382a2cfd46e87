"""The verifier's checks on hand-offs: each row has one writer, waits form no cycle, and no word is rewritten early.

All ranks run the same schedule, so one rank stands for each of the others. Each token has its own copy of the channels,
so one stands for all.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kogc.base.errors import ScheduleFault
from kogc.ir import ops
from kogc.ir.axes import Axes, size_of, without
from kogc.ir.graph import Node
from kogc.ir.instructions import (
    Append,
    Epilogue,
    Instruction,
    MatMul,
    Receive,
    ReceiveRows,
    Sample,
    SelectRows,
    awaited,
    polled_for,
    published,
)
from kogc.ir.phases import Phase
from kogc.ir.places import Channel, Key, Partition
from kogc.ir.schedule import Program, Schedule

Blocks = NDArray[np.intp]


def check_handoffs(schedule: Schedule) -> None:
    finder = _Events(schedule)
    events = [finder.of(program) for program in schedule.programs]
    for each in events:
        _check_order(each)
    _check_reuse(schedule, events)
    _check_widths(schedule)


def _check_widths(schedule: Schedule) -> None:
    """A 4-byte word's tag counts steps, so every step that counts must write it. Its last two bits are lost.

    Each row has a producer, and a task ends early only after an Append.
    """
    for program in schedule.programs:
        if program.sampled != schedule.decode.sampled:
            raise ScheduleFault("a stale tag: a step that does not sample writes other channels in each program")
        for phase in program.phases:
            ends_early = any(isinstance(each, Append) for each in phase.instructions)
            for instruction in phase.instructions:
                own = (
                    (
                        instruction.select,
                        instruction.arrivals,
                        *instruction.across,
                        *filter(None, [instruction.matches, instruction.saves]),
                    )
                    if isinstance(instruction, Sample)
                    else ()
                )
                others = (schedule.channels[n] for n in published(instruction) if ends_early or n.dtype != "float")
                if not all(channel.wide for channel in (*own, *others)):
                    raise ScheduleFault(f"a stale tag: `{phase.title}` needs wide words")


@dataclass(frozen=True, eq=False)
class _Event:
    """Blocks write a channel, or wait on it. Each link is some of those blocks, and the blocks that they wait for."""

    phase: int
    title: str
    name: str
    key: Key
    channel: Channel
    writes: bool
    links: tuple[tuple[Blocks, Blocks], ...]


class _Events:
    """Every hand-off in program order. Building them checks that each row has one writer, and each wait a producer."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self._owners: dict[tuple[Partition, int | None, int], Blocks] = {}
        self._links: dict[object, tuple[tuple[Blocks, Blocks], ...]] = {}
        self._sets: dict[object, Blocks] = {}
        self._written: dict[object, Blocks] = {}  # each word's writer. Equal channels share one array, and so links

    def of(self, program: Program) -> list[_Event]:
        self.events, self._writers = list[_Event](), dict[Node, Blocks]()
        self._moving = set[Node]()  # whose rows are written by whichever block has their expert's run, or their token
        for phase in program.phases:
            for instruction in phase.instructions:
                self._register(phase, instruction)
        for number, phase in enumerate(program.phases):
            for instruction in phase.instructions:
                self._add(number, phase, instruction)
        return self.events

    def _register(self, phase: Phase, instruction: Instruction) -> None:
        row_set = instruction.row_set if isinstance(instruction, Epilogue) else None
        if isinstance(instruction, Epilogue):
            self._owner_of_rows(phase, row_set, size_of(instruction.axes))
        elif isinstance(instruction, Sample):
            self._owner_of_rows(phase, 0, instruction.logits.size)
        for node in published(instruction):
            name = self.schedule.graph.name(node)
            self._moving.update([node] * phase.moves)
            if node in self._writers:
                raise ScheduleFault(f"`{name}` is written twice, the second time by `{phase.title}`")
            if node not in self.schedule.channels or self.schedule.channels[node].words != node.size:
                raise ScheduleFault(f"`{phase.title}` publishes `{name}`, which has no channel of its size")
            channel = self.schedule.channels[node]
            if channel.peer_buffer != (isinstance(node.op, ops.Exchange)):
                raise ScheduleFault(
                    f"`{name}` is in the wrong memory: all exchanges, and only those, use the peer buffer"
                )
            senders = self.schedule.target.ranks if channel.peer_buffer else 1
            if (key := (phase.partition, phase.task_axes, row_set, channel.axes, senders)) not in self._written:
                owners = self._owner_of_rows(phase, row_set, node.size // senders)
                if row_set is None:  # each item's results are spread through the channel
                    by_item = phase.task_axes + without(channel.axes, phase.task_axes)
                    order = [*map(by_item.index, channel.axes)]
                    owners = owners.reshape([axis.size for axis in by_item]).transpose(order).ravel()
                self._written[key] = np.tile(owners, senders)
            self._writers[node] = self._written[key]

    def _owner_of_rows(self, phase: Phase, row_set: int | None, size: int) -> Blocks:
        if (key := (phase.partition, row_set, size)) not in self._owners:
            owners, each = np.full(size, -1), size // size_of(phase.task_axes)
            for task in phase.partition.tasks:
                begin, count, _ = (task.item * each, each, 0) if row_set is None else task.rows[row_set]
                if (
                    not 0 <= task.block < self.schedule.target.blocks
                    or not task.item * each <= begin <= begin + count <= (task.item + 1) * each
                ):
                    raise ScheduleFault(f"`{phase.title}` has a task outside its blocks or rows")
                if (taken := np.flatnonzero(owners[begin : begin + count] >= 0)).size:
                    raise ScheduleFault(f"row {begin + taken[0]} of `{phase.title}` is written twice")
                owners[begin : begin + count] = task.block
            if owners.min() < 0:
                raise ScheduleFault(f"row {owners.argmin()} of `{phase.title}` has no producer")
            self._owners[key] = owners
        return self._owners[key]

    def _add(self, number: int, phase: Phase, instruction: Instruction) -> None:
        def event(key: Key, channel: Channel, writes: bool, *links: tuple[Blocks, Blocks]) -> None:
            name = key if isinstance(key, str) else self.schedule.graph.name(key)
            self.events.append(_Event(number, phase.title, name, key, channel, writes, links))

        nobody = np.array([], np.intp)
        for node in awaited(instruction):
            if node not in self._writers:
                raise ScheduleFault(
                    f"`{phase.title}` waits for `{self.schedule.graph.name(node)}`, which has no producer"
                )
            rows = instruction if isinstance(instruction, ReceiveRows) else None
            fixed = () if isinstance(instruction, SelectRows) else phase.task_axes
            if isinstance(instruction, Receive | ReceiveRows) and not (rows and rows.total):
                kept = next(each for each in phase.locals if isinstance(each, Node) and polled_for(each) is node)
                fixed = without(kept.axes, phase.locals[kept].axes + (rows.axes if rows else ()))
            axes = self.schedule.channels[node].axes
            if isinstance(instruction, MatMul) and instruction.terms:
                axes = axes[:1] + instruction.source.axes
            links = self._waits(phase, node, axes, fixed, rows)
            skipped = isinstance(instruction, SelectRows) or any(
                isinstance(each, Append) for each in phase.instructions
            )
            if skipped or phase.moves or node in self._moving:
                # Which blocks meet here depends on the data, so it orders nothing.
                links = ((self._blocks_of(phase.partition), nobody),)
            event(node, self.schedule.channels[node], False, *links)
        for node in published(instruction):
            event(node, self.schedule.channels[node], True, (self._distinct(self._writers[node]), nobody))
        if isinstance(instruction, Sample):
            arriving, everyone = (
                np.unique([task.block for task in phase.partition.tasks]),
                np.arange(self.schedule.target.blocks),
            )
            if len(arriving) != len(everyone):
                raise ScheduleFault("a block's arrival at the grid barrier has no producer")
            if bool(instruction.across) != (self.schedule.target.ranks > 1):
                raise ScheduleFault("a rank's arrival at the grid barrier has no producer")
            for name, channel in zip(
                ("the selection", "the ranks' selection"), (instruction.select, *instruction.across[:1]), strict=False
            ):
                event(name, channel, True, (arriving, nobody))
                event(name, channel, False, (arriving, nobody))  # greedy steps skip it, so it orders nothing
            # Among several ranks, each one's first block gathers its arrivals, and arrives for it.
            counters = arriving[:1] if instruction.across else arriving
            event("the grid barrier", instruction.arrivals, True, (arriving, nobody))
            event("the grid barrier", instruction.arrivals, False, (counters, everyone))
            if instruction.across:
                event("the ranks' barrier", instruction.across[1], True, (counters, nobody))
                event("the ranks' barrier", instruction.across[1], False, (arriving, counters))
            for name, rare in (("the lookup", instruction.matches), ("the windows' barrier", instruction.saves)):
                if rare:  # most steps skip it, so it orders nothing
                    event(name, rare, True, (arriving, nobody))
                    event(name, rare, False, (arriving, nobody))

    def _blocks_of(self, partition: Partition) -> Blocks:
        if partition not in self._sets:
            self._sets[partition] = np.unique([task.block for task in partition.tasks])
        return self._sets[partition]

    def _distinct(self, writers: Blocks) -> Blocks:
        if id(writers) not in self._sets:
            self._sets[id(writers)] = np.unique(writers)
        return self._sets[id(writers)]

    def _waits(
        self, phase: Phase, node: Node, axes: Axes, fixed: Axes, rows: ReceiveRows | None
    ) -> tuple[tuple[Blocks, Blocks], ...]:
        """`axes` count the channel's words."""
        writers = self._writers[node]
        if not set(fixed) <= set(phase.task_axes):
            raise ScheduleFault(
                f"`{phase.title}` takes a slice of `{self.schedule.graph.name(node)}` that its tasks do not fix"
            )
        if rows and axes[len(axes) - len(rows.axes) :] != rows.axes:
            raise ScheduleFault(f"`{phase.title}` takes rows that `{self.schedule.graph.name(node)}` does not have")
        if (
            key := (phase.partition, phase.task_axes, id(writers), axes, fixed, rows and rows.row_set)
        ) not in self._links:
            outer, each = (without(axes, rows.axes), size_of(rows.axes)) if rows else (axes, 1)
            readers: dict[tuple[tuple[int, ...], int, int], set[int]] = {}
            for task in phase.partition.tasks:
                place = np.unravel_index(task.item, [axis.size for axis in phase.task_axes]) if fixed else ()
                at = dict(zip(phase.task_axes, place, strict=False))
                begin, count, _ = task.rows[rows.row_set] if rows else (0, 1, 0)
                index = tuple(int(at[axis]) if axis in fixed else -1 for axis in outer)
                readers.setdefault((index, begin % each, count), set()).add(task.block)
            grid, links = writers.reshape([*(axis.size for axis in outer), each]), []
            for (index, begin, count), blocks in readers.items():
                read = grid[(*(slice(None) if i < 0 else i for i in index), slice(begin, begin + count))]
                links.append((np.array(sorted(blocks)), np.unique(read)))
            self._links[key] = tuple(links)
        return self._links[key]


def _check_order(events: list[_Event]) -> None:
    """Blocks take phases in order, and in each their tasks and tokens. So a wait must be for an earlier phase."""
    writes = {event.key: event for event in events if event.writes}
    for wait in (event for event in events if not event.writes and isinstance(event.key, Node)):
        if writes[wait.key].phase >= wait.phase:
            raise ScheduleFault(
                f"cycle: `{wait.title}` waits for `{wait.name}`, which `{writes[wait.key].title}` writes only after it"
            )


def _check_reuse(schedule: Schedule, programs: list[list[_Event]]) -> None:
    """Follow some steps with vector clocks: a writer must know that all earlier readers of its words are done.

    Those are each program's between two of decoding's, and then one that ends early.
    """
    blocks, decoding, early = schedule.target.blocks, programs[0], schedule.decode.prompt_phases
    short = [event for event in decoding if event.phase < early or event.phase == decoding[-1].phase]
    played = [*programs, decoding, short]
    for channel in {event.channel for events in programs for event in events}:
        if channel.offset + channel.span * channel.copies > (
            schedule.peer_buffer_words if channel.peer_buffer else schedule.channel_words
        ):
            raise ScheduleFault("a channel lies outside the memory set aside")
    # [b, 0, c]: the last event that b knows c to have finished. [b, 1, c]: the same for c of every other rank.
    clock = np.zeros((blocks, min(schedule.target.ranks, 2), blocks), np.min_scalar_type(sum(map(len, played))))
    sent: dict[Key, NDArray[np.unsignedinteger]] = {}
    reads: list[tuple[int, Blocks, _Event]] = []
    spans, time = np.zeros((sum(map(len, played)), 2), np.int64), 0
    pending: dict[Key, tuple[int, int]] = {}  # written, with a reader still to come
    for number, events in enumerate(played):
        pending.clear()
        last_wait = {event.key: event for event in events if not event.writes}
        for event in events:
            time += 1
            np.fill_diagonal(clock[:, 0], time)
            channel = event.channel
            begin = (
                channel.peer_buffer * schedule.channel_words + channel.offset + number % channel.copies * channel.span
            )
            end, active = begin + channel.span, np.concatenate([blocks for blocks, _ in event.links])
            if event.writes:
                reuse = f"early buffer reuse: `{event.title}` writes `{event.name}` over words that"
                if any(a < end and begin < b for a, b in pending.values()):
                    raise ScheduleFault(f"{reuse} a later phase has yet to read")
                for i in np.flatnonzero((spans[:, 0] < end) & (begin < spans[:, 1])):
                    when, readers, read = reads[i]
                    if clock[active, : 1 + channel.peer_buffer].min((0, 1))[readers].min() < when:
                        raise ScheduleFault(f"{reuse} `{read.title}` may still be reading")
                if event.key in last_wait:
                    sent[event.key], pending[event.key] = clock.copy(), (begin, end)
                continue
            for waiters, producers in event.links:
                if producers.size:
                    news = sent[event.key][producers].max((0, 1) if channel.peer_buffer else 0)
                    clock[waiters] = np.maximum(clock[waiters], news)
            spans[len(reads)] = begin, end
            reads.append((time, active, event))
            if last_wait[event.key] is event:
                del sent[event.key], pending[event.key]
