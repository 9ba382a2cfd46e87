"""What a model does only at later positions than a comparison covered: windows that fill, periods and thresholds."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kogc.base.errors import printable
from kogc.compiler.model import Model
from kogc.ir import ops
from kogc.ir.arrays import Array, align, evaluate_from
from kogc.ir.graph import Graph, Node
from kogc.ir.scalars import SCALARS
from kogc.tools.check.finding import outside_library

_SMALL_OPS = ops.Pos, ops.Const, ops.Index, ops.Map, ops.Reduce, ops.View, ops.Concat, ops.Gather
_TURNING = ("floor", "ceil", "floordiv", "mod", "min", "max", "abs")
_AT_ONCE, _MOST_TRIED = 2**16, 2**24  # elements of one value


@dataclass(frozen=True)
class Unreached:
    what: str
    tokens: int  # the fewest that would reach it
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.what} ({printable(Path(self.file).name)}:{self.line}); that takes {self.tokens:,} tokens"


def unreached(model: Model, tokens: int) -> list[Unreached]:
    """All that the first `tokens` positions leave untried, the nearest first. Layers that are alike count once."""
    graph, found = model.graph, dict[Unreached, None]()
    for node, what, needed in (*_caches(graph), *_rings(graph), *_turns(graph)):
        if needed > tokens:
            where = outside_library(model, node).where
            found[Unreached(what, needed, where.file, where.line)] = None
    return sorted(found, key=lambda each: each.tokens)


def _caches(graph: Graph) -> Iterator[tuple[Node, str, int]]:
    for node in graph.nodes:
        if isinstance(node.op, ops.Attend):
            window, every, picks = node.op.window, node.op.every, node.op.picks
            if window != max(graph.context // every, 1):  # else it is just room for the whole context
                yield node, f"a window of {window:,} rows never dropped one", (window + 1) * every
            if every > 1:
                yield node, f"a cache that takes a row every {every:,} steps never held two", 2 * every
            if picks:
                yield node, f"`top_rows` never had more than its {picks:,} rows to pick from", (picks + 1) * every


def _rings(graph: Graph) -> Iterator[tuple[Node, str, int]]:
    for node in graph.stores:
        if rows := node.op_as(ops.State).rows:
            yield node, f"the ring `{graph.name(node)}` of {rows:,} rows never dropped one", rows + 1


def _turns(graph: Graph) -> Iterator[tuple[Node, str, int]]:
    """Maths on the position that changes course, as `pos % 128` and `pos < 8192` do."""
    position = next((node for node in graph.nodes if isinstance(node.op, ops.Pos)), None)
    plain, moving = set[Node](), {position}
    for node in graph.nodes:
        if position and isinstance(node.op, _SMALL_OPS) and plain.issuperset(node.inputs):
            plain.add(node)
            moving.update([] if moving.isdisjoint(node.inputs) else [node])
        turning = isinstance(node.op, ops.Map) and (node.op.function in _TURNING or SCALARS[node.op.function].test)
        if position and turning and node in moving and (at := _first_turn(node, position, graph.context)):
            what = (
                "a period of the position never ended"
                if node.op == ops.Map("mod")
                else "a threshold on the position was never passed"
            )
            yield node, what, at + 1


def _first_turn(node: Node, position: Node, context: int) -> int | None:
    step, start = max(_AT_ONCE // node.size, 1), _branch(node, position, np.arange(1))
    for first in range(0, min(context, _MOST_TRIED // node.size), step):
        changed = _branch(node, position, np.arange(first, min(first + step, context))) != start
        if (later := changed.reshape(len(changed), -1).any(1)).any():
            return first + int(later.argmax())
    return None


def _branch(node: Node, position: Node, positions: Array) -> Array:
    """A value that stays the same for as long as a function follows one smooth piece."""
    values = evaluate_from([node], {position: positions})
    first, *others = (align(values[source], source.axes, node.axes) for source in node.inputs)
    with np.errstate(all="ignore"):
        match ops.name_of(node.op):
            case "mod":
                return np.asarray(first // others[0])
            case "min" | "max":
                return np.asarray(first > others[0])
            case "abs":
                return np.asarray(first < 0)
    return values[node]
