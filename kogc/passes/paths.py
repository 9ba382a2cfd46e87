"""Walks along a graph's edges."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from kogc.ir import ops
from kogc.ir.graph import Graph, Node


def closure(start: Iterable[Node], following: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found, pending = set[Node](), list(start)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += following(node)
    return found


def on_the_way(graph: Graph, state: Node, ends: set[Node]) -> set[Node]:
    """The small ops from a state to some nodes, both included."""
    last = max(node.id for node in ends)
    after = closure(
        [state], lambda node: (u for u in graph.digraph[node] if isinstance(u.op, ops.Small) and u.id <= last)
    )
    return closure(ends, lambda node: after.intersection(node.inputs))


def reductions_reading(graph: Graph, states: Iterable[Node]) -> set[Node]:
    """The first on each way from some states, and the small ops before them; or none, if anything else reads those."""
    ends, pending = set[Node](), list(states)
    while pending:
        node = pending.pop()
        if node is graph.logits or not isinstance(node.op, ops.Small) or isinstance(node.op, ops.TopK):
            return set()
        if node not in ends:
            ends.add(node)
            pending += graph.digraph[node] if not isinstance(node.op, ops.Reduce) else ()
    return ends
