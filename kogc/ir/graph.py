"""The dataflow graph: one token on one device, every layer unrolled, every axis named.

Inside a value, axes count in row-major order. Between values they match by name. The ops:

    token, pos   this step's token id and position
    const        `attr` is a number, or a tuple of them in row-major order
    index        counts along its one axis
    weight       a vector or table; `attr` is its place in `Graph.weights`
    map          the scalar function `attr` (see kogc.ir.scalars), broadcast by name
    reduce       `attr` is a Reduce
    view         index arithmetic; `attr` is a View
    concat       two inputs joined; `attr` is a Concat
    gather       the first input at the second input's indices along the axis `attr`; one outside it is never used
    topk         the indices of the largest elements, the largest first and the lowest winning ties; `attr` is a TopK
    dot          a matrix applied to the first input; `attr` is a Dot. A second input, the route, picks the matrices
    attend       inputs are the scaled query, this step's key and value, and perhaps a search; `attr` is an Attend
    merge        one softmax over the rows of several attends; if `attr`, the last input is a sink
    search       scores a cache's rows; inputs are the query, this step's row, and the formula's; `attr` is a Search
    state        an array as the last step left it; `attr` is a State
    store        its first input, a state, starts the next step as its second; it lives as long as that state does
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from kogc.base.errors import Location
from kogc.weights import Weight

if TYPE_CHECKING:
    import networkx as nx

# `int` and `long` have 32 and 64 bits, and the frontend picks the one that cannot overflow. `wide` is float64. It is
# for values made from positions and constants alone: angles, above all.
DType = Literal["int", "long", "wide", "float"]


class Axis(NamedTuple):
    name: str
    size: int

    def __repr__(self) -> str:
        return f"{self.name}={self.size}"


Axes = tuple[Axis, ...]


def size_of(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def without(axes: Iterable[Axis], removed: Iterable[Axis]) -> Axes:
    gone = set(removed)
    return tuple(axis for axis in axes if axis not in gone)


def names_of(axes: Iterable[Axis]) -> str:
    return f"[{', '.join(axis.name for axis in axes)}]"


class Reduce(NamedTuple):
    kind: Literal["sum", "max"]
    over: Axes


class View(NamedTuple):
    """The input's flat index over `old` is the result's flat index over `new`, plus `offset`."""

    old: Axes
    new: Axes
    offset: int = 0


class Concat(NamedTuple):
    first: Axis
    second: Axis
    joined: Axis


class TopK(NamedTuple):
    along: Axis
    best: Axis


class Shard(NamedTuple):
    """Rank r holds part `r // stride % parts` of an axis. Parts are equal, so the last ones may run past its end."""

    own: Axis
    parts: int
    stride: int


class Origin(NamedTuple):
    """A scheduled node holds the value of this node of the spec's graph; with shards, a rank's part of it."""

    node: int
    shards: tuple[Shard, ...] = ()


class Dot(NamedTuple):
    weight: int
    axes: Axes  # the matrix's own, in stored order, less the one along which a route picks
    over: Axes  # contracted
    batch: Axes  # the route's axes, then the input's others; the result starts with them
    experts: int = 0  # the matrices among which a route picks
    shards: tuple[Shard, ...] = ()  # set by the scheduler


class Attend(NamedTuple):
    """One softmax over the newest `window` rows. The op owns its cache, so no other can race with it."""

    batch: Axes  # each has its own cache
    query: Axes  # these share one
    key: Axes
    value: Axes
    window: int
    every: int = 1  # only the last of this many steps adds its row
    picks: int = 0  # if any, it takes only so many rows, those that a search scores best; the oldest win ties
    splits: int = 1  # this and the next are set by the scheduler
    inside: bool = False  # the value is the start of the key, and is not stored again


class Term(NamedTuple):
    """One op of a formula. Its operands count the formula's inputs, and then its terms."""

    name: str  # of a scalar function, or with `over` of a reduction
    operands: tuple[int, ...]
    over: Axes = ()


class Search(NamedTuple):
    """A row's score is a formula of its product with each query, summed over the queries. It owns its cache."""

    query: Axes
    key: Axes
    window: int
    every: int
    picks: int  # until there are more rows than this, no score is needed
    formula: tuple[Term, ...]  # its first input is the product
    splits: int = 1  # set by the scheduler


class Hop(NamedTuple):
    pins: Axes = ()
    whole: bool = False  # one block takes each index along the pins, if that is few rows


class State(NamedTuple):
    number: int
    fill: float  # what a sequence starts with
    rows: int = 0  # of a ring


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    id: int
    op: str
    inputs: tuple[Node, ...]
    axes: Axes
    dtype: DType
    attr: Any
    where: Location
    layer: int | None

    @property
    def size(self) -> int:
        return size_of(self.axes)

    def __repr__(self) -> str:
        return f"%{self.id}"


def value_starts_key(node: Node) -> bool:
    """Whether an `attend`'s value is its key, or the first part of it, as in latent attention."""
    _, key, value, *_ = node.inputs
    return (key is value and node.attr.key == node.attr.value) or (
        key.op == "concat"
        and key.inputs[0] is value
        and (node.attr.key, node.attr.value) == (key.attr[2:], key.attr[:1])
    )


def row_size(node: Node) -> int:
    """The elements that an `attend` or a `search` keeps for each row."""
    if node.op == "search":
        return size_of(node.attr.key)
    return size_of(node.attr.batch) * (size_of(node.attr.key) + size_of(node.attr.value) * (not value_starts_key(node)))


def formula_of(members: Sequence[Node], first: Sequence[Node] = ()) -> tuple[tuple[Node, ...], tuple[Term, ...]]:
    """Maps and reductions, in order, as a formula: its inputs, which start with `first`, and its terms."""
    inputs = tuple(dict.fromkeys([*first, *(each for node in members for each in node.inputs if each not in members)]))
    number = {node: i for i, node in enumerate([*inputs, *members])}
    named = ((node.attr, ()) if node.op == "map" else node.attr for node in members)
    return inputs, tuple(
        Term(name, tuple(number[each] for each in node.inputs), over)
        for node, (name, over) in zip(members, named, strict=True)
    )


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: tuple[Node, ...]  # inputs come before their users
    logits: Node
    names: dict[Node, str]  # the spec's own names for values
    weights: tuple[Weight, ...]
    ignored: tuple[str, ...]  # patterns of stored tensors that are no part of the model
    context: int
    shard: tuple[tuple[str, ...], ...] = ()  # the names of the axes that ranks may split, as in the spec
    origins: dict[Node, Origin] = field(default_factory=dict)  # set by the scheduler

    @functools.cached_property
    def digraph(self) -> nx.DiGraph[Node]:
        import networkx as nx

        digraph: nx.DiGraph[Node] = nx.DiGraph()
        digraph.add_nodes_from(self.nodes)
        digraph.add_edges_from((source, node) for node in self.nodes for source in node.inputs)
        return digraph

    @functools.cached_property
    def stores(self) -> dict[Node, Node]:
        """Each state's `store`."""
        return {node.inputs[0]: node for node in self.nodes if node.op == "store"}

    def name(self, node: Node) -> str:
        if node in self.names:
            return self.names[node]
        if node.attr == "add" and [source.op for source in node.inputs] == ["dot", "weight"]:  # a matrix and its bias
            return self.name(node.inputs[0])
        if node.op in ("exchange", "regroup", "store"):
            return self.name(node.inputs[0])
        if node.op in ("weight", "dot"):
            return self.weights[int(node.attr if node.op == "weight" else node.attr.weight)].name
        return str(node.attr if node.op == "map" else node.attr.kind if node.op == "reduce" else node.op)

    def __str__(self) -> str:
        lines = [f"weight {i}: {w.tensors} {w.stored} {w.cut}" for i, w in enumerate(self.weights)]
        for node in self.nodes:
            attr = "" if node.attr is None else f" {node.attr}"
            lines.append(
                f"{node} {self.name(node)}: {node.dtype}{list(node.axes)} = {node.op}{list(node.inputs)}{attr}"
            )
        return "\n".join(lines)
