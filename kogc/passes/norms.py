"""Regroups a norm, so that a matmul can apply its gains and add up its squares as the words arrive.

g * (x * s)  ->  gain(x, g) * s,  where s has fewer axes
"""

from __future__ import annotations

from collections.abc import Mapping

from kogc.ir import ops
from kogc.ir.builder import Builder, rebuild
from kogc.ir.graph import Graph, Node

_FIXED_OPS = ops.Weight, ops.Const, ops.Map, ops.View, ops.Gather, ops.Index, ops.Rank


def regroup_norms(graph: Graph) -> Graph:
    fixed: set[Node] = set()
    for node in graph.nodes:
        if isinstance(node.op, _FIXED_OPS) and fixed.issuperset(node.inputs):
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


def _is_product(node: Node) -> bool:
    return node.op == ops.Map("mul")
