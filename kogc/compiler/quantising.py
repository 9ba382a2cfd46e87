"""Which matrices `--quantize` rounds."""

from __future__ import annotations

from kogc.formats.codes import QUARTER
from kogc.ir import ops
from kogc.ir.graph import Graph, Node
from kogc.passes.layouts import columns_under_a_scale


def roundable(graph: Graph, stored: str) -> set[int]:
    """Not routers, whose errors change which experts run; nor any that a kernel would have to widen again."""
    dots = [node for module in graph.modules for node in module.nodes if isinstance(node.op, ops.Dot)]
    routers, kept = _routers(graph), set[str]()
    for node in dots:
        dot = node.op_as(ops.Dot)
        weight = graph.weights[dot.weight]
        if node in routers or weight.columns % QUARTER or columns_under_a_scale(dot, weight, stored) < QUARTER:
            kept.add(weight.tensors[0])  # with the tensor's other pieces
    numbers = {node.op_as(ops.Dot).weight for node in dots}
    return {number for number in numbers if graph.weights[number].tensors[0] not in kept}


def _routers(graph: Graph) -> set[Node]:
    pending = [node for module in graph.modules for node in module.nodes if isinstance(node.op, ops.TopK)]
    seen = set(pending)
    while pending:
        if not isinstance((node := pending.pop()).op, ops.Dot | ops.Cached):
            pending += (new := set(node.inputs) - seen)
            seen |= new
    return seen
