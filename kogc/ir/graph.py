"""The dataflow graph: one token on one device, every layer unrolled, every axis named. kogc.ir.ops has its ops."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeVar

from kogc.base.errors import Location
from kogc.ir import ops
from kogc.ir.axes import Axes, Shard, size_of
from kogc.weights import Weight

if TYPE_CHECKING:
    import networkx as nx

# `int` and `long` have 32 and 64 bits, and the frontend picks the one that cannot overflow. `f64` is for values made
# from positions and constants alone: angles, above all.
DType = Literal["int", "long", "f64", "float"]


OpType = TypeVar("OpType", bound=ops.Op)


class Origin(NamedTuple):
    """A scheduled node holds the value of this node of the spec's graph; with shards, a rank's part of it."""

    node: int
    shards: tuple[Shard, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    id: int
    op: ops.Op
    inputs: tuple[Node, ...]
    axes: Axes
    dtype: DType
    where: Location
    layer: int | None

    @property
    def size(self) -> int:
        return size_of(self.axes)

    def op_as(self, kind: type[OpType]) -> OpType:
        """The op, where its kind is known."""
        assert isinstance(self.op, kind), self.op
        return self.op

    def __repr__(self) -> str:
        return f"%{self.id}"


def value_starts_key(node: Node) -> bool:
    """Whether an `attend`'s value is its key, or the first part of it, as in latent attention."""
    attend, (_, key, value, *_) = node.op_as(ops.Attend), node.inputs
    if isinstance(key.op, ops.Concat) and key.inputs[0] is value:
        return (attend.key, attend.value) == ((key.op.joined,), (key.op.first,))
    return key is value and attend.key == attend.value


def row_size(node: Node) -> int:
    """The elements that an `attend` or a `search` keeps for each row."""
    if isinstance(node.op, ops.Search):
        return size_of(node.op.key)
    attend = node.op_as(ops.Attend)
    return size_of(attend.batch) * (size_of(attend.key) + size_of(attend.value) * (not value_starts_key(node)))


def cache_of(node: Node) -> ops.Cached:
    """The op of a node that owns a cache."""
    assert isinstance(node.op, ops.Cached), node.op
    return node.op


def formula_of(members: Sequence[Node], first: Sequence[Node] = ()) -> tuple[tuple[Node, ...], tuple[ops.Term, ...]]:
    """Maps and reductions, in order, as a formula: its inputs, which start with `first`, and its terms."""
    inputs = tuple(dict.fromkeys([*first, *(each for node in members for each in node.inputs if each not in members)]))
    number = {node: i for i, node in enumerate([*inputs, *members])}
    return inputs, tuple(
        ops.Term(ops.name_of(node.op), tuple(number[each] for each in node.inputs), reduced_axes(node))
        for node in members
    )


def reduced_axes(node: Node) -> Axes:
    return node.op.over if isinstance(node.op, ops.Reduce | ops.Combine) else ()


def crossed_axes(node: Node) -> Axes:
    """The axes along which an op's element depends on others, or that it makes."""
    match node.op:
        case ops.View(old, new):
            return old + new
        case ops.Concat(first, second, joined):
            return first, second, joined
        case ops.TopK(along, best):
            return along, best
        case ops.Gather(along):
            return (along,)
        case ops.Attend(key=key, value=value):
            return key + value
    return ()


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
    drafter: Graph | None = None  # a learned one's, which has the same list of weights

    @property
    def modules(self) -> tuple[Graph, ...]:
        return (self, self.drafter) if self.drafter else (self,)

    def only(self, kind: type[ops.Op]) -> Node | None:
        """The node of an op that a graph has at most once."""
        return next((node for node in self.nodes if isinstance(node.op, kind)), None)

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
        return {node.inputs[0]: node for node in self.nodes if isinstance(node.op, ops.Store)}

    def computes_as(self, other: Graph) -> bool:
        """Whether it has the same ops on the same tensors. They are compared as text, in which NaN equals itself."""

        def maths(graph: Graph) -> str:
            weights = [(each.tensors, each.stored, each.cut) for each in graph.weights]
            return repr([weights, *((node.op, node.inputs, node.axes, node.dtype) for node in graph.nodes)])

        return maths(self) == maths(other)

    def name(self, node: Node) -> str:
        if node in self.names:
            return self.names[node]
        match node.op, *(source.op for source in node.inputs):
            case ops.Map("add"), ops.Dot(), ops.Weight() | ops.Gather() | ops.View():  # a matrix with its bias
                return self.name(node.inputs[0])
            case ops.Exchange() | ops.Regroup() | ops.Store() | ops.Relay(), *_:
                return self.name(node.inputs[0])
            case ops.Weight(weight) | ops.Dot(weight), *_:
                return self.weights[weight].name
        return ops.name_of(node.op)
