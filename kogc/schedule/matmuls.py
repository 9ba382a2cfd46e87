"""A phase's matmul: where its operand comes from, and its work areas."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from kogc.abi.layout import Layout, round_up
from kogc.ir import ops
from kogc.ir.axes import Axes
from kogc.ir.graph import Node
from kogc.ir.instructions import MatMul, Norm, is_long_reduction
from kogc.ir.places import Key, Local, warp_axis
from kogc.ir.sizes import folds, operand_copies, operand_skew
from kogc.passes.norms import made_by_maps, norm_in
from kogc.passes.ownership import Outline
from kogc.target import Target


def matmul_of(phase: Outline, layout: Layout, split: Mapping[Node, Axes], shared: Collection[Node]) -> MatMul:
    dots = tuple((node, phase.row_sets.index(node.axes)) for node in phase.dots)
    operand, dot = phase.nodes[0].inputs[0], phase.nodes[0].op_as(ops.Dot)
    norm = _norm_of(phase, dot, split) if layout.slots == 1 else None
    source = norm.value if norm else operand
    if phase.is_sliced:
        return MatMul(operand, dots, layout, True, norm, terms=source.inputs[0].inputs[0])
    return MatMul(operand, dots, layout, source not in shared and _arrives_whole(source, dot, split), norm)


def _arrives_whole(source: Node, dot: ops.Dot, split: Mapping[Node, Axes]) -> bool:
    """Whether a task's operand is one run of a channel's words."""
    axes = split.get(source, ())
    outer = axes[: len(axes) - len(dot.over)]
    return axes == outer + dot.over and set(outer) <= set(dot.batch) and not isinstance(source.op, ops.Exchange)


def _norm_of(phase: Outline, dot: ops.Dot, split: Mapping[Node, Axes]) -> Norm | None:
    operand = phase.nodes[0].inputs[0]
    if phase.is_sliced:
        return Norm(operand.inputs[0], operand.inputs[1], phase.nodes[-1].inputs[0], None)
    if not (norm := norm_in(operand)) or norm.squares.op != ops.Reduce("sum", dot.over):
        return None
    (gained, scale), squares = operand.inputs, norm.squares
    recomputed = not any(node in split for node in (operand, gained, *made_by_maps(scale), *squares.inputs))
    return norm if recomputed and is_long_reduction(squares) and set(scale.axes) <= set(phase.task_axes) else None


def _work_areas(layout: Layout, rows: int, tokens: int, target: Target) -> dict[Key, Local]:
    """Those of every `matmul`, for a group of up to so many tokens."""
    if not target.producer_warps:  # each picked matrix's products, until they can be added in order
        products, sums = rows, layout.slots * len(layout.panels()) * rows if layout.slots > 1 and tokens > 1 else 1
    elif not folds(layout, rows):
        products, sums = round_up(rows, 16) * target.consumer_warps, 0
    else:  # each warp's share of a tile, or for one token of two
        products, sums = layout.kept_apart * rows, (1 if tokens > 1 else 2) * target.consumer_warps * target.tile_rows
    copies = operand_copies(target, layout, tokens)
    operand = Local(0, 4 * layout.held_columns + operand_skew(target) * (copies > 1), (), copies)
    return {"operand": operand, "products": Local(0, 4 * products, (), tokens), "sums": Local(0, 4 * tokens * sums)}


def matmul_areas(matmul: MatMul, rows: int, tokens: int, target: Target) -> dict[Key, Local]:
    areas = _work_areas(matmul.layout, rows, tokens, target)
    if matmul.norm:  # each warp's sum, and then its factor
        areas[matmul.norm.squares] = Local(0, 8 * target.consumer_warps, (warp_axis(target),), tokens)
    return areas
