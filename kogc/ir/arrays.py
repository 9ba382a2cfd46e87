"""The graph's small ops in NumPy, for the reference and for constant folding.

An array has one leading dimension for time (of length 1 if it does not vary), then its node's axes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogc.ir import ops
from kogc.ir.axes import Axes, size_of, without
from kogc.ir.graph import Node
from kogc.ir.scalars import NUMPY_TYPES, SCALARS, working_type

Array = NDArray[Any]


def align(array: Array, axes: Axes, wanted: Axes) -> Array:
    """The array with its dimensions in the wanted order, and of length 1 along axes that it lacks."""
    order = [0] + [1 + axes.index(axis) for axis in wanted if axis in axes]
    return array.transpose(order).reshape(len(array), *(axis.size if axis in axes else 1 for axis in wanted))


def grouped(array: Array, axes: Axes, *groups: Axes) -> Array:
    """The array with one flat dimension for each group of axes, broadcast where it lacks some."""
    wanted = sum(groups, ())
    full = np.broadcast_to(align(array, axes, wanted), (len(array), *(axis.size for axis in wanted)))
    return full.reshape(len(array), *map(size_of, groups))


def shaped(array: Array, axes: Axes) -> Array:
    return array.reshape(len(array), *(axis.size for axis in axes))


def evaluate_from(roots: Sequence[Node], given: Mapping[Node, Array]) -> dict[Node, Array]:
    """The values of some nodes, and of the small ops that lead to them from the given ones."""
    values, pending = dict(given), list(roots)
    while pending:
        if missing := [source for source in pending[-1].inputs if pending[-1] not in values and source not in values]:
            pending += missing
        elif (node := pending.pop()) not in values:
            values[node] = evaluate(node, [values[source] for source in node.inputs])
    return values


def evaluate(node: Node, inputs: Sequence[Array], exact: bool = False) -> Array:
    """One small op. With `exact`, what would be computed in float32 is computed in float64."""
    types = NUMPY_TYPES | {"float": np.float64} if exact else NUMPY_TYPES
    pairs = [(array, source.axes) for array, source in zip(inputs, node.inputs, strict=True)]
    match node.op:
        case ops.Const(values):
            result = shaped(np.array([values]), node.axes)
        case ops.Index():
            result = np.arange(node.size)[None]
        case ops.Map(function):
            common = types[working_type(node)]
            arguments = (align(*pair, node.axes).astype(common, copy=False) for pair in pairs)
            with np.errstate(all="ignore"):
                result = SCALARS[function].apply(*arguments)
        case ops.Reduce(kind, over):
            flat = grouped(*pairs[0], node.axes, over)
            result = shaped(flat.sum(2) if kind == "sum" else flat.max(2), node.axes)
        case ops.View(old, new, offset):
            rest = without(node.axes, new)
            flat = grouped(*pairs[0], rest, old)[:, :, offset : offset + size_of(new)]
            result = align(shaped(flat, rest + new), rest + new, node.axes)
        case ops.Concat(first, second, joined):
            rest, steps = without(node.axes, [joined]), max(map(len, inputs))
            halves = [grouped(*pair, rest, (axis,)) for pair, axis in zip(pairs, (first, second), strict=True)]
            flat = np.concatenate([np.broadcast_to(half, (steps, *half.shape[1:])) for half in halves], axis=2)
            result = align(shaped(flat, (*rest, joined)), (*rest, joined), node.axes)
        case ops.Gather(along):
            (table, axes), placeholder = pairs[0], along._replace(name="")
            table = align(table, tuple(placeholder if a == along else a for a in axes), (*node.axes, placeholder))
            picks = np.clip(align(*pairs[1], (*node.axes, placeholder)), 0, along.size - 1)
            result = np.take_along_axis(table, picks, axis=-1)[..., 0]
        case ops.TopK(along, best):
            flat = grouped(*pairs[0], node.axes[:-1], (along,)).astype(np.float32)
            result = shaped(np.argsort(-flat, axis=2, kind="stable")[:, :, : best.size], node.axes)
        case _:
            raise NotImplementedError(node.op)
    return np.asarray(result).astype(types[node.dtype], copy=False)
