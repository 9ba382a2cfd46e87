"""Regroups a norm, so that a matmul can apply its gains and add up its squares as the words arrive.

g * (x * s)  ->  gain(x, g) * s,  where s has fewer axes
"""

from __future__ import annotations

from collections.abc import Mapping

from kogc.ir import ops
from kogc.ir.builder import Builder, rebuild
from kogc.ir.graph import Graph, Node
from kogc.ir.instructions import Norm


def regroup_norms(graph: Graph) -> Graph:
    fixed: set[Node] = set()
    for node in graph.nodes:
        if isinstance(node.op, ops.Fixed) and fixed.issuperset(node.inputs):
            fixed.add(node)

    def remake(builder: Builder, node: Node, new: Mapping[Node, Node]) -> Node | None:
        if not _is_product(node) or not all(isinstance(user.op, ops.Dot) for user in graph.digraph[node]):
            return None
        for gain, scaled in (node.inputs, node.inputs[::-1]):
            if gain in fixed and _is_product(scaled) and len(graph.digraph[scaled]) == 1:
                x, scale = sorted(scaled.inputs, key=lambda each: -each.size)
                if x.dtype == "float" and x.axes == node.axes and scale.size < x.size and x not in fixed:
                    gained = builder.add(ops.Gain(), [new[x], new[gain]], x.axes)
                    builder.names[gained] = "gained"
                    return builder.add(ops.Map("mul"), [gained, new[scale]], node.axes)
        return None

    return rebuild(graph, remake)


def norm_in(operand: Node) -> Norm | None:
    """If it is a regrouped norm, whose scale follows from its value's squares by maps alone."""
    if not _is_product(operand) or not isinstance((gained := operand.inputs[0]).op, ops.Gain):
        return None
    (value, gain), scale = gained.inputs, operand.inputs[1]
    squares = next((node for node in made_by_maps(scale) if squared(node) is value), None)
    return Norm(value, gain, squares, scale) if squares else None


def made_by_maps(value: Node) -> list[Node]:
    """A value, and all from which maps make it, in order."""
    seen, pending = set[Node](), [value]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += node.inputs if isinstance(node.op, ops.Map) else ()
    return sorted(seen, key=lambda node: node.id)


def squared(node: Node) -> Node | None:
    """The value of whose squares this is a sum."""
    if not isinstance(node.op, ops.Reduce) or node.op.kind != "sum" or not _is_product(square := node.inputs[0]):
        return None
    return square.inputs[0] if square.inputs[0] is square.inputs[1] else None


def _is_product(node: Node) -> bool:
    return node.op == ops.Map("mul")
