"""Assigns a phase's work to blocks."""

from __future__ import annotations

import functools
import math
from bisect import bisect_left, bisect_right
from itertools import accumulate, pairwise

from kogc.ir.places import Partition, Rows, Task

_GROUP_SIZE = 8  # from here on, a group one block short is within about a tenth of the others


@functools.lru_cache(maxsize=1024)
def partition_rows(
    blocks: int, items: int, row_sets: tuple[tuple[int, int], ...], whole_items: bool = False
) -> Partition:
    """Contiguous rows for each block. A row set is (rows in each item, matrices that share those rows).

    Where blocks are plentiful each item gets a group of its own, so that no block prepares two operands.
    """
    groups = items if not whole_items and (blocks >= _GROUP_SIZE * items or blocks % items == 0) else 1
    load, bounds = [0] * blocks, list[tuple[int, ...]]([()] * len(row_sets))
    # Rows that several matrices share go first, so that single ones can even out what they leave.
    for index, (rows, matrices) in sorted(enumerate(row_sets), key=lambda entry: -entry[1][1]):
        counts: list[int] = []
        grain = rows if whole_items else 1
        for group in range(groups):
            members = load[group * blocks // groups : (group + 1) * blocks // groups]
            counts += [grain * count for count in _level(members, rows * items // groups // grain, grain * matrices)]
        if whole_items and blocks >= items:  # the last of each group, which the rows of a short matrix leave idle
            ends = {(item + 1) * blocks // items - 1 for item in range(items)}
            counts = [rows * (block in ends) for block in range(blocks)]
        load = [before + count * matrices for before, count in zip(load, counts, strict=True)]
        bounds[index] = (0, *accumulate(counts))

    tasks = []
    for block in range(blocks):
        spans = [(edges[block], edges[block + 1], rows) for edges, (rows, _) in zip(bounds, row_sets, strict=True)]
        touched = {item for begin, end, rows in spans if begin < end for item in range(begin // rows, -(-end // rows))}
        tasks += [Task(block, item, tuple(_within(item, *span) for span in spans)) for item in sorted(touched)]
    return Partition(tuple(tasks), tuple(bounds))


@functools.lru_cache(maxsize=1024)
def spread(partition: Partition, blocks: int) -> Partition:
    """A partition for a smaller grid, on blocks that are evenly spaced in this one."""
    if (used := len(partition.bounds[0]) - 1) == blocks:
        return partition
    places = [block * blocks // used for block in range(used)]
    bounds = tuple(
        tuple(edges[bisect_left(places, block)] for block in range(blocks + 1)) for edges in partition.bounds
    )
    return Partition(tuple(task._replace(block=places[task.block]) for task in partition.tasks), bounds)


def _level(loads: list[int], units: int, cost: int) -> list[int]:
    """How many units each gets, if every unit goes to the least loaded."""
    level = bisect_right(range(min(loads) + cost * units), units, key=lambda top: sum(_below(loads, top, cost))) - 1
    counts = _below(loads, level, cost)
    for member in sorted(range(len(loads)), key=lambda i: loads[i] + cost * counts[i])[: units - sum(counts)]:
        counts[member] += 1
    return counts


def _below(loads: list[int], level: int, cost: int) -> list[int]:
    return [max(level - load, 0) // cost for load in loads]


def _within(item: int, begin: int, end: int, rows: int) -> Rows:
    first, last = max(begin, item * rows), min(end, (item + 1) * rows)
    return Rows(first, last - first, first - begin) if first < last else Rows(item * rows, 0)


@functools.lru_cache(maxsize=1024)
def partition_chunks(blocks: int, items: int, rows: int, task_rows: int) -> Partition:
    """Contiguous rows for each block, with every item cut alike, since any expert may be picked for any of them.

    `task_rows` is what a task costs beyond its rows.
    """

    def cost(chunks: int) -> int:
        return -(-items * chunks // blocks) * (-(-rows // chunks) + task_rows)

    chunks = min((min(rows, each) for each in (max(1, blocks // items), blocks // math.gcd(blocks, items))), key=cost)
    tasks, counts = [], [0] * blocks
    for number in range(items * chunks):
        block, (item, chunk) = number * blocks // (items * chunks), divmod(number, chunks)
        begin, end = (edge * (rows // chunks) + min(edge, rows % chunks) for edge in (chunk, chunk + 1))
        tasks.append(Task(block, item, (Rows(item * rows + begin, end - begin, counts[block]),)))
        counts[block] += end - begin
    return Partition(tuple(tasks), ((0, *accumulate(counts)),))


@functools.lru_cache(maxsize=1024)
def partition_items(blocks: int, items: int, shift: int = 0) -> Partition:
    """Whole items, spread evenly. Phases that could run side by side are shifted, so as to use other blocks."""
    shift = min(shift, blocks - 1 - (items - 1) * blocks // items)
    return Partition(tuple(Task(item * blocks // items + shift, item) for item in range(items)))


@functools.lru_cache(maxsize=1024)
def partition_owners(bounds: tuple[int, ...]) -> Partition:
    """One task for every block, even one with no rows, over the rows that it already has."""
    ranges = enumerate(pairwise(bounds))
    return Partition(tuple(Task(block, 0, (Rows(begin, end - begin),)) for block, (begin, end) in ranges), (bounds,))
