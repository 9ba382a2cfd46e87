"""Which matrices `--quantize` rounds, and to what."""

from __future__ import annotations

from collections.abc import Iterable

from kogc.formats.codes import QUARTER
from kogc.formats.rounding import ROUNDED_TO
from kogc.ir import ops
from kogc.ir.graph import Graph, Node
from kogc.passes.layouts import columns_under_a_scale


def rounded_formats(graph: Graph, quantize: str) -> dict[int, str]:
    """By weight. Not routers, whose errors change which experts run; nor any that a kernel would widen again."""
    nodes = [node for module in graph.modules for node in module.nodes]
    routers = _last_dots(node for node in nodes if isinstance(node.op, ops.TopK))
    heads, (usual, of_head) = _last_dots(module.logits for module in graph.modules), ROUNDED_TO[quantize]
    dots = {node: graph.weights[node.op.weight] for node in nodes if isinstance(node.op, ops.Dot)}
    # A tensor's pieces all get one format.
    names = {weight.tensors[0]: usual for weight in dots.values()}
    names |= {weight.tensors[0]: of_head for node, weight in dots.items() if node in heads}
    for node, weight in dots.items():
        if (
            node in routers
            or weight.columns % QUARTER
            or columns_under_a_scale(node.op_as(ops.Dot), weight, usual) < QUARTER
        ):
            names.pop(weight.tensors[0], None)
    return {
        node.op_as(ops.Dot).weight: names[each.tensors[0]] for node, each in dots.items() if each.tensors[0] in names
    }


def _last_dots(ends: Iterable[Node]) -> set[Node]:
    """Among other nodes, the products that no other lies between and these."""
    seen = set(pending := list(ends))
    while pending:
        if not isinstance((node := pending.pop()).op, ops.Dot | ops.Cached):
            pending += (new := set(node.inputs) - seen)
            seen |= new
    return seen
