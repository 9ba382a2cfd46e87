"""The instructions and work areas of the phases that own a cache: attention, and a search."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from kogc.abi.layout import round_up
from kogc.base.errors import SourceError
from kogc.ir import ops
from kogc.ir.axes import Axes, size_of
from kogc.ir.graph import Node, cache_of
from kogc.ir.instructions import Append, Attention, SelectRows, Sync
from kogc.ir.sizes import PASS_QUERIES, SEARCHED_ROWS, SELECTION_WORDS, table_elements, versions_of
from kogc.passes.ownership import Outline
from kogc.schedule.addresses import Addresses
from kogc.schedule.prologue import Access, Prologue, Root
from kogc.target import Target

_SEARCHED_CHANNELS = 32  # of a query, that each lane of a GPU's warp holds in registers


class Work(NamedTuple):
    name: str
    accesses: list[Access]
    prologue: Prologue
    areas: dict[str, int]


class CachePhases:
    def __init__(self, target: Target, addresses: Addresses, shared: Collection[Node]) -> None:
        self.target, self.addresses, self.shared = target, addresses, shared

    def work(self, phase: Outline) -> Work:
        return self._attention(phase) if isinstance(phase.nodes[0].op, ops.Attend) else self._search(phase)

    def _prologue(self, phase: Outline, roots: list[Root], with_tables: bool = True) -> Prologue:
        most = table_elements(self.target) * with_tables
        return Prologue(roots, phase.task_axes, self.addresses.split, self.shared, most_loaded=most)

    def _attention(self, phase: Outline) -> Work:
        node, target = phase.nodes[0], self.target
        attend, inputs = node.op_as(ops.Attend), node.inputs[:3]
        loops = attend.query + attend.key, attend.key, attend.key if attend.inside else attend.value
        roots = [Root(source, attend.batch + axes) for source, axes in zip(inputs, loops, strict=True)]
        prologue = self._prologue(phase, roots)
        # A spread attention makes its query and its rows in different turns, which can share no buffer.
        if set(prologue.tables).intersection(prologue.ancestry(inputs[:1]), prologue.ancestry(inputs[1:])):
            prologue = self._prologue(phase, roots, with_tables=False)
        key, value = _width(attend.key), _width(attend.value)
        instruction = self._cache(phase, key if attend.inside else key + value)
        areas = {"partials": _attention_bytes(target, size_of(attend.query), key, value)}
        accesses, reads = list[Access](), prologue.reads(inputs)
        if attend.picks:
            rows, room = self._chunks(node) * target.attention_chunk, self.addresses.room
            words = SELECTION_WORDS + -(-rows // 32)  # a bit marks each row
            held = max(1, min(attend.window, target.poll_words, (room.end - room.start) // 4 - words))
            areas |= {"picks": 4 * min(rows, attend.picks), "selection": 4 * (words + held)}
            areas["partials"] += (
                0 if target.producer_warps else instruction.chunk_bytes
            )  # a CPU gathers the rows into a chunk
            accesses += [Access(SelectRows(node.inputs[3], held), set(), ("picks", "selection")), Access(Sync())]
            reads.add("picks")
        accesses += [*prologue.prepare(inputs), Access(instruction, reads, ("partials",))]
        return Work("attention", accesses, prologue, areas)

    def _search(self, phase: Outline) -> Work:
        node, target = phase.nodes[0], self.target
        (q, row, *others), search = node.inputs, node.op_as(ops.Search)
        key = _width(search.key)
        if target.producer_warps and key > (widest := _SEARCHED_CHANNELS * target.warp_lanes):
            cause = f"`top_rows` on {target.name} scores rows up to {widest:,} wide, or half that in a `precise` cache"
            raise SourceError(node.where, f"{cause}; score a narrower cache, or use the `cpu` target")
        roots = [Root(row, search.key), Root(q, q.axes), *(Root(each, node.axes + search.query) for each in others)]
        prologue = self._prologue(phase, roots)
        accesses = [*prologue.prepare([row]), Access(Append(node), prologue.reads([row])), Access(Sync())]
        accesses += prologue.prepare([q, *others])
        accesses.append(Access(self._cache(phase, key), prologue.reads([q, *others]), ("partials",)))
        area = SEARCHED_ROWS * (2 * key + 4 * target.consumer_warps) if target.producer_warps else 4 * q.size
        return Work("search", accesses, prologue, {"partials": area})

    def _chunks(self, node: Node) -> int:
        """Of each task."""
        cache = cache_of(node)
        return -(-cache.window // (self.target.attention_chunk * cache.splits))

    def _cache(self, phase: Outline, row: int) -> Attention:
        """The instruction that reads a cache whose rows have so many elements."""
        node, chunk_bytes = phase.nodes[0], 2 * self.target.attention_chunk * row
        size, weight = self._chunks(node) * size_of(phase.task_axes) * chunk_bytes, next(iter(phase.nodes[1:]), None)
        cache, versions, offset = cache_of(node), versions_of(self.target), self.addresses.state(size)
        wraps = versions > 1 and cache.window < self.addresses.graph.context // cache.every
        saved = self.addresses.state(size_of(phase.task_axes) * versions * 2 * row) if wraps else None
        return Attention(node, weight, offset, chunk_bytes, size, saved)


def _attention_bytes(target: Target, queries: int, key: int, value: int) -> int:
    """The queries, and then on a GPU each tile's weights, or on a CPU each query's running sums."""
    if not target.producer_warps:
        return 4 * (queries * key + min(queries, target.attention_queries) * (value + 8))
    served = min(queries, target.attention_queries, PASS_QUERIES)
    return queries * (4 * round_up(key, 32) + 16) + 80 * target.consumer_warps * served


def _width(axes: Axes) -> int:
    return round_up(size_of(axes), 8)
