"""Rewrites a weighted sum over picked matrices as one product, whose columns are those of all of them.

    sum(g * (W[e] @ x + b[e]), chosen)  ->  dot(W[e], g * x, (chosen, inputs)) + sum(g * b[e], chosen)

A row's owner then adds up all the experts, with no hand-off, and ranks exchange one vector.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from kogc.ir import ops
from kogc.ir.axes import Axes, without
from kogc.ir.builder import Builder, rebuild
from kogc.ir.graph import Graph, Node


def fold_routes(graph: Graph) -> Graph:
    if not any(isinstance(node.op, ops.Dot) and node.op.experts for node in graph.nodes):
        return graph

    def remake(builder: Builder, node: Node, new: Mapping[Node, Node]) -> Node | None:
        if not isinstance(node.op, ops.Reduce) or node.op.kind != "sum":
            return None
        folded = _fold(builder, graph, new, node.inputs[0], (), node.op.over)
        return folded if folded and folded.axes == node.axes else None

    return rebuild(graph, remake)


def _fold(
    builder: Builder,
    graph: Graph,
    new: Mapping[Node, Node],
    term: Node,
    factors: tuple[Node, ...],
    slots: Axes,
    depth: int = 8,
) -> Node | None:
    """The sum over `slots` of a term times some factors, if a picked matrix can take that sum in."""

    def weighted(node: Node) -> Node | None:
        result = new[node]
        for factor in factors:
            result = builder.map("mul", result, new[factor])
        return result if set(slots) <= set(result.axes) else None

    if len(graph.digraph[term]) > 1 or not depth:
        return None
    if isinstance(term.op, ops.Dot) and term.op.experts and term.inputs[1].axes == slots:
        dot = replace(term.op, over=slots + term.op.over, batch=without(term.op.batch, slots))
        operand = weighted(term.inputs[0])
        return operand and builder.add(dot, [operand, new[term.inputs[1]]], without(term.axes, slots))
    if term.op not in (ops.Map("mul"), ops.Map("add")) or term.inputs[0] is term.inputs[1]:
        return None
    for inner, other in (term.inputs, term.inputs[::-1]):
        if term.op == ops.Map("mul") and set(other.axes) <= set(slots):
            return _fold(builder, graph, new, inner, (*factors, other), slots, depth - 1)
        if term.op == ops.Map("add") and (folded := _fold(builder, graph, new, inner, factors, slots, depth - 1)):
            rest = weighted(other)
            return rest and builder.map("add", folded, builder.reduce("sum", rest, slots))
    return None
