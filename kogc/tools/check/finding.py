"""The first value that is off, and the lines of the spec that lie between it and the values that agree."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from kogc.base.errors import Location, printable
from kogc.compiler.model import Model
from kogc.frontend.operations import OPERATORS
from kogc.ir import ops
from kogc.ir.graph import Graph, Node
from kogc.tools.check.verdict import NOT_FINITE

_SYMBOLS = {name: symbol for symbol, name in OPERATORS.items()}
_MOST_LINES = 12


@dataclass(frozen=True)
class Line:
    file: str
    line: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {printable(self.text[:120])}"


@dataclass(frozen=True)
class Finding:
    layer: int | None  # None before the first layer and after the last
    part: str
    position: int
    error: float
    value: str
    against: str  # what the value was compared with
    where: Location
    # What makes the value from those that agree: the spec's own lines, declarations, and the library's functions.
    lines: tuple[Line, ...]
    weights: tuple[Line, ...]
    functions: tuple[str, ...]

    def __str__(self) -> str:
        gap = f"is {self.error:.2g} away from" if self.error < NOT_FINITE else "is not a finite distance from"
        text = [
            f"first in {self.part}, at position {self.position}: `{self.value}` {gap} {printable(self.against)}",
            f"  {self.where}{self.where.excerpt()}",
            "  since the last values that agree, it has been through:",
        ]
        for lines in (self.lines, self.weights):
            text += [f"    {line}" for line in lines[-_MOST_LINES:]]
        if self.functions:
            text.append(f"    the library's {', '.join(f'`{name}`' for name in self.functions)}")
        return "\n".join(text)


class Gap(NamedTuple):
    node: Node
    position: int
    error: float
    against: str


def varying(graph: Graph) -> set[Node]:
    """The values that depend on the token or the position."""
    found: set[Node] = set()
    for node in graph.nodes:
        if isinstance(node.op, ops.Token | ops.Pos) or not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def outside_library(model: Model, node: Node) -> Node:
    """A value made in the library is shown by the first line of the spec itself that takes it."""
    while node.where.file == model.spec.sources[0].name and model.graph.digraph[node]:
        node = min(model.graph.digraph[node], key=lambda each: each.id)
    return node


def explain(model: Model, gap: Gap, agreed: Container[Node]) -> Finding:
    graph, node, library = model.graph, gap.node, model.spec.sources[0]
    behind, activations = {node}, varying(graph)
    for each in reversed(graph.nodes[: node.id + 1]):
        if each in behind:  # a view's numbers may agree, and yet lie along the wrong axes
            behind.update(source for source in each.inputs if source not in agreed or isinstance(source.op, ops.View))
    path = sorted(behind, key=lambda each: each.id)
    # A value with no name is taken on the line that makes it, which may be all that shows a call or an `append`.
    hidden = (each for each in path if isinstance(each.op, ops.Attend) or each.where.file == library.name)
    taken = {source for each in hidden for source in each.inputs if source not in graph.names}
    shown = (behind | taken) & activations
    places = [each.where for each in graph.nodes if each in shown and each.inputs]
    functions = [_function_at(library.text, place.line) for place in places if place.file == library.name]
    own = [place for place in (*places, outside_library(model, node).where) if place.file != library.name]
    used = (each.op.weight for each in path if isinstance(each.op, ops.Weight | ops.Dot))
    declared = (model.spec.weights.get(graph.weights[number].name) for number in used)  # a bias has no line of its own
    layered = [each.id for each in graph.nodes if each.layer is not None]
    outside = "the model" if not layered else "the head" if node.id > layered[0] else "the embedding"
    return Finding(
        node.layer,
        outside if node.layer is None else f"layer {node.layer}",
        gap.position,
        gap.error,
        _spelled(graph, node),
        gap.against,
        node.where,
        _lines(own),
        _lines(declaration.code.locate() for declaration in declared if declaration),
        tuple(dict.fromkeys(filter(None, functions))),
    )


def _lines(places: Iterable[Location]) -> tuple[Line, ...]:
    return tuple(dict.fromkeys(Line(place.file, place.line, place.text.strip()) for place in places))


def _function_at(text: str, line: int) -> str | None:
    names = re.findall(r"^  def (\w+)", "\n".join(text.split("\n")[:line]), re.MULTILINE)
    return names[-1] if names else None


def _spelled(graph: Graph, node: Node, operand: bool = False) -> str:
    """A value's name or, if it has none, its last operation."""
    name = graph.name(node)
    if node in graph.names or isinstance(node.op, ops.Weight):
        return name
    if operand:
        return "..."
    if isinstance(node.op, ops.Map) and name in _SYMBOLS:
        return f" {_SYMBOLS[name]} ".join(_spelled(graph, source, True) for source in node.inputs)
    if isinstance(node.op, ops.Dot) or (
        isinstance(node.op, ops.Map) and name != node.op.function
    ):  # a matrix, perhaps with its bias
        return f"{name} @ ..."
    return f"{name}(...)"
