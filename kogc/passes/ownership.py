"""Groups the graph into phases, and finds which values their owners can compute.

A phase (a group of dots, an attention, a search, or a relay) splits its results among blocks. A value with a *owner*
is split: the phase's owners compute it on their own rows. Any other is recomputed by each block that needs it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from kogc.abi.layout import Layout
from kogc.ir import ops
from kogc.ir.axes import Axes, without
from kogc.ir.graph import Graph, Node
from kogc.ir.places import Partition
from kogc.passes.norms import squared
from kogc.passes.ranks import is_total

_MOST_DOTS = 16  # in a phase, which has each one's addresses in registers


@dataclass(eq=False)
class Outline:
    """A phase before it has instructions."""

    index: int
    task_axes: Axes
    nodes: list[Node]
    partition: Partition = field(default_factory=lambda: Partition(()))
    is_route: bool = False

    @property
    def row_sets(self) -> list[Axes]:
        return list(dict.fromkeys(node.axes for node in self.nodes))

    @property
    def dots(self) -> list[Node]:
        return [node for node in self.nodes if isinstance(node.op, ops.Dot)]

    @property
    def is_sliced(self) -> bool:
        """Whether it is a router that reads slices of an exchange, and so publishes their squares too."""
        return isinstance(self.nodes[0].op, ops.Dot) and isinstance(self.nodes[-1].op, ops.Relay)


class Owner(NamedTuple):
    phase: Outline
    row_set: int | None  # None for attention's results, which leave no rows behind
    axes: Axes

    def shares_rows(self, other: Owner) -> bool:
        if self.row_set is None or other.row_set is None or self.axes != other.axes:
            return False
        return self.phase.partition.bounds[self.row_set] == other.phase.partition.bounds[other.row_set]


class Ownership:
    """None of this depends on how rows are assigned. Dots that `layouts` lacks count as laid out alike."""

    def __init__(self, graph: Graph, layouts: Mapping[ops.Dot, Layout]) -> None:
        self.graph, self.phases = graph, _phases(graph, layouts)
        self.owners = {node: _owner(phase, node) for phase in self.phases if not phase.is_route for node in phase.nodes}
        self.routes = {phase.nodes[0] for phase in self.phases if phase.is_route}
        self.needs = _extend_owners(graph, self.phases, self.owners)  # the last phase on which each node depends

    def is_recomputed(self, node: Node) -> bool:
        return node not in self.owners and isinstance(node.op, ops.Small) and self.needs[node] < len(self.phases)

    def first_uses(self, node: Node, reads: Mapping[Node, float]) -> dict[Node, float]:
        """The first phase that works out each of a node's users. `reads` has that for those with no phase."""
        users = self.graph.digraph[node]
        return {user: self.needs[user] if user in self.owners or user in self.routes else reads[user] for user in users}

    def along(self, route: Node) -> set[Node]:
        """A route, and the small values that its phase makes of it, such as the experts' weights."""
        found, pending = {route}, [route]
        while pending:
            for user in self.graph.digraph[pending.pop()]:
                if user not in found and self.needs[user] == self.needs[route] and set(user.axes) <= set(route.axes):
                    found.add(user)
                    pending.append(user)
        return found

    def unowned(self) -> set[Node]:
        return _unowned(self.graph, self.owners)


def _phases(graph: Graph, layouts: Mapping[ops.Dot, Layout]) -> list[Outline]:
    """In the spec's order. Dots that take the same operand in the same way share a phase, but none delays a route.

    A relay of the squares under their gains joins them, since their matmul adds those up.
    """
    phases, normed, alike = dict[object, Outline](), dict[tuple[Node | None, Axes], object](), Counter[object]()
    routes, last_route = (
        {node.inputs[1] for node in graph.nodes if isinstance(node.op, ops.Dot) and node.op.experts},
        None,
    )
    for node in graph.nodes:
        if node in routes:
            phases[last_route := node] = Outline(len(phases), (), [node], is_route=True)
            continue
        if isinstance(node.op, ops.Dot):
            dot = node.op
            key: object = (
                node.inputs,
                dot.over,
                layouts.get(dot),
                last_route,
                dot.experts and (dot.experts, node.axes),
            )
            alike[key] += 1
            key = key, (alike[key] - 1) // _MOST_DOTS
            task_axes = dot.batch
            if isinstance(node.inputs[0].op, ops.Gain):
                normed[node.inputs[0].inputs[0], task_axes] = key
        elif isinstance(node.op, ops.Attend):
            key, task_axes = node, without(node.axes, node.op.query + node.op.value)
        elif isinstance(node.op, ops.Search):
            key, task_axes = node, node.axes[1:2]
        elif isinstance(node.op, ops.LogSumExp):
            key = node.inputs[0]
        elif isinstance(node.op, ops.Relay):
            task_axes = node.op.task_axes
            key = normed.get((squared(node.inputs[0]), task_axes), node)
        else:
            continue
        phases.setdefault(key, Outline(len(phases), task_axes, [])).nodes.append(node)
    return list(phases.values())


def _owner(phase: Outline, node: Node) -> Owner:
    return Owner(
        phase, None if isinstance(phase.nodes[0].op, ops.Cached) else phase.row_sets.index(node.axes), node.axes
    )


def _extend_owners(graph: Graph, phases: list[Outline], owners: dict[Node, Owner]) -> dict[Node, int]:
    """Move each elementwise op to the owners of its last input. Gives the last phase on which each node depends."""
    needs = {node: phase.index for phase in phases for node in phase.nodes}
    needs |= dict.fromkeys(graph.stores, len(phases))  # so that nothing made of a state leaves its relay
    for node in graph.nodes:
        needs.setdefault(node, max((needs[source] for source in node.inputs), default=-1))
        if isinstance(node.op, ops.Published) and _has_rows(node.inputs[0], owners):
            owners[node] = owners[node.inputs[0]]
        split = [owners[source] for source in node.inputs if source in owners]
        if not (isinstance(node.op, ops.Map) and node.dtype == "float" and split):  # a channel's words are floats
            continue
        owner = max(split, key=lambda each: each.phase.index)
        at_hand = all(needs[s] < owner.phase.index or owners.get(s) == owner for s in node.inputs)
        if at_hand and owner.row_set is not None and set(node.axes) == set(owner.axes):
            owners[node] = owner
    return needs


def _has_rows(node: Node, owners: dict[Node, Owner]) -> bool:
    return node in owners and owners[node].row_set is not None


def _unowned(graph: Graph, owners: dict[Node, Owner]) -> set[Node]:
    """Values that need owners, and have none: the logits, what is exchanged or kept, and a sum due at once.

    A sum that only later phases' owners read is delayed: they add it up on their rows, after their own matrices.
    """
    found = {
        node.inputs[0] for node in graph.nodes if isinstance(node.op, ops.Exchange | ops.Keep) and node not in owners
    }
    if not _has_rows(graph.logits, owners) or owners[graph.logits].axes != graph.logits.axes:
        found.add(graph.logits)
    on_owners: set[Node] = set()
    for node in reversed(graph.nodes):
        users = graph.digraph[node]
        if isinstance(node.op, ops.Relay) or (
            isinstance(node.op, ops.Map) and (node in owners or on_owners.issuperset(users))
        ):
            on_owners.add(node)
        elif is_total(node) and node.inputs[0].op != ops.Exchange(direct=True) and not on_owners.issuperset(users):
            found.add(node)
    return found
