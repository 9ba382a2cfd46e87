"""Checks what every pass takes for granted of a graph."""

from __future__ import annotations

from collections.abc import Iterator

from kogc.base.errors import ScheduleFault
from kogc.ir import ops
from kogc.ir.graph import Graph, Node


def verify_graph(graph: Graph, after: str) -> None:
    for cause in _faults(graph):
        raise ScheduleFault(f"after the pass `{after}`, {cause}")


def _faults(graph: Graph) -> Iterator[str]:
    earlier = set[Node]()
    for number, node in enumerate(graph.nodes):
        if node.id != number:
            yield f"{node} stands at place {number}"
        if not earlier.issuperset(node.inputs):
            yield f"{node} reads a value that does not come before it"
        if len({axis.name for axis in node.axes}) < len(node.axes):
            yield f"{node} has an axis twice"
        if isinstance(node.op, ops.State) and node not in graph.stores:
            yield f"the state {node} is never stored"
        earlier.add(node)
    if graph.logits not in earlier:
        yield "the logits are not in the graph"
