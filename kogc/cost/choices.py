"""The scheduler's choices, each made by comparing the cost model's times for its options."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from kogc.abi.layout import Layout, round_up
from kogc.abi.structs import WORD_BYTES
from kogc.cost.pace import Pace
from kogc.ir.axes import size_of
from kogc.ir.instructions import MOST_TERMS
from kogc.ir.ops import Attend
from kogc.ir.sizes import PASS_QUERIES
from kogc.target import Target

_LENGTHS = {1024: 0.6, 8192: 0.25, 32768: 0.15}  # of a sequence, and how much each counts
_MERGING_OPS = 3
_UNIT_ROWS = 16
_MOST_COPIED_BYTES = 128 << 20  # of one layer's caches, where copies are made only for speed


class Caches(NamedTuple):
    """So many caches in one attention, each with so many queries."""

    number: int
    queries: int
    key: int
    value: int
    row_bytes: int
    window: int
    every: int
    picks: int


class Split(NamedTuple):
    """The blocks that share each cache, and whether a relay merges their shares, or else each reader does."""

    splits: int
    relay: bool


def _relay(pace: Pace) -> float:
    return pace.handoff + pace.costs.phase_us + 3 * (pace.costs.sync_us + pace.costs.step_us)


def _attention_time(pace: Pace, caches: Caches, split: Split) -> float:
    target, tasks = pace.target, caches.number * split.splits
    reading = traffic = 0.0
    for length, weight in _LENGTHS.items():
        live = min(length // caches.every, caches.window)
        rows = min(live, round_up(-(-live // split.splits), target.attention_chunk))
        rows = -(-rows * caches.picks // live) if 0 < caches.picks < live else rows
        reading += pace.attend(caches.queries, caches.key, caches.value, caches.row_bytes, rows) * weight
        traffic += caches.number * min(live, caches.picks or live) * caches.row_bytes / pace.bandwidth * weight
    inputs = (caches.queries + 2) * caches.key
    task = (
        pace.trip + pace.poll(inputs, min(tasks, target.blocks)) + pace.small(inputs, _MERGING_OPS) * (not pace.on_gpu)
    )
    rounds = -(-tasks // target.blocks)
    time = rounds * (task + reading) + traffic * pace.on_gpu  # on a GPU, weights give way to caches
    heads = caches.number * caches.queries
    words = heads * split.splits * (caches.value + 1)
    if not split.relay:
        return time + pace.poll(words, target.blocks) + pace.small(words, _MERGING_OPS) * (split.splits > 1)
    owners = min(heads, target.blocks)
    merging = pace.poll(words // owners, owners) + pace.small(words // owners, _MERGING_OPS)
    return time + _relay(pace) + merging + pace.poll(heads * caches.value, target.blocks)


def _best_split(pace: Pace, caches: Caches, must_relay: bool) -> tuple[float, Split]:
    target = pace.target
    most = min(target.attention_splits, -(-caches.window // target.attention_chunk))
    words = caches.number * caches.queries * (caches.value + 1)
    options = [Split(splits, True) for splits in range(1, most + 1)]
    if not must_relay:
        options += [Split(n, False) for n in range(1, most + 1) if n == 1 or n * words <= target.poll_words]
    return min((_attention_time(pace, caches, split), split) for split in options)


@functools.lru_cache(maxsize=256)
def attention_plan(
    target: Target, parts: tuple[Caches, ...], queries: tuple[int, ...]
) -> tuple[int, tuple[Split, ...]]:
    """Into how many groups a cache's queries go, and each part's split. `queries` are the sizes of their axes.

    A group has a copy of the cache. There are at least enough for a block to hold a group's queries.
    """
    pace, first, counts = Pace(target), parts[0], {1}
    for position, size in enumerate(queries):
        counts |= {math.prod(queries[:position]) * n for n in range(1, size + 1) if size % n == 0}
    least = min((n for n in counts if first.queries // n * first.key <= target.attention_words), default=max(counts))
    size = sum(each.number * each.window * each.row_bytes for each in parts)
    plans = []
    served = min(target.attention_queries, PASS_QUERIES) if pace.on_gpu else 1  # for the price of one
    enough = min(n for n in counts if first.queries // n <= served)
    for groups in (n for n in counts if n == least or (least < n <= enough and n * size <= _MOST_COPIED_BYTES)):
        copies = (each._replace(number=each.number * groups, queries=each.queries // groups) for each in parts)
        times, splits = zip(*(_best_split(pace, each, least > 1) for each in copies), strict=True)
        plans.append((sum(times), groups, splits))
    return min(plans)[1:]


def deals(target: Target, attend: Attend) -> bool:
    """Whether a step's turns at an attention should be dealt over the blocks.

    They should if the shares that have rows, in the shortest of the usual sequences, would leave half of them idle.
    """
    live = min(min(_LENGTHS) // attend.every, attend.window)
    caches = size_of(attend.batch)
    return 2 * caches * min(-(-live // target.attention_chunk), attend.splits) <= target.blocks


def recomputes(target: Target, size: int, terms: int) -> bool:
    """Whether every block should poll a residual's terms and add them up for itself, or wait for their owners to."""
    pace, words = Pace(target), terms * size
    direct = pace.poll(words, target.blocks) + pace.small(size, 2 * (terms - 1))
    return words <= target.poll_words and direct < _relay(pace) + pace.poll(size, target.blocks)


def router_slices(target: Target, columns: int, rows: int) -> int:
    """In how many slices a router should add up the ranks' terms for itself; or 0, if it should wait for a relay.

    A slice's terms take one batch of polls. More slices gain nothing once they give a warp no fewer k-tiles.
    """
    pace, ranks, round_ = Pace(target), target.ranks, target.k_tile_columns * target.consumer_warps
    options = [
        slices
        for slices in range(2, min(MOST_TERMS, target.blocks, target.poll_words // rows) + 1)
        if columns % (2 * slices) == 0
        and ranks * round_up(columns // slices, 2 * pace.threads) <= target.costs.words_per_trip
    ]
    if not (slices := min(options, key=lambda each: -(-columns // (each * round_)), default=0)):
        return 0
    sliced = pace.poll(ranks * columns // slices, slices) + pace.poll(slices * (rows + 1), target.blocks)
    return slices * (sliced < _relay(pace) + pace.poll(columns, 1) + pace.poll(rows, target.blocks))


@functools.lru_cache(maxsize=1024)
def blocks_for(target: Target, layout: Layout, rows: int) -> int:
    """Fewer blocks poll less between them, but stream more each.

    That leaves less room in their rings for what follows, so it is weighed only while polls outweigh weights.
    """
    pace, words = Pace(target), layout.columns * layout.slots

    def size(blocks: int) -> int:
        return layout.substream_bytes(-(-rows // blocks)) * layout.substreams * layout.slots

    def time(blocks: int) -> float:
        streaming = size(blocks) / min(pace.block_bandwidth, pace.bandwidth / blocks)
        return pace.poll(words, min(blocks, rows)) + max(streaming, pace.multiply(layout, -(-rows // blocks)))

    options = [target.blocks]
    while options[-1] > 1 and size(options[-1]) <= WORD_BYTES * words:
        options.append(options[-1] // 2)
    return min(options, key=time)


@functools.lru_cache(maxsize=1024)
def shares_panels(target: Target, layout: Layout, rows: int) -> bool:
    """Whether picked matrices that are added up share a panel, so that one batch of polls brings all their operands.

    Several tokens then stream an expert once each. So they share only if their own passes would hold the stream up.
    """
    pace, own = Pace(target), -(-rows // target.blocks)
    passing = pace.trip + pace.poll(layout.columns, target.blocks) + pace.multiply(layout, own) / layout.slots
    return pace.on_gpu and layout.substream_bytes(rows) / pace.bandwidth < passing


@functools.lru_cache(maxsize=1024)
def blocks_with_full_tiles(target: Target, layout: Layout, rows: int) -> int:
    """The matrix units take 16 rows as quickly as fewer. So where shares are over half of that, fewer blocks serve.

    They poll less between them. Their rows must fit in a ring, or the shares' streams would take longer.
    """
    pace, size = Pace(target), layout.substream_bytes(_UNIT_ROWS) * layout.slots
    is_free = pace.multiply(layout, _UNIT_ROWS) <= pace.multiply(layout, -(-rows // target.blocks))
    if pace.on_gpu and is_free and size <= target.ring_bytes and 2 * rows > _UNIT_ROWS * target.blocks:
        return min(-(-rows // _UNIT_ROWS), target.blocks)
    return target.blocks
