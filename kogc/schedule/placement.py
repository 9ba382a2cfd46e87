"""Places each value over blocks: partitions the phases' work, and settles what is published and what is kept.

A hand-off is what it takes to read a split value from anywhere but its owner.
An exchange between ranks is sent from its input's owner, and awaited by whichever phase first reads it.
A route has a phase too, in which every block works it out, once, and keeps it for the matrices that it picks.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from kogc.abi.layout import Layout
from kogc.cost.choices import blocks_for, blocks_with_full_tiles
from kogc.ir import ops
from kogc.ir.axes import Axes, size_of
from kogc.ir.graph import Graph, Node
from kogc.ir.places import Partition
from kogc.passes.ownership import Outline, Owner, Ownership
from kogc.schedule.partitions import partition_chunks, partition_items, partition_rows, spread
from kogc.target import Target

_WHOLE_ITEM_ROWS = 128


@dataclass(frozen=True)
class Placement:
    graph: Graph
    phases: list[Outline]
    owners: dict[Node, Owner]
    chains: dict[tuple[Outline, int | None], list[Node]]  # the nodes owned on each row set, in order
    published: set[Node]
    resident: set[Node]  # kept for a later phase on the same rows
    everywhere: dict[Outline, list[Node]]  # what each route's phase leaves in every block


def place(graph: Graph, layouts: Mapping[ops.Dot, Layout], target: Target) -> Placement:
    found = Ownership(graph, layouts)
    phases, owners, needs = found.phases, found.owners, found.needs
    for phase, used in _blocks_used(phases, layouts, target).items():
        follows_attention = phase.index > 0 and isinstance(phases[phase.index - 1].nodes[0].op, ops.Attend)
        phase.partition = _partition(phase, target, used, follows_attention)
    _recompute_instead(graph, owners, {node for node, phase in needs.items() if phase < 0})
    kept = {
        node
        for node, owner in owners.items()
        if any(_on_rows(user, owner, owners) and owners[user].phase is not owner.phase for user in graph.digraph[node])
    }
    # A running sum is kept after its last term too, so that the last layer needs no code of its own.
    kept |= {
        user
        for node in kept
        for user in graph.digraph[node]
        if user.op == node.op == ops.Map("add") and _on_rows(user, owners[node], owners)
    }
    chains: dict[tuple[Outline, int | None], list[Node]] = {}
    for node in sorted(owners, key=lambda node: node.id):
        chains.setdefault(owners[node][:2], []).append(node)
    everywhere = {phase: _with_route(graph, found.along(phase.nodes[0])) for phase in phases if phase.is_route}
    return Placement(graph, phases, owners, chains, _published(graph, owners), kept | {graph.logits}, everywhere)


def _blocks_used(phases: list[Outline], layouts: Mapping[ops.Dot, Layout], target: Target) -> dict[Outline, int]:
    """Phases with the same rows fill their tiles all together or not at all, so that blocks can keep those rows."""
    used, most = dict.fromkeys(phases, target.blocks), dict[Axes, int]()
    for phase in phases:
        first, rows = phase.nodes[0], sum(node.size for node in phase.dots)
        if phase.is_sliced:  # each block polls all ranks' terms, so it takes a whole tile
            slices = size_of(phase.task_axes)
            used[phase] = slices * min(-(-rows // slices // target.tile_rows), target.blocks // slices)
        elif isinstance(first.op, ops.Dot):
            used[phase] = blocks_for(target, layouts[first.op], rows)
            most[first.axes] = max(most.get(first.axes, 0), blocks_with_full_tiles(target, layouts[first.op], rows))
    return {
        phase: blocks if size_of(phase.task_axes) > 1 else min(blocks, most.get(phase.nodes[0].axes, blocks))
        for phase, blocks in used.items()
    }


def _partition(phase: Outline, target: Target, used: int, follows_attention: bool) -> Partition:
    items, blocks, first = size_of(phase.task_axes), target.blocks, phase.nodes[0]
    if phase.is_route:
        return partition_items(blocks, blocks)
    if isinstance(first.op, ops.Cached):
        return partition_items(blocks, items, int(follows_attention))
    shapes = tuple((size_of(axes) // items, sum(node.axes == axes for node in phase.nodes)) for axes in phase.row_sets)
    if isinstance(first.op, ops.Dot) and first.op.experts and first.inputs[1].axes[0] in phase.task_axes:
        return partition_chunks(blocks, items, shapes[0][0], target.tile_rows)
    # One block takes a relay's item, if one batch of polls can bring all that goes into it.
    whole_items = isinstance(first.op, ops.Relay) and first.op.whole and items > 1 and shapes[0][0] <= _WHOLE_ITEM_ROWS
    return spread(partition_rows(used, items, shapes, whole_items), blocks)


def _with_route(graph: Graph, along: set[Node]) -> list[Node]:
    """Those of the values along a route that later phases read."""
    wanted = (n for n in along if n.axes and any(user not in along or not user.axes for user in graph.digraph[n]))
    return sorted(wanted, key=lambda node: node.id)


def _on_rows(user: Node, owner: Owner, owners: dict[Node, Owner]) -> bool:
    return isinstance(user.op, ops.Map | ops.Published) and user in owners and owners[user].shares_rows(owner)


def _published(graph: Graph, owners: dict[Node, Owner]) -> set[Node]:
    return {
        node for node, owner in owners.items() if not all(_on_rows(user, owner, owners) for user in graph.digraph[node])
    }


def _recompute_instead(graph: Graph, owners: dict[Node, Owner], constant: set[Node]) -> None:
    """Do not publish what readers can make from one value that is published anyway, such as a norm's squares.

    Made from several, it would cost its readers more polls, and a residual would cost them more in each layer.
    """
    polled = {node: {node} for node in _published(graph, owners)} | {node: set[Node]() for node in constant}
    derived = []
    for node in graph.nodes:
        if isinstance(node.op, ops.Map) and node in owners and all(source in polled for source in node.inputs):
            sources = set[Node]().union(*(polled[source] for source in node.inputs))
            if len(sources) == 1:
                polled[node] = sources
                derived.append(node)
    for node in reversed(derived):
        if node is not graph.logits and not any(_on_rows(user, owners[node], owners) for user in graph.digraph[node]):
            del owners[node]
