"""Places each value over ranks, and gives the one graph that all ranks run.

A value is replicated, or split by one entry of the spec's `shard`, and it may be partial: a sum over ranks is pending.
Matrices start a split, and other ops keep their inputs'. An exchange is whatever turns one placement into another.

Padding repeats an axis's last element, so it is as finite as the rest and changes no maximum. Sums leave it out.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from kogc.abi.layout import round_up
from kogc.formats import FORMATS
from kogc.formats.codes import QUARTER
from kogc.ir import ops
from kogc.ir.axes import Axes, Axis, Shard, size_of, without
from kogc.ir.builder import Builder
from kogc.ir.graph import Graph, Node, crossed_axes, reduced_axes
from kogc.ir.instructions import MOST_EXCHANGED_TERMS
from kogc.passes.paths import on_the_way

_RANK = "#rank"
# The inputs that may be partial together, with the result partial too.
_LINEAR_IN = {
    "add": [[0, 1]],
    "sub": [[0, 1]],
    "mul": [[0], [1]],
    "div": [[0]],
    "neg": [[0]],
    "sum": [[0]],
    "view": [[0]],
}


class _Digit(NamedTuple):
    """The part of a rank's number that picks its share of an axis."""

    entry: int
    parts: int
    stride: int


class _Value(NamedTuple):
    node: Node
    axes: Axes  # the whole value's
    entry: int | None = None  # it is split along all of this entry's axes that it has
    pending: frozenset[str] = frozenset()  # it is a term of a sum over the ranks that share these axes


def split_over_ranks(graph: Graph, formats: Sequence[str], ranks: int) -> Graph:
    """Counted flat, rank r's logits are the whole's from r times their size on."""
    logits = graph.logits
    while (
        isinstance(logits.op, ops.View)
        and logits.op.old == logits.inputs[0].axes
        and logits.size == logits.inputs[0].size
    ):
        logits = logits.inputs[0]  # a last view that only merges axes changes no flat index
    graph = replace(graph, logits=logits)
    return _Partitioner(graph, formats, ranks).run() if ranks > 1 else graph


def is_total(node: Node) -> bool:
    """Whether a node reduces over ranks."""
    return isinstance(node.op, ops.Reduce) and node.op.over[0].name.startswith(_RANK)


def adds_up_ranks(node: Node) -> bool:
    """Whether it is the sum of all ranks' terms, and of nothing more. Another total may be a maximum."""
    return (
        bool(node.inputs)
        and isinstance(node.inputs[0].op, ops.Exchange)
        and node.op == ops.Reduce("sum", node.inputs[0].axes[:1])
    )


def _factorings(number: int, count: int) -> Iterator[tuple[int, ...]]:
    """The largest first factors first."""
    if count == 1:
        yield (number,)
        return
    for first in range(number, 0, -1):
        if number % first == 0:
            yield from ((first, *rest) for rest in _factorings(number // first, count - 1))


def _digits(graph: Graph, ranks: int) -> dict[str, _Digit]:
    """Each entry's axes share the ranks in the way that leaves a rank the least, and otherwise left to right."""
    sizes: dict[str, int] = {}
    for axis in {axis for node in graph.nodes for axis in node.axes}:
        sizes[axis.name] = max(sizes.get(axis.name, 0), axis.size)
    digits = {}
    for entry, listed in enumerate(graph.shard):
        if not (names := [name for name in listed if name in sizes]):
            continue
        factors = min(
            _factorings(ranks, len(names)),
            key=lambda factors: math.prod(-(-sizes[name] // f) for name, f in zip(names, factors, strict=True)),
        )
        for i, name in enumerate(names):
            if factors[i] > 1:
                digits[name] = _Digit(entry, factors[i], math.prod(factors[i + 1 :]))
    return digits


class _Partitioner:
    def __init__(self, graph: Graph, formats: Sequence[str], ranks: int) -> None:
        self.graph, self.digits, self.ranks = graph, _digits(graph, ranks), Axis(_RANK, ranks)
        self.builder = Builder(graph.logits.where)
        self.values: dict[Node, _Value] = {}
        self.updating: set[Node] = set()  # what lies between a state and its store
        dots = (node.op for node in graph.nodes if isinstance(node.op, ops.Dot))
        self.quantised = {dot.over[-1] for dot in dots if FORMATS[formats[dot.weight]].scale_bytes}

    def run(self) -> Graph:
        builder, graph = self.builder, self.graph
        special = {ops.Dot: self._dot, ops.Reduce: self._reduce, ops.State: self._state, ops.Store: self._store}
        for node in graph.nodes:
            builder.where, builder.layer = node.where, node.layer
            place = special.get(type(node.op), self._alike)
            value = self.values[node] = place(node, [self.values[source] for source in node.inputs])
            if node in graph.names:
                builder.names[value.node] = graph.names[node]
            if node in graph.origins and not value.pending:
                builder.origins[value.node] = graph.origins[node]._replace(shards=self._shards(value.axes, value.entry))
        return builder.finish(replace(graph, logits=self._logits(self.values[graph.logits])))

    # Axes

    def _split(self, axes: Axes, entry: int | None) -> Axes:
        return tuple(axis for axis in axes if axis.name in self.digits and self.digits[axis.name].entry == entry)

    def _share(self, axis: Axis, parts: int) -> Axis:
        """Quantised columns are assigned in whole groups."""
        return Axis(f"{axis.name}/{parts}", round_up(-(-axis.size // parts), QUARTER if axis in self.quantised else 1))

    def _partners(self, pending: frozenset[str]) -> frozenset[int]:
        """The ranks that add their terms to rank 0's."""
        offsets = (
            range(0, digit.parts * digit.stride, digit.stride) for digit in map(self.digits.__getitem__, pending)
        )
        return frozenset(map(sum, itertools.product(*offsets)))

    def _own(self, axes: Axes, entry: int | None) -> Axes:
        parts = {axis: self.digits[axis.name].parts for axis in self._split(axes, entry)}
        return tuple(self._share(axis, parts[axis]) if axis in parts else axis for axis in axes)

    def _shards(self, axes: Axes, entry: int | None) -> tuple[Shard, ...]:
        digits = {axis: self.digits[axis.name] for axis in self._split(axes, entry)}
        return tuple(Shard(self._share(axis, each.parts), each.parts, each.stride) for axis, each in digits.items())

    def _coordinate(self, digit: _Digit) -> Node:
        builder = self.builder
        place = builder.add(ops.Rank(), (), (), "int")
        if digit.stride > 1:
            place = builder.map("floordiv", place, builder.constant(digit.stride))
        if digit.stride * digit.parts < self.ranks.size:
            place = builder.map("mod", place, builder.constant(digit.parts))
        return place

    def _positions(self, axis: Axis, digit: _Digit) -> Node:
        """Where this rank's elements lie along the whole axis."""
        builder, own = self.builder, self._share(axis, digit.parts)
        first = builder.map("mul", self._coordinate(digit), builder.constant(own.size))
        return builder.map("add", first, builder.add(ops.Index(), (), (own,), "int"))

    def _value(self, node: Node, axes: Axes, entry: int | None, pending: frozenset[str] = frozenset()) -> _Value:
        return _Value(node, axes, entry if self._split(axes, entry) else None, pending)

    # From one placement to another

    def _placed(self, value: _Value, entry: int | None) -> Node:
        """The value with no sum pending, split by an entry or else replicated."""
        node = self._combine("sum", value.node, value.pending, ()) if value.pending else value.node
        if value.entry == entry:
            return node
        if value.entry is not None:
            node = self._all_gather(node, self._split(value.axes, value.entry))
        for axis in self._split(value.axes, entry):
            node = self._slice(node, axis, self.digits[axis.name])
        return node

    def _slice(self, node: Node, axis: Axis, digit: _Digit) -> Node:
        axes = tuple(self._share(axis, digit.parts) if each == axis else each for each in node.axes)
        return self.builder.add(ops.Gather(axis), [node, self._positions(axis, digit)], axes, node.dtype)

    def _exchange(self, node: Node, names: frozenset[str]) -> tuple[Node, dict[str, Axis]]:
        """The values of the ranks that differ from this one only in their shares of these axes; an axis for each."""
        builder, entry = self.builder, self.digits[min(names)].entry
        digits = {name: digit for name, digit in self.digits.items() if digit.entry == entry}
        every = builder.add(ops.Exchange(), [node], (self.ranks, *node.axes))
        axes = {name: Axis(f"{_RANK} {name}", digit.parts) for name, digit in digits.items()}
        every = builder.view(every, (self.ranks,), tuple(axes.values()))
        for name in digits:
            if name not in names:
                every = builder.gather(every, axes.pop(name), self._coordinate(digits[name]))
        return every, axes

    def _combine(self, kind: ops.Reduction, node: Node, names: frozenset[str], over: Axes) -> Node:
        """A reduction over ranks, in their order, and over some of each one's own axes."""
        every, axes = self._exchange(node, names)
        if isinstance(every.op, ops.View):  # all the ranks take part
            return self.builder.reduce(kind, every.inputs[0], (self.ranks, *over))
        return self.builder.reduce(kind, every, (*axes.values(), *over))

    def _all_gather(self, node: Node, split: Axes) -> Node:
        node, ranks = self._exchange(node, frozenset(axis.name for axis in split))
        for axis in split:
            node = self.builder.view(node, (ranks[axis.name], self._share(axis, ranks[axis.name].size)), (axis,))
        return node

    def _logits(self, value: _Value) -> Node:
        if self._split(value.axes, value.entry) == value.axes[:1] and (
            self.digits[value.axes[0].name].parts == self.ranks.size
        ):
            return self._placed(value, value.entry)
        flat = Axis("#logits", size_of(value.axes))
        whole = self.builder.view(self._placed(value, None), value.axes, (flat,))
        return self._slice(whole, flat, _Digit(-1, self.ranks.size, 1))

    # Ops

    def _add(self, node: Node, inputs: Sequence[Node], entry: int | None, op: ops.Op) -> Node:
        return self.builder.add(op, inputs, self._own(node.axes, entry), node.dtype)

    def _alike(self, node: Node, inputs: list[_Value]) -> _Value:
        """An op that works alike at each index of the split axes."""
        splits = (value.entry for value in self._deciding(node, inputs) if value.entry is not None)
        entry = next((entry for entry in splits if not self._split(crossed_axes(node), entry)), None)
        op, pending = node.op, self._still_pending(node, inputs, entry)
        if isinstance(op, ops.Attend):
            op = replace(op, batch=self._own(op.batch, entry), query=self._own(op.query, entry))
        sources = [value.node if pending and value.pending else self._placed(value, entry) for value in inputs]
        return self._value(self._add(node, sources, entry, op), node.axes, entry, pending)

    def _deciding(self, node: Node, inputs: list[_Value]) -> list[_Value]:
        """The inputs whose split an op may take. All ranks pick the same rows, and a softmax's parts split alike."""
        if node in self.updating:
            return [self.values[source] for source in node.inputs if source in self.updating]
        if isinstance(node.op, ops.Merge):
            return inputs[:1]
        if isinstance(node.op, ops.Attend):
            parts = [user.inputs[0] for user in self.graph.digraph[node] if isinstance(user.op, ops.Merge)]
            return [self.values[parts[0]]] if parts and parts[0] in self.values else inputs[:3]
        return [] if isinstance(node.op, ops.Search | ops.Output) else inputs

    def _state(self, node: Node, inputs: list[_Value]) -> _Value:
        """A state is split only along axes that its update does not cross, so no exchange lies within that."""
        self.updating |= (update := on_the_way(self.graph, node, {self.graph.stores[node]}))
        crossed = tuple(axis for each in update for axis in reduced_axes(each) + crossed_axes(each))
        entries = (self.digits[axis.name].entry for axis in node.axes if axis.name in self.digits)
        entry = next((entry for entry in entries if not self._split(crossed, entry)), None)
        return self._value(self._add(node, [], entry, node.op), node.axes, entry)

    def _store(self, node: Node, inputs: list[_Value]) -> _Value:
        state, value = inputs
        return state._replace(node=self.builder.store(state.node, self._placed(value, state.entry)))

    def _still_pending(self, node: Node, inputs: list[_Value], entry: int | None) -> frozenset[str]:
        """A linear op leaves a sum pending, unless that would make the exchange larger, or repeat it."""
        terms = [i for i, value in enumerate(inputs) if value.pending]
        if not terms or len({self._partners(inputs[i].pending) for i in terms}) > 1:
            return frozenset()
        stays = terms in _LINEAR_IN.get(ops.name_of(node.op), ()) and all(
            len(self.graph.digraph[node.inputs[i]]) == 1
            and node.inputs[i].size >= node.size
            and self._own(inputs[i].axes, entry) == self._own(inputs[i].axes, inputs[i].entry)
            for i in terms
        )
        return inputs[terms[0]].pending if stays else frozenset()

    def _reduce(self, node: Node, inputs: list[_Value]) -> _Value:
        (value,), reduce, builder = inputs, node.op_as(ops.Reduce), self.builder
        kind, over = reduce.kind, reduce.over
        entry, pending = value.entry, self._still_pending(node, inputs, value.entry)
        split, own = self._split(over, entry), self._own(over, entry)
        terms, names = value.node if pending else self._placed(value, entry), frozenset(axis.name for axis in split)
        for axis in split if kind == "sum" else ():
            if self._own((axis,), entry)[0].size * self.digits[axis.name].parts > axis.size:
                real = builder.map("lt", self._positions(axis, self.digits[axis.name]), builder.constant(axis.size))
                terms = builder.add(ops.Map("select"), [real, terms, builder.constant(0)], terms.axes)
        # A few terms leave as they are, straight from their owners: adding them first would take a hand-off.
        if split and not pending and size_of(own) * self.ranks.size <= MOST_EXCHANGED_TERMS:
            return self._value(self._combine(kind, terms, names, own), node.axes, entry)
        result = self._add(node, [terms], entry, ops.Reduce(kind, own))
        if split and kind != "sum":
            return self._value(self._combine(kind, result, names, ()), node.axes, entry)
        return self._value(result, node.axes, entry, pending | names)

    def _dot(self, node: Node, inputs: list[_Value]) -> _Value:
        (value, *route), dot = inputs, node.op_as(ops.Dot)
        fresh = without(node.axes, dot.batch)
        offered = [self.digits[axis.name].entry for axis in (*fresh, *dot.axes) if axis.name in self.digits]
        barred = {self.digits[axis.name].entry for each in route for axis in each.axes if axis.name in self.digits}
        offered = [entry for entry in offered if entry not in barred]  # every rank streams every picked matrix
        entry = value.entry if value.entry not in (None, *barred) else next(iter(offered), None)
        contracted_only = not self._split(node.axes, entry)
        if contracted_only and offered and self._split(fresh, offered[0]) and size_of(value.axes) <= node.size:
            entry = offered[0]  # gathering the operand moves less than adding up the results would
        shards = self._shards(dot.axes, entry)
        axes, over, batch = (self._own(each, entry) for each in (dot.axes, dot.over, dot.batch))
        own = replace(dot, axes=axes, over=over, batch=batch, shards=shards)
        result = self._add(node, [self._placed(each, entry) for each in inputs], entry, own)
        return self._value(result, node.axes, entry, frozenset(axis.name for axis in self._split(dot.over, entry)))
