"""Regroups a norm, so that a block can apply its gains and add up its squares as the words arrive. It adds one op:

    gain        its first input times its second, which is made of tables alone

so that g * (x * s) is gain(x, g) * s, where s has fewer axes.
"""

from __future__ import annotations

from collections.abc import Mapping

from kogc.ir.builder import Builder, rebuild
from kogc.ir.graph import Graph, Node

_FIXED_OPS = ("weight", "const", "map", "view", "gather", "index", "rank")


def regroup_norms(graph: Graph) -> Graph:
    fixed: set[Node] = set()
    for node in graph.nodes:
        if node.op in _FIXED_OPS and fixed.issuperset(node.inputs):
            fixed.add(node)

    def remake(builder: Builder, node: Node, new: Mapping[Node, Node]) -> Node | None:
        if not _is_product(node) or not all(user.op == "dot" for user in graph.digraph[node]):
            return None
        for gain, scaled in (node.inputs, node.inputs[::-1]):
            if gain in fixed and _is_product(scaled) and len(graph.digraph[scaled]) == 1:
                x, scale = sorted(scaled.inputs, key=lambda each: -each.size)
                if x.dtype == "float" and x.axes == node.axes and scale.size < x.size and x not in fixed:
                    gained = builder.add("gain", [new[x], new[gain]], x.axes)
                    builder.names[gained] = "gained"
                    return builder.add("map", [gained, new[scale]], node.axes, attr="mul")
        return None

    return rebuild(graph, remake)


def _is_product(node: Node) -> bool:
    return node.op == "map" and node.attr == "mul"
