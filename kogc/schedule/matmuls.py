"""A phase's matmul: where its operand comes from, and its work areas."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from kogc.abi.layout import Layout, round_up
from kogc.ir import ops
from kogc.ir.axes import Axes
from kogc.ir.graph import Node
from kogc.ir.phases import (
    UNFOLDED_ROWS,
    Key,
    Local,
    MatMul,
    Norm,
    is_long_reduction,
    operand_copies,
    operand_skew,
    warp_axis,
)
from kogc.passes.ownership import Outline
from kogc.target import Target


def matmul_of(phase: Outline, layout: Layout, split: Mapping[Node, Axes], shared: Collection[Node]) -> MatMul:
    first, dots = phase.nodes[0], tuple((node, phase.row_sets.index(node.axes)) for node in phase.nodes)
    operand, dot = first.inputs[0], first.op_as(ops.Dot)
    norm = _norm_of(operand, dot, phase.task_axes, split) if layout.slots == 1 else None
    source = norm.value if norm else operand
    return MatMul(operand, dots, layout, source not in shared and _arrives_whole(source, dot, split), norm)


def _arrives_whole(source: Node, dot: ops.Dot, split: Mapping[Node, Axes]) -> bool:
    """Whether a task's operand is one run of a channel's words."""
    axes = split.get(source, ())
    outer = axes[: len(axes) - len(dot.over)]
    return axes == outer + dot.over and set(outer) <= set(dot.batch) and not isinstance(source.op, ops.Exchange)


def _norm_of(operand: Node, dot: ops.Dot, task_axes: Axes, split: Mapping[Node, Axes]) -> Norm | None:
    if operand.op != ops.Map("mul") or not isinstance((gained := operand.inputs[0]).op, ops.Gain):
        return None
    (value, gain), scale = gained.inputs, operand.inputs[1]
    seen, pending = {operand, gained}, [scale]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += node.inputs if isinstance(node.op, ops.Map) else ()
    for total in sorted(seen, key=lambda node: node.id):
        if is_long_reduction(total) and total.op == ops.Reduce("sum", dot.over):
            square = total.inputs[0]
            recomputed = not any(node in split for node in (*seen, square))
            if (square.op, square.inputs) == (ops.Map("mul"), (value, value)) and recomputed:
                return Norm(value, gain, total, scale) if set(scale.axes + total.axes) <= set(task_axes) else None
    return None


def _work_areas(layout: Layout, rows: int, tokens: int, target: Target) -> dict[Key, Local]:
    """Those of every `matmul`, for a group of up to so many tokens."""
    if not target.producer_warps:  # each picked matrix's products, until they can be added in order
        products, sums = rows, layout.slots * len(layout.panels()) * rows if layout.slots > 1 and tokens > 1 else 1
    elif rows <= UNFOLDED_ROWS:
        products, sums = round_up(rows, 16) * target.consumer_warps, 0
    else:  # each warp's share of a tile, or for one token of two
        products, sums = rows, (1 if tokens > 1 else 2) * target.consumer_warps * target.tile_rows
    copies = operand_copies(target, layout, tokens)
    operand = Local(0, 4 * layout.held_columns + operand_skew(target) * (copies > 1), (), copies)
    return {"operand": operand, "products": Local(0, 4 * products, (), tokens), "sums": Local(0, 4 * tokens * sums)}


def matmul_areas(matmul: MatMul, rows: int, tokens: int, target: Target) -> dict[Key, Local]:
    areas = _work_areas(matmul.layout, rows, tokens, target)
    if matmul.norm:  # each warp's sum, and then its factor
        areas[matmul.norm.squares] = Local(0, 8 * target.consumer_warps, (warp_axis(target),), tokens)
    return areas
