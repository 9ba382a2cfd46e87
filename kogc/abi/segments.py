"""Where a rank's packed matrices lie, and the segments by which each block finds its own. It needs only a manifest.

A product's tasks lie together, once for each expert, so a loader holds one at a time and uploads it in one copy.
With no producer warps, a block reads ahead by address, so there its unrouted matrices lie together instead.
"""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from kogc.abi.layout import Bytes, Layout, round_up
from kogc.abi.manifest import Product, Tasks, WideProduct
from kogc.abi.structs import ENDS_SHORT_STEP, ENDS_STEP, Segment, Stream
from kogc.target import Target

_PAGE, _LINE = 4096, 128
_MOST_SEGMENT_BYTES = 1 << 30
_SEGMENT_BYTES = ctypes.sizeof(Segment)
Spans = tuple[tuple[int, int], ...]  # the begin and count of a task's rows of each piece


class Batch(NamedTuple):
    """Tasks with equally many rows, whose substreams lie one after another, `stride` apart."""

    offset: int
    stride: int
    counts: tuple[int, ...]  # a task's rows of each piece
    begins: tuple[Sequence[int], ...]  # for each piece, each task's first; a range if the tasks' rows adjoin

    @staticmethod
    def of(offset: int, stride: int, tasks: Sequence[Spans]) -> Batch:
        counts, begins = tuple(count for _, count in tasks[0]), list[Sequence[int]]()
        for piece, count in enumerate(counts):
            found = [spans[piece][0] for spans in tasks]
            adjoining = range(found[0], found[0] + len(found) * max(count, 1), max(count, 1))
            begins.append(adjoining if found == list(adjoining) or not count else found)
        return Batch(offset, stride, counts, tuple(begins))


class Extent(NamedTuple):
    """A product's memory, or its first expert's. Batches count from its start."""

    offset: int
    bytes: int
    batches: tuple[Batch, ...]


@dataclass(frozen=True)
class StreamMap:
    streams: tuple[Stream, ...]
    extents: tuple[Extent, ...]
    segments: list[Segment]  # every block's, at the end of the memory
    bytes: int


def padding(span: int, end: int = 0) -> Segment:
    """It takes room in the ring, and reads nothing."""
    return Segment(span=span, pieces=1, end=end)


def segment_table(segments: Sequence[Segment]) -> Bytes:
    return np.frombuffer(bytearray().join(map(bytes, segments)), np.uint8)


def map_streams(
    target: Target,
    partitions: Sequence[Tasks],
    products: Sequence[Product],
    prompt_products: int,
    wide: Sequence[WideProduct],
    step_tokens: int,
) -> StreamMap:
    own, extents = _block_streams(target, partitions, products)
    end, walks = own[-1][0] + own[-1][1] * target.substreams, [_Walk(target) for _ in range(target.blocks)]
    arrange, routes = functools.cache(functools.partial(_arrange, partitions)), 0
    for number, product in enumerate(products):
        for walk in walks if number == prompt_products or product.routes > routes else ():
            walk.pause(number == prompt_products, product.routes > routes)
        routes = product.routes
        for walk in walks if number < len(wide) and target.producer_warps else ():
            walk.pause_wide(wide[number].routes)
        if number in extents:
            continue
        sets = tuple((piece.row_set, math.prod(piece.shape) // product.layout.columns) for piece in product.pieces)
        size, batches, tasks = arrange(product.partition, product.layout, sets)
        extents[number] = Extent(end, size, batches)
        for block, slot, offset, length, rows in tasks:
            walk, first = walks[block], len(walks[block].segments)
            walk.add(product, end + offset, size, slot, length, rows)
            if number < len(wide) and target.producer_warps:
                walk.widen(walk.segments[first:], product, wide[number], step_tokens)
        end += size * max(product.experts, 1)
    streams, segments = [], list[Segment]()
    for (offset, stride), walk in zip(own, walks, strict=True):
        walk.finish(prompt_products == len(products))
        first = end + len(segments) * _SEGMENT_BYTES
        paddings = walk.paddings[ENDS_SHORT_STEP], walk.paddings[ENDS_STEP]
        streams.append(Stream(offset, stride, *paddings, first, first + len(walk.segments) * _SEGMENT_BYTES))
        segments += walk.segments
        if wide and target.producer_warps:
            segments += [*walk.wide_segments, padding(0, ENDS_STEP)]
    in_order = tuple(extents[number] for number in range(len(products)))
    return StreamMap(tuple(streams), in_order, segments, end + len(segments) * _SEGMENT_BYTES)


def _skewed(length: int, substreams: int) -> int:
    """Substreams are read in step. Starting them at different places in a page keeps them in different cache sets."""
    return length if substreams == 1 or length < 4 * _PAGE else round_up(length, _PAGE) + _PAGE // substreams + 64


def _block_streams(
    target: Target, partitions: Sequence[Tasks], products: Sequence[Product]
) -> tuple[list[tuple[int, int]], dict[int, Extent]]:
    """Each block's offset and substream stride, and the products that lie in those streams."""
    lengths, starts = [0] * target.blocks, dict[int, list[tuple[int, int, Spans]]]()
    for number, product in enumerate(products):
        for block, rows in partitions[product.partition] if not (target.producer_warps or product.experts) else ():
            spans = tuple(rows[piece.row_set] for piece in product.pieces)
            starts.setdefault(number, []).append((block, lengths[block], spans))
            lengths[block] += product.layout.substream_bytes(sum(count for _, count in spans))
    own, end = [], 0
    for length in lengths:
        own.append((end, stride := _skewed(round_up(length, _LINE), target.substreams)))
        end += stride * target.substreams
    return own, {
        number: Extent(
            0, end, tuple(Batch.of(own[block][0] + at, own[block][1], (spans,)) for block, at, spans in tasks)
        )
        for number, tasks in starts.items()
    }


def _arrange(
    partitions: Sequence[Tasks], partition: int, layout: Layout, sets: tuple[tuple[int, int], ...]
) -> tuple[int, tuple[Batch, ...], list[tuple[int, int, int, int, int]]]:
    """One expert's bytes and batches; and each task's block, slot of the route, offset, bytes and rows.

    `sets` has each piece's row set, and its rows in one expert.
    """

    def spans_of(rows: Spans) -> Spans:
        return tuple((rows[row_set][0] % each, rows[row_set][1]) for row_set, each in sets)

    def counts(spans: Spans) -> list[int]:
        return [count for _, count in spans]

    end, batches, places = 0, [], {}
    for rows, alike in groupby(
        sorted({spans_of(rows) for _, rows in partitions[partition]}, key=lambda s: (counts(s), s)), counts
    ):
        stride = _skewed(layout.substream_bytes(sum(rows)), layout.substreams)
        batches.append(Batch.of(end, stride, members := list(alike)))
        for spans in members:
            places[spans] = end, stride * layout.substreams, sum(rows)
            end += stride * layout.substreams
    tasks = [
        (block, rows[sets[0][0]][0] // sets[0][1], *places[spans_of(rows)]) for block, rows in partitions[partition]
    ]
    return round_up(end, _LINE), tuple(batches), tasks


class _Walk:
    """One block's segments, and the bytes of the ring that they take in a step."""

    def __init__(self, target: Target) -> None:
        self.target, self.segments, self.bytes = target, list[Segment](), 0
        self.paddings = {ENDS_SHORT_STEP: 0, ENDS_STEP: 0}
        self.wide_segments, self.wide_routes = list[Segment](), 0

    def add(self, product: Product, offset: int, stride: int, slot: int, length: int, rows: int) -> None:
        layout = product.layout
        if not product.experts:
            for at in range(0, length, _MOST_SEGMENT_BYTES):
                self._append(offset + at, 0, min(length - at, _MOST_SEGMENT_BYTES), 1)
        elif layout.group == 1:
            self._append(
                offset, stride, length, layout.slots, product.experts, product.picks + 4 * slot, product.routes
            )
        else:
            for first in range(0, layout.slots, layout.group):
                routing = (
                    min(layout.group, layout.slots - first),
                    product.experts,
                    product.picks + 4 * first,
                    product.routes,
                )
                for row in range(0, rows, layout.tile_rows):
                    tile = layout.substream_bytes(min(layout.tile_rows, rows - row))
                    self._append(offset + layout.substream_bytes(row), stride, tile, *routing)

    def _append(self, offset: int, stride: int, length: int, *routing: int) -> None:
        self.segments.append(
            segment := Segment(offset, stride, length, round_up(length, self.target.piece_bytes), *routing)
        )
        self.bytes += segment.span * segment.pieces

    def widen(self, segments: Sequence[Segment], product: Product, wide: WideProduct, tokens: int) -> None:
        """A task's segments in a wide step, with a piece for each turn or token that there could be."""
        if not product.experts:
            self.wide_segments += segments
            return
        for token in range(1 if wide.union else tokens):
            for each in segments:
                slot = each.picks - product.picks
                picks = wide.picks + (slot * tokens if wide.union else 4 * token * wide.slots + slot)
                pieces = tokens if wide.union else each.pieces
                self.wide_segments.append(copy := Segment.from_buffer_copy(each))
                copy.pieces, copy.picks, copy.routes = pieces, picks, wide.routes

    def pause_wide(self, routes: int) -> None:
        """One for each new plan. The kernel works out their lengths."""
        self.wide_segments += [padding(0)] * (routes - self.wide_routes)
        self.wide_routes = routes

    def pause(self, ends_prompt: bool, route: bool) -> None:
        """A slot reaches consumers only when it is full, so it is padded wherever its producer may have to wait."""
        if not self.target.producer_warps:
            return
        if ends_prompt:
            self._end(ENDS_SHORT_STEP)
        if route and (span := -self.bytes % self.target.slot_bytes):
            self.segments.append(padding(span))
            self.bytes += span

    def finish(self, ends_prompt: bool) -> None:
        self.pause(ends_prompt, False)
        if self.target.producer_warps:
            self._end(ENDS_STEP)

    def _end(self, kind: int) -> None:
        """A step takes at least one slot, or its producer would never rest."""
        self.paddings[kind] = round_up(max(self.bytes, 1), self.target.slot_bytes) - self.bytes
        self.segments.append(padding(self.paddings[kind], kind))
