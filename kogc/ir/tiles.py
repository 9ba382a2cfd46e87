"""The prompt program's tiles, as the headers in prompt/ have them. Those assert that these sizes are enough."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from kogc.abi.layout import round_up
from kogc.ir import ops
from kogc.ir.axes import HALVES, size_of
from kogc.ir.graph import Graph
from kogc.target import Target

PROMPT_RESERVED_BYTES = 128  # the start of a GPU block's shared memory
TILE_PICKS, TURN_COLUMNS = 128, 64  # of a GPU's product
_WARPS = 8
_PART_BYTES, _CPU_TILE = 1536, 64  # of a CPU's terms under one scale; and its most rows, or lines, in a tile
_HELD_REGISTERS = {32: 200, 64: 128}  # of a lane, for its queries and results, by the lanes of a warp
_SCORE_REGISTERS = {32: 216, 64: 192}  # the same with its scores, and on AMD the rows that are on their way
_MARK_REGISTERS = {32: 4, 64: 0}  # for a search's picks, whose address AMD holds in scalar registers
_BOUND_REGISTERS = {32: 12, 64: 0}  # for the bounds of several tokens' lines, in a cache that skips tokens


def prompt_warps(target: Target) -> int:
    return _WARPS if target.producer_warps else 1


def workers_of(target: Target) -> int:
    return target.blocks * prompt_warps(target)


def tile_rows(target: Target) -> int:
    return _WARPS * target.warp_lanes // 2 if target.producer_warps else _CPU_TILE


def result_pitch(target: Target, rows: int) -> int:
    return round_up(rows, 8 if target.producer_warps else _CPU_TILE)


def has_precise_products(target: Target, graph: Graph) -> bool:
    """A spec with a `precise` cache needs more than 16 bits to stay within a CPU's tolerance."""
    caches = (node.op for node in graph.nodes if isinstance(node.op, ops.Attend | ops.Search))
    return not target.producer_warps and any(query_terms(cache) > 1 for cache in caches)


def operand_bytes(op: ops.Operand, rows: int) -> int:
    """Of a token, with the scales."""
    terms = op.layout.padded * (4 if op.precise else 2)
    return round_up(rows * (terms + 4 * -(-terms // _PART_BYTES)), 128)


def product_area(target: Target) -> int:
    if not target.producer_warps:
        return _PART_BYTES * (_CPU_TILE + 10) + 4 * _CPU_TILE
    return (tile_rows(target) + TILE_PICKS) * (2 * TURN_COLUMNS + _skew(target))


def query_terms(cache: ops.Cached) -> int:
    """A `precise` cache would gain nothing from a query in fp16."""
    return 2 if HALVES in cache.key else 1


def query_bytes(target: Target, op: ops.Queries, rows: int) -> int:
    return round_up(rows * (2 * op.terms * round_up(op.key, 32) if target.producer_warps else 4 * op.key), 32)


def longer_window(target: Target, cache: ops.Attend, tokens: int) -> int:
    """The rows of a ring that holds a window, and all that so many tokens add to it."""
    return round_up(cache.window + tokens // cache.every + 1, target.attention_chunk)


class FlashTile(NamedTuple):
    parts: int  # warps that share 16 lines
    rows: int  # of the cache, at a time
    lines: int
    key: int  # this and the next are one part's channels
    value: int
    row_bytes: int  # that are copied
    area: int
    buffers: int = 2  # for rows. One will do on AMD, where the next rows wait in registers, but takes another barrier


def flash_tile(target: Target, attend: ops.Attend) -> FlashTile | None:
    """The most buffers, the fewest parts, and then the most rows, that a block has room for."""
    key, value, terms, lanes = size_of(attend.key), size_of(attend.value), query_terms(attend), target.warp_lanes
    if not target.producer_warps:
        rows, channels = target.attention_chunk, round_up(key, 8) + round_up(value, 8)
        area = 4 * ((_CPU_TILE + rows) * channels + _CPU_TILE * (rows + 6))
        return FlashTile(1, rows, _CPU_TILE, key, value, 2 * channels, area)
    for buffers, parts in itertools.product((2, 1) if lanes == 64 else (2,), (1, 2, 4, 8)):
        own_key, own_value = round_up(-(-key // parts), 32), round_up(-(-value // parts), 64)
        held = (8 * terms * own_key + 16 * own_value) // lanes
        row_bytes = 2 * parts * (max(own_key, own_value) if attend.inside else own_key + own_value)
        for rows in (64, 32, 16) if held <= _HELD_REGISTERS[lanes] else ():
            area = buffers * rows * (round_up(row_bytes, 128) + _skew(target)) + (parts > 1) * _WARPS * 64 * rows
            passing = 16 * rows // lanes + (lanes == 64) * rows * row_bytes // (4 * _WARPS * lanes)
            passing += _MARK_REGISTERS[lanes] * (attend.picks > 0)
            passing += _BOUND_REGISTERS[lanes] * (attend.every > 1 and size_of(attend.query) % 16 > 0)
            if PROMPT_RESERVED_BYTES + area <= target.shared_bytes and held + passing <= _SCORE_REGISTERS[lanes]:
                return FlashTile(parts, rows, 16 * _WARPS // parts, own_key, own_value, row_bytes, area, buffers)
    return None


def _skew(target: Target) -> int:
    return target.warp_lanes // 2
