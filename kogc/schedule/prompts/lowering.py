"""Decoding's graph, rewritten for a chunk of tokens. Only what reaches a cache or a state is kept.

Relays go, and so do attention's splits. A phase's matrices become one product, whose picks are not folded. A cache is
appended to, and then attended over. A sum over ranks goes through each token's owner.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate

from kogc.ir import ops
from kogc.ir.axes import SPLIT, Axes, Axis, size_of, without
from kogc.ir.builder import Builder
from kogc.ir.graph import Graph, Node
from kogc.ir.instructions import Attention, MatMul
from kogc.ir.schedule import Schedule
from kogc.ir.tiles import has_precise_products, query_terms, result_pitch
from kogc.passes.handoffs.attention import weighted
from kogc.passes.ranks import adds_up_ranks


def lowered(schedule: Schedule, keeps: bool) -> Graph:
    """`keeps` says that a drafter wants the carry."""
    return _Lowering(schedule).run(keeps)


def _unsplit(axes: Axes) -> Axes:
    return tuple(axis for axis in axes if axis.name != SPLIT)


class _Lowering:
    def __init__(self, schedule: Schedule) -> None:
        self.graph, self.target, self.builder = schedule.graph, schedule.target, Builder(schedule.graph.logits.where)
        self.new: dict[Node, Node] = {}
        self.roots: list[Node] = []
        self.precise = has_precise_products(self.target, self.graph)
        phases = schedule.decode.phases
        matmuls = (phase.matmul for phase in phases if phase.matmul)
        self.products = {dot: (number, each) for number, each in enumerate(matmuls) for dot, _ in each.dots}
        self.caches = {
            each.node: (number, each)
            for number, phase in enumerate(phases)
            for each in phase.instructions
            if isinstance(each, Attention)
        }

    def run(self, keeps: bool) -> Graph:
        builder, graph = self.builder, self.graph
        for node in (node for node in graph.nodes if not isinstance(node.op, ops.Offsets if keeps else ops.Output)):
            builder.where, builder.layer = node.where, node.layer
            if node not in self.new:
                self.new[node] = self._lowered(node, [self.new[source] for source in node.inputs])
            if node in graph.names or isinstance(node.op, ops.Dot | ops.Relay) or node in graph.stores:
                builder.names.setdefault(self.new[node], graph.name(node))
            if isinstance(node.op, ops.Store):
                self.roots.append(self.new[node])
        return builder.finish(replace(graph, logits=builder.constant(0)), self.roots)

    def _lowered(self, node: Node, inputs: list[Node]) -> Node:
        builder = self.builder
        match node.op:
            case ops.Dot():
                return self._products(*self.products[node], inputs)[node]
            case ops.Attend():
                return self._attention(*self.caches[node], inputs)
            case ops.Search():
                return self._search(self.caches[node][0], node.op, inputs)
            case ops.Relay():
                return inputs[0]
            case ops.Regroup():
                return builder.add(ops.View(node.inputs[0].axes, node.axes), inputs, node.axes)
            case ops.Combine():
                return weighted(builder, *inputs) if inputs[2:] else inputs[0]
            case ops.Reduce() if adds_up_ranks(node):
                terms = self._named("terms", ops.Terms(), inputs[0].inputs, node.axes)
                return builder.add(ops.Total(), [terms], node.axes)
            case ops.Reduce(kind, over) if over != _unsplit(over):
                over = _unsplit(over)
                return builder.add(ops.Reduce(kind, over), inputs, _unsplit(node.axes)) if over else inputs[0]
            case ops.Guess():
                return builder.add(ops.Const((0.0,)), (), (), node.dtype)
            case ops.Map("select") if not node.inputs[0].axes and (test := builder.known(inputs[0])) is not None:
                return inputs[1 if test.all() else 2]
            case ops.Store():
                return builder.store(*inputs)
        return builder.add(node.op, inputs, _unsplit(node.axes), node.dtype, fold=False)

    def _named(self, name: str, op: ops.Op, inputs: tuple[Node, ...] | list[Node], axes: Axes = ()) -> Node:
        self.builder.names.setdefault(node := self.builder.add(op, inputs, axes), name)
        return node

    def _products(self, number: int, matmul: MatMul, inputs: list[Node]) -> dict[Node, Node]:
        builder, dot, layout, (x, *route) = self.builder, matmul.dot, matmul.layout, inputs
        slots = matmul.route.axes if matmul.route else ()
        items, columns = without(dot.batch, slots), without(dot.over, slots)
        own = slots if set(slots) & set(x.axes) else ()
        alike = replace(layout, panel=layout.padded, slots=1, group=1)  # so that other products share it
        sources = [self._named("operand", ops.Operand(alike, self.precise), [x], own + items + columns)]
        if route:
            picks = builder.add(ops.View((), ()), route, slots, "int")
            builder.names[picks] = "route"
            sources.append(self._named("sorted", ops.Sorted(dot.experts), [picks]))
        fresh = [without(node.axes, dot.batch) for node, _ in matmul.dots]
        *starts, rows = accumulate(map(size_of, fresh), initial=0)
        joined = Axis("#rows", result_pitch(self.target, rows))
        name = ", ".join(self.graph.name(node) for node, _ in matmul.dots)
        op = ops.Product(number, layout, rows, size_of(items), dot.experts, size_of(slots), size_of(own))
        product = self._named(name, op, sources, (*slots, *items, joined))
        for (node, _), axes, start in zip(matmul.dots, fresh, starts, strict=True):
            result = builder.add(ops.View((joined,), axes, start), [product], slots + items + axes)
            self.new[node] = builder.reduce("sum", result, slots) if set(slots) & set(dot.over) else result
        return self.new

    def _queries(self, cache: ops.Cached, q: Node, axes: Axes) -> Node:
        op = ops.Queries(size_of(cache.key), query_terms(cache), isinstance(cache, ops.Attend))
        return self._named("queries", op, [q], axes + cache.key)

    def _append(self, phase: int, row: list[Node]) -> Node:
        self.roots.append(node := self._named("append", ops.Append(phase), row))
        return node

    def _attention(self, phase: int, attention: Attention, inputs: list[Node]) -> Node:
        builder, attend, (q, *row), picks = self.builder, attention.node.op_as(ops.Attend), inputs[:3], inputs[3:]
        heads, wraps = attend.batch + attend.query, attend.window < self.graph.context // attend.every
        rows = self._named("window", ops.Window(phase), row) if wraps else self._append(phase, row)
        joined = Axis("#attended", size_of(heads) * (size_of(attend.value) + 1))
        result = self._named("attention", ops.Flash(phase), [self._queries(attend, q, heads), rows, *picks], (joined,))
        if wraps:
            self._append(phase, row)
        if attention.weight:
            view = ops.View((joined,), heads, size_of(heads + attend.value))
            self.new[attention.weight] = builder.add(view, [result], heads)
        return builder.add(ops.View((joined,), heads + attend.value), [result], heads + attend.value)

    def _search(self, phase: int, search: ops.Search, inputs: list[Node]) -> Node:
        q, row, *others = inputs
        sources = [self._queries(search, q, search.query), self._append(phase, [row]), *others]
        return self._named("picks", ops.Picks(phase), sources)
