"""The code of the instructions that read or write a cache."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kogc.codegen.expressions import Expressions, applied
from kogc.codegen.small import SmallInstructions
from kogc.codegen.symbols import labelled
from kogc.ir import ops
from kogc.ir.axes import size_of
from kogc.ir.code import (
    Barrier,
    Binary,
    Expression,
    If,
    Leave,
    Let,
    Statement,
    Using,
    call,
    returning,
    templated,
    total,
)
from kogc.ir.graph import Node, cache_of
from kogc.ir.index import Index, Place, flatten
from kogc.ir.instructions import Attention, Instruction, SelectRows
from kogc.ir.phases import Phase
from kogc.ir.places import FRESH_ROWS

_PREFETCH = call("prefetch_cache", "b", "cache")


def cache_type(phase: Phase, instruction: Attention, **changes: int) -> Expression:
    cache = cache_of(instruction.node)
    sizes = {
        "queries": size_of(cache.query),
        "key": size_of(cache.key),
        "value": size_of(cache.value) if isinstance(cache, ops.Attend) else 0,
        "window": cache.window,
        "splits": cache.splits,
        "tasks": size_of(phase.task_axes),
        "chunk_bytes": instruction.chunk_bytes,
    }
    rare = {"every": cache.every} if cache.every > 1 else {}
    if isinstance(cache, ops.Attend) and (cache.chunked or cache.cap):
        rare = {"every": cache.every, "chunked": int(cache.chunked), "cap_bits": int(np.float32(cache.cap).view("u4"))}
    return labelled("Cache", **sizes | changes, **rare)


def formula_term(node: Node, search: ops.Search, others: Sequence[Node], scope: Expressions, at: Place) -> Expression:
    """What a row's product with query `i` adds to its score."""
    values: list[Expression] = ["product", *(scope.read(source, at, "float") for source in others)]
    for name, operands, _ in search.formula:
        values.append(scope.bind(node, applied(name, [values[i] for i in operands])))
    return returning("u32 i, float product", scope.statements, values[-1])


def sees_ahead(instruction: Instruction) -> bool:
    return isinstance(instruction, Attention) and getattr(instruction.node.op, "ahead", False)


class CacheInstructions(SmallInstructions):
    appends_only = False  # in a first round of turns, for an attention that sees ahead

    def _open_cache(self, instruction: Attention) -> list[Statement]:
        start = self.symbols.in_state("cache", instruction.cache)
        shape = Using("Share", cache_type(self.phase, instruction))
        if self.phase.spread:
            return [shape, *self._open_dealt(instruction, start), _PREFETCH]
        last = [call("horizon", "b")] * sees_ahead(instruction)
        opened = Let("const auto", "cache", call("Share", start, "task.item", self.symbols.of_token("pos"), *last))
        return [shape, opened, *[_PREFETCH] * (not cache_of(instruction.node).picks)]

    def _open_dealt(self, instruction: Attention, start: Expression) -> list[Statement]:
        saved = [] if instruction.saved is None else [self.symbols.in_state("saved", instruction.saved)]
        kind = labelled("Dealt", "Share", wraps=len(saved), ahead=int(sees_ahead(instruction)))
        opened = call("DealtShare", "b", start, "task.item", self.symbols.local(FRESH_ROWS, "u16"), *saved)
        nothing = call(templated("attend_to_nothing", "Share"), "b", *self._results(instruction))
        skip = If(Binary("cache.rows", "==", 0), (nothing, Leave("continue")))
        return [Using("DealtShare", kind), Let("auto", "cache", opened), skip]

    def _append(self, node: Node) -> list[Statement]:
        unwanted = Binary(Binary("cache.live", "<=", cache_of(node).picks), "||", Binary("cache.rows", "==", 0))
        skip = If(unwanted, (Barrier(), Leave("return" if self.one_task else "continue")))
        return [call("append_key", "b", "cache", self._element(node.inputs[1], cache_of(node).key)), skip, _PREFETCH]

    def _search(self, node: Node) -> list[Statement]:
        search, (q, _, *others) = node.op_as(ops.Search), node.inputs
        query = Let("const auto", "query", self._term(q, i=search.query, j=search.key))
        term = formula_term(node, search, others, *self._enter(self._over("i", search.query)))
        areas = self.symbols.local("partials"), self.symbols.channel(node)
        return [query, call("search", "b", "cache", *areas, "query", term)]

    def _pick(self, instruction: SelectRows) -> Statement:
        areas = self.symbols.local("selection", "u32"), self.symbols.local("picks", "int")
        function = templated("pick_rows", cache_of(instruction.search).picks, instruction.held)
        return Let(
            "const auto", "picked", call(function, "b", "cache", self.symbols.channel(instruction.search), *areas)
        )

    def _row(self, node: Node) -> list[Expression]:
        """An attention's new key and value."""
        attend, (_, key, value) = node.op_as(ops.Attend), node.inputs[:3]
        own = returning("Count", [], "0.f") if attend.inside else None
        return [self._element(key, attend.key), own or self._element(value, attend.value)]

    def _put_fresh_row(self, node: Node) -> Statement:
        return call(templated("put_fresh_row", "Share"), "b", "row", *self._row(node))

    def _results(self, instruction: Attention) -> list[Expression]:
        """The task's own words of the shares' channel, and of their weights'."""
        attend = instruction.node.op_as(ops.Attend)
        _, at = self._enter((Index(), attend.query + attend.value))
        return [
            total(self.symbols.channel(n), flatten(n.axes, at)) if n else "{}"
            for n in (instruction.node, instruction.weight)
        ]

    def _attend(self, instruction: Attention) -> Statement:
        node, attend = instruction.node, instruction.node.op_as(ops.Attend)
        if self.appends_only:
            return call("append", "b", "cache", *self._row(node))
        elements = (
            self._element(node.inputs[0], attend.query + attend.key),
            *([] if self.phase.spread else self._row(node)),
        )
        results, share = self._results(instruction), "picked" if attend.picks else "cache"
        return call("attend", "b", share, self.symbols.local("partials"), *results, *elements)
