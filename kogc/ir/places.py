"""Which block has which task, and where a value lies: in a channel, or in a block's own memory."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

from kogc.ir.axes import Axes, Axis
from kogc.ir.graph import Node
from kogc.target import Target

SPILLED = 1 << 40  # a block's offsets from here on are in its spill area, which is in global memory

# A block-local buffer holds a node's value, or is one of an instruction's work areas, named by a string.
Key = Node | str
FRESH_ROWS = "fresh rows"  # always in the spill area, so that one kind of load reads them or a cache


class Rows(NamedTuple):
    """A range of a row set, which is counted flat over its axes. `base` rows of this block come before it."""

    begin: int
    length: int
    base: int = 0


class Task(NamedTuple):
    block: int
    item: int  # the flat index over the phase's task axes
    rows: tuple[Rows, ...] = ()  # one range for each row set


@dataclass(frozen=True, eq=False)
class Partition:
    """Who does what in a phase. Phases of equal shape share one."""

    tasks: tuple[Task, ...]  # in block order
    bounds: tuple[tuple[int, ...], ...] = ()  # for each row set, where each block's rows begin, then the end

    @functools.cached_property
    def longest(self) -> tuple[int, ...]:
        """For each row set, the most rows that a task has."""
        return tuple(most_rows(self, (row_set,)) for row_set in range(len(self.bounds)))

    @functools.cached_property
    def common(self) -> tuple[int, ...]:
        """For each row set, the rows that every task has, or 0 if they differ."""
        return tuple(
            most * all(task.rows[row_set].length == most for task in self.tasks)
            for row_set, most in enumerate(self.longest)
        )

    @functools.cached_property
    def is_single(self) -> bool:
        """Whether no block has more than one task."""
        return len({task.block for task in self.tasks}) == len(self.tasks)


class Channel(NamedTuple):
    """Words in global memory, each a value and a tag. Steps alternate between copies.

    One in the peer buffer, which is a memory of its own, has a part from each rank. templates/handoff.h describes the
    two widths of word.
    """

    offset: int  # in words of 4 bytes
    words: int
    axes: Axes = ()
    copies: int = 1
    peer_buffer: bool = False
    wide: bool = False

    @property
    def span(self) -> int:
        """Of a copy, in words of 4 bytes."""
        return self.words * (1 + self.wide)


class Local(NamedTuple):
    """Bytes of a block's shared memory, or of its spill area. With the token axis, copies lie one after another."""

    offset: int
    bytes: int
    axes: Axes = ()  # a value's axes, less those that the task fixes
    copies: int = 1

    @property
    def end(self) -> int:
        return self.offset + self.copies * self.bytes

    @property
    def is_spilled(self) -> bool:
        return self.offset >= SPILLED


@functools.lru_cache(maxsize=1024)
def most_rows(partition: Partition, row_sets: tuple[int, ...]) -> int:
    """That a task has of these row sets together."""
    return max(sum(task.rows[row_set].length for row_set in row_sets) for task in partition.tasks)


def has_thread_for_each_row(target: Target, partition: Partition, row_set: int) -> bool:
    return target.producer_warps > 0 and partition.longest[row_set] <= target.consumer_warps * target.warp_lanes


def own_axis(row_set: int, most: int) -> Axis:
    """Counts a task's own rows, in a buffer that holds no others."""
    return Axis(f"#own{row_set}", most)


def warp_axis(target: Target) -> Axis:
    """Counts the parts of a sum that its readers add up."""
    return Axis("#warp", target.consumer_warps)
