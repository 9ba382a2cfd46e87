"""Groups the graph into stages, and finds which values their owners can compute.

A stage (a group of dots, an attention, a search, or a relay) splits its results among blocks. A value with a *owner*
is split: the stage's owners compute it on their own rows. Any other is recomputed by each block that needs it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from kogc.abi.layout import Layout
from kogc.ir import ops
from kogc.ir.axes import Axes, without
from kogc.ir.graph import Graph, Node
from kogc.ir.phases import Partition
from kogc.passes.ranks import is_total


@dataclass(eq=False)
class Stage:
    index: int
    task_axes: Axes
    nodes: list[Node]
    partition: Partition = field(default_factory=lambda: Partition(()))
    is_route: bool = False

    @property
    def row_sets(self) -> list[Axes]:
        return list(dict.fromkeys(node.axes for node in self.nodes))


class Owner(NamedTuple):
    stage: Stage
    row_set: int | None  # None for attention's results, which leave no rows behind
    axes: Axes

    def shares_rows(self, other: Owner) -> bool:
        if self.row_set is None or other.row_set is None or self.axes != other.axes:
            return False
        return self.stage.partition.bounds[self.row_set] == other.stage.partition.bounds[other.row_set]


class Ownership:
    """None of this depends on how rows are assigned. Dots that `layouts` lacks count as laid out alike."""

    def __init__(self, graph: Graph, layouts: Mapping[ops.Dot, Layout]) -> None:
        self.graph, self.stages = graph, _stages(graph, layouts)
        self.owners = {node: _owner(stage, node) for stage in self.stages if not stage.is_route for node in stage.nodes}
        self.routes = {stage.nodes[0] for stage in self.stages if stage.is_route}
        self.needs = _extend_owners(graph, self.stages, self.owners)  # the last stage on which each node depends

    def is_recomputed(self, node: Node) -> bool:
        return node not in self.owners and isinstance(node.op, ops.Small) and self.needs[node] < len(self.stages)

    def first_uses(self, node: Node, reads: Mapping[Node, float]) -> dict[Node, float]:
        """The first stage that works out each of a node's users. `reads` has that for those with no stage."""
        users = self.graph.digraph[node]
        return {user: self.needs[user] if user in self.owners or user in self.routes else reads[user] for user in users}

    def unowned(self) -> set[Node]:
        return _unowned(self.graph, self.owners)


def _stages(graph: Graph, layouts: Mapping[ops.Dot, Layout]) -> list[Stage]:
    """In the spec's order. Dots that take the same operand in the same way share a stage, but none delays a route."""
    stages: dict[object, Stage] = {}
    routes, last_route = (
        {node.inputs[1] for node in graph.nodes if isinstance(node.op, ops.Dot) and node.op.experts},
        None,
    )
    for node in graph.nodes:
        if node in routes:
            stages[last_route := node] = Stage(len(stages), (), [node], is_route=True)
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
            task_axes = dot.batch
        elif isinstance(node.op, ops.Attend):
            key, task_axes = node, without(node.axes, node.op.query + node.op.value)
        elif isinstance(node.op, ops.Search):
            key, task_axes = node, node.axes[1:2]
        elif isinstance(node.op, ops.LogSumExp):
            key = node.inputs[0]
        elif isinstance(node.op, ops.Relay):
            key, task_axes = node, node.op.task_axes
        else:
            continue
        stages.setdefault(key, Stage(len(stages), task_axes, [])).nodes.append(node)
    return list(stages.values())


def _owner(stage: Stage, node: Node) -> Owner:
    return Owner(
        stage, None if isinstance(stage.nodes[0].op, ops.Cached) else stage.row_sets.index(node.axes), node.axes
    )


def _extend_owners(graph: Graph, stages: list[Stage], owners: dict[Node, Owner]) -> dict[Node, int]:
    """Move each elementwise op to the owners of its last input. Gives the last stage on which each node depends."""
    needs = {node: stage.index for stage in stages for node in stage.nodes}
    needs |= dict.fromkeys(graph.stores, len(stages))  # so that nothing made of a state leaves its relay
    for node in graph.nodes:
        needs.setdefault(node, max((needs[source] for source in node.inputs), default=-1))
        if isinstance(node.op, ops.Published) and _has_rows(node.inputs[0], owners):
            owners[node] = owners[node.inputs[0]]
        if not isinstance(node.op, ops.Map) or not (
            split := [owners[source] for source in node.inputs if source in owners]
        ):
            continue
        owner = max(split, key=lambda each: each.stage.index)
        at_hand = all(needs[s] < owner.stage.index or owners.get(s) == owner for s in node.inputs)
        if at_hand and owner.row_set is not None and set(node.axes) == set(owner.axes):
            owners[node] = owner
    return needs


def _has_rows(node: Node, owners: dict[Node, Owner]) -> bool:
    return node in owners and owners[node].row_set is not None


def _unowned(graph: Graph, owners: dict[Node, Owner]) -> set[Node]:
    """Values that need owners, and have none: the logits, what is exchanged, and a sum over ranks that is due at once.

    A sum that only later stages' owners read is delayed: they add it up on their rows, after their own matrices.
    """
    found = {node.inputs[0] for node in graph.nodes if isinstance(node.op, ops.Exchange) and node not in owners}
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
