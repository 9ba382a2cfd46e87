"""Turns a phase's outline into instructions: what to wait for, what to recompute on which slice, and what to store."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import NamedTuple

from kogc.ir import ops
from kogc.ir.axes import Axes, size_of, without
from kogc.ir.graph import Node, reduced_axes
from kogc.ir.instructions import Compute, Instruction, Receive, ReceiveRows, is_long_reduction
from kogc.ir.places import Key, own_axis
from kogc.ir.scalars import SCALARS

_MOST_INLINED = 48  # ops in one expression; past this a value is stored, so that code stays linear in the graph
_NEVER_ON_ROWS = ops.TopK | ops.Chain


@dataclass
class Access:
    """An instruction, and the block-local buffers that it touches."""

    instruction: Instruction
    reads: set[Key] = field(default_factory=set)
    writes: tuple[Key, ...] = ()
    scratch: tuple[Key, ...] = ()  # with any, it has a barrier after its reads, uses these, and ends in another


class OwnRows(NamedTuple):
    """A row set of the phase. A task has at most `most` of the rows along `axes`."""

    row_set: int
    axes: Axes
    most: int


class Root(NamedTuple):
    """A value that is read in a loop over `axes`; perhaps on the task's own rows alone."""

    node: Node
    axes: Axes
    rows: OwnRows | None = None
    unfixed: Axes = ()  # the loop takes in these of the phase's task axes too


class Prologue:
    """The small maths between a phase's published inputs and its roots.

    `split` nodes must be received, from channels with the given axes; `shared` ones are already in every block, and
    the phase's matmul leaves those that are `made`. Up to `most_loaded` elements of a table can be loaded ahead.
    A value is computed only at the task's index along each fixed axis that all its users preserve.
    """

    def __init__(
        self,
        roots: Sequence[Root],
        task_axes: Axes,
        split: Mapping[Node, Axes],
        shared: Collection[Node],
        keeps: Collection[Node] = (),
        made: Collection[Node] = (),
        most_loaded: int = 0,
    ) -> None:
        self.split, self.shared, self.made = split, shared, made
        self.nodes = self.ancestry(root.node for root in roots)
        self.free = self._free_axes(roots, task_axes)
        tables = self._choose_tables(most_loaded)
        loops = [(root.node, without(root.axes, task_axes)) for root in roots]
        self.stored = self._choose_stored(loops, [*keeps, *tables])
        self.tables = [node for node in tables if self.stored.isdisjoint(self.ancestry(node.inputs))]
        self.on_rows = self._on_rows(roots)
        for node, rows in self.on_rows.items():
            self.free[node] = (*without(self.free[node], rows.axes), own_axis(rows.row_set, rows.most))
        outer = {axis for root in roots if root.rows for axis in (*root.rows.axes, own_axis(*root.rows[::2]))}
        for node in self.states:  # what is summed over comes last, where neighbouring lanes read it
            self.free[node] = tuple(sorted(self.free[node], key=lambda axis: axis not in outer))
        self._done = set(made)

    @property
    def states(self) -> list[Node]:
        return [node for node in self.nodes if isinstance(node.op, ops.State)]

    def _is_given(self, node: Node) -> bool:
        return node in self.split or node in self.shared or node in self.made

    def _inputs(self, node: Node) -> tuple[Node, ...]:
        return () if self._is_given(node) else node.inputs

    def ancestry(self, roots: Iterable[Node]) -> list[Node]:
        """The roots, and all that the phase makes them from."""
        seen, pending = set(), list(roots)
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                pending += self._inputs(node)
        return sorted(seen, key=lambda node: node.id)

    def _free_axes(self, roots: Sequence[Root], task_axes: Axes) -> dict[Node, Axes]:
        fixed = {root.node: set(without(task_axes, root.unfixed)) & set(root.node.axes) for root in roots}
        for node in reversed(self.nodes):
            if isinstance(node.op, ops.TopK):
                fixed[node] -= {node.op.best}
            if node in self.shared or isinstance(node.op, ops.Chain):
                fixed[node] = set()
            for position, source in enumerate(self._inputs(node)):
                passed = fixed[node] & set(source.axes) - set(_reindexed(node, position))
                fixed[source] = fixed.get(source, passed) & passed
        # A channel is read in one run of words, so only its leading axes can be fixed.
        return {
            node: tuple(dropwhile(fixed[node].__contains__, self.split[node]))
            if node in self.split
            else without(node.axes, fixed[node])
            for node in self.nodes
        }

    def _choose_tables(self, most: int) -> list[Node]:
        """The short slices of weights that would otherwise be loaded only after a wait, a round trip later."""
        late, wanted = set[Node](), list[Node]()
        loads: dict[Node, list[Node]] = {}  # the slices that each fixed value is made of, or else is
        for node in self.nodes:
            inputs = self._inputs(node)
            if node in self.split or not late.isdisjoint(inputs):
                late.add(node)
                wanted += (each for source in inputs for each in loads.get(source, ()))
            elif not self._is_given(node) and isinstance(node.op, ops.Fixed) and all(s in loads for s in inputs):
                slices = isinstance(node.op, ops.View | ops.Gather) and loads[inputs[0]] == [inputs[0]]
                own = [node] if slices or isinstance(node.op, ops.Weight) else (n for s in inputs for n in loads[s])
                loads[node] = list(dict.fromkeys(own))
        return [node for node in dict.fromkeys(wanted) if node.dtype == "float" and size_of(self.free[node]) <= most]

    def _choose_stored(self, roots: Sequence[tuple[Node, Axes]], keeps: Collection[Node]) -> set[Node]:
        """Long reductions; and costly ops that a larger loop would otherwise repeat."""
        loop = dict.fromkeys(self.nodes, 1)  # the most iterations of any loop in which a node would be inlined
        for root, axes in roots:
            loop[root] = max(loop[root], size_of(axes))
        stored = set(keeps)
        for node in reversed(self.nodes):
            size = size_of(self.free[node])
            costly = isinstance(node.op, ops.Reduce) or (
                isinstance(node.op, ops.Map) and SCALARS[node.op.function].costly and node.dtype != "int"
            )
            always = isinstance(node.op, ops.State | ops.Combine | _NEVER_ON_ROWS) or is_long_reduction(node)
            if not self._is_given(node) and (always or (costly and loop[node] > size)):
                stored.add(node)
                loop[node] = size
            for source in self._inputs(node):
                loop[source] = max(loop[source], loop[node] * _terms(node))
        cost: dict[Node, int] = {}
        for node in self.nodes:
            cost[node] = 1 + _terms(node) * sum(cost[source] for source in self._inputs(node) if source not in stored)
            if cost[node] > _MOST_INLINED and not isinstance(node.op, ops.Store):
                stored.add(node)
        return stored

    def _on_rows(self, roots: Sequence[Root]) -> dict[Node, OwnRows]:
        """The received and stored values that are read only on the task's own rows."""
        wanted: dict[Node, OwnRows | None] = {}

        def want(node: Node, rows: OwnRows | None) -> None:
            wanted[node] = rows if wanted.get(node, rows) == rows else None

        for root in roots:
            want(root.node, root.rows if root.rows and root.rows.most < size_of(root.rows.axes) else None)
        for node in reversed(self.nodes):
            rows = wanted[node] = None if node in self.shared else wanted[node]
            if node in self.stored and (
                isinstance(node.op, _NEVER_ON_ROWS) or not (rows and set(rows.axes) <= set(self.free[node]))
            ):
                rows = wanted[node] = None
            for position, source in enumerate(self._inputs(node)):
                kept = without(node.axes, _reindexed(node, position))
                want(source, rows if rows and set(rows.axes) <= set(kept) else None)
        return {
            node: rows
            for node, rows in wanted.items()
            if rows
            and (node in self.stored or (node in self.split and self.free[node][-len(rows.axes) :] == rows.axes))
        }

    def buffered(self, node: Node) -> bool:
        """Whether a value is in shared memory. A stored scalar is in every thread's registers instead."""
        kept = node in self.stored and (bool(self.free[node]) or isinstance(node.op, ops.Combine | ops.State))
        return kept or node in self.tables or self._is_given(node)

    def reads(self, nodes: Iterable[Node]) -> set[Key]:
        """The buffers that evaluating these nodes in place would read."""
        found: set[Key] = set()
        for node in nodes:
            if self.buffered(node):
                found.add(node)
            elif node not in self.stored:
                found |= self.reads(node.inputs)
        return found

    def prepare(self, roots: Iterable[Node]) -> list[Access]:
        """The instructions, not yet taken, after which these roots can be evaluated in place."""
        nodes = [node for node in self.ancestry(roots) if node not in self._done and node not in self.shared]
        self._done.update(nodes)
        whole = [node for node in nodes if node in self.split and node not in self.on_rows]
        groups = [
            tuple(node for node in whole if (isinstance(node.op, ops.Exchange)) == peer_buffer)
            for peer_buffer in (False, True)
        ]
        instructions = [Access(Receive(group), set(), group) for group in groups if group]
        sliced = (node for node in nodes if node in self.split and node in self.on_rows)
        instructions += [Access(ReceiveRows(node, *self.on_rows[node][:2]), set(), (node,)) for node in sliced]
        instructions += [Access(Compute(node, is_table=True), set(), (node,)) for node in nodes if node in self.tables]
        # Instructions of equal depth are independent. Side by side, they share a barrier.
        depth, computed = dict[Node, int](), self.stored.difference(self.tables)
        for node in nodes:
            depth[node] = max((depth.get(source, 0) for source in self._inputs(node)), default=0) + (node in computed)
        for node in sorted(
            (node for node in nodes if node in computed and not isinstance(node.op, ops.State)), key=depth.__getitem__
        ):
            instructions.append(Access(Compute(node), self.reads(node.inputs), (node,) if self.buffered(node) else ()))
        return instructions


def with_stores(
    roots: Sequence[Root],
    task_axes: Axes,
    split: Mapping[Node, Axes],
    shared: Collection[Node],
    stores: Mapping[Node, Node],
    made: Collection[Node],
    most_loaded: int,
) -> Prologue:
    """A prologue that also works out the next value of each state that it reads, on just the slice that it reads."""
    updates: list[Root] = []
    while True:
        prologue = Prologue([*roots, *updates], task_axes, split, shared, made=made, most_loaded=most_loaded)
        wanted = [
            Root(
                stores[node],
                node.axes,
                prologue.on_rows.get(node),
                tuple(a for a in task_axes if a in prologue.free[node]),
            )
            for node in prologue.states
        ]
        if wanted == updates:
            return prologue
        updates = wanted


def _terms(node: Node) -> int:
    return size_of(reduced_axes(node))


def _reindexed(node: Node, position: int) -> Axes:
    """The axes of an input that a node does not read at its own index."""
    match node.op:
        case ops.View(old):
            return old
        case ops.Concat(first, second):
            return (second if position else first,)
        case ops.Gather(along) | ops.TopK(along) if position == 0:
            return (along,)
        case ops.Chain():
            return node.axes
    return ()
