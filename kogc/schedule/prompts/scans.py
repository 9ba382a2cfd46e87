"""Finds a graph's recurrences, whose tokens must go in order, and slices each among the workers."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import networkx as nx

from kogc.abi.layout import round_up
from kogc.ir import ops
from kogc.ir.axes import Axis
from kogc.ir.graph import Graph, Node, crossed_axes, reduced_axes
from kogc.ir.places import Local
from kogc.ir.prompts import Scan, Slice
from kogc.ir.tiles import PROMPT_RESERVED_BYTES, prompt_warps
from kogc.passes.paths import reductions_reading
from kogc.schedule.addresses import bytes_of
from kogc.target import Target

_LANE_ELEMENTS, _CPU_ELEMENTS = 4, 4096  # of a state, that a worker takes at least


class NoPromptProgram(Exception):
    """The model is sound, but only decoding's own steps can read its prompts."""


def in_order(graph: Graph) -> list[tuple[Node, ...]]:
    """Each node alone, but for those of a recurrence, which stand together, after all that any of them reads.

    If it can, a recurrence takes in the reductions that read its state, so that the state is not kept for every token.
    """
    if not graph.stores:
        return [(node,) for node in graph.nodes]
    for reading in (True, False):
        loops = nx.DiGraph(graph.digraph)
        for state, store in graph.stores.items():
            loops.add_edges_from(
                (end, state) for end in (store, *(reductions_reading(graph, [state]) if reading else ()))
            )
        groups = nx.condensation(loops)
        members: dict[int, list[Node]] = {
            group: sorted(groups.nodes[group]["members"], key=lambda node: node.id) for group in groups
        }
        if all(isinstance(node.op, ops.Small) for nodes in members.values() if nodes[1:] for node in nodes):
            last = {group: nodes[-1].id for group, nodes in members.items()}
            return [tuple(members[group]) for group in nx.lexicographical_topological_sort(groups, last.__getitem__)]
    raise NoPromptProgram("a state's next value waits for a matrix or a cache that reads that state")


def exits_of(graph: Graph, members: Sequence[Node]) -> tuple[Node, ...]:
    inside = set(members)
    exits = tuple(node for node in members if not inside.issuperset(graph.digraph[node]))
    if any(node.dtype != "float" for node in exits):
        raise NoPromptProgram("whole numbers are made of a state")
    return exits


def scan_of(graph: Graph, members: tuple[Node, ...], held: Collection[Node], target: Target) -> Scan:
    """`held` are the members that a worker keeps in its area."""
    nexts = {state: graph.stores[state] for state in members if state in graph.stores}
    for state, store in nexts.items():  # a value that is held anyway needs no copy
        if (value := store.inputs[1]) in held and value.axes == state.axes and value not in (*nexts, *nexts.values()):
            nexts[state] = value if value in members else store
    memory = max(state.op_as(ops.State).rows for state in nexts) * all(
        _forgets(graph.stores[s], members) for s in nexts
    )
    scan, end = Scan(members, exits_of(graph, members), _slices(members, target), {}, False, nexts, memory), 0
    buffers = dict[Node, Local]()
    for node in members:
        if node not in held or (isinstance(node.op, ops.Store) and node not in nexts.values()):
            continue
        buffers[node] = Local(end, round_up(bytes_of(node, scan.own_axes(node)), 32), scan.own_axes(node))
        end = buffers[node].end
    fits = PROMPT_RESERVED_BYTES + prompt_warps(target) * end <= target.shared_bytes
    return replace(scan, locals=buffers, in_shared=target.producer_warps > 0 and fits)


def _forgets(store: Node, members: Collection[Node]) -> bool:
    """Whether it is of a ring whose new rows depend on no state of its scan. kogc/frontend/arrays.py appends so."""
    state, value = store.inputs
    while (
        value.op == ops.Map("select") and value.inputs[2] not in members and isinstance(value.inputs[1].op, ops.Gather)
    ):
        value = value.inputs[1].inputs[0]
        if value is state:
            return state.op_as(ops.State).rows > 0
    return False


def _slices(members: Sequence[Node], target: Target) -> tuple[Slice, ...]:
    """The first axes are cut first, so that what a worker takes lies together."""
    crossed = {axis for node in members for axis in crossed_axes(node) + reduced_axes(node)}
    crossed.update(axis for node in members if isinstance(node.op, ops.Chain) for axis in node.axes)
    largest = max((node for node in members if isinstance(node.op, ops.State)), key=lambda node: node.size)
    least = _LANE_ELEMENTS * target.warp_lanes if target.producer_warps else _CPU_ELEMENTS
    slices, size = list[Slice](), largest.size
    for axis in largest.axes:
        if axis not in crossed and all(axis in node.axes for node in members):
            widths = (each for each in range(1, axis.size) if axis.size % each == 0)
            own = next((each for each in widths if size // axis.size * each >= least), axis.size)
            size = size // axis.size * own
            slices.append(Slice(axis, Axis(f"#outer {axis.name}", axis.size // own), Axis(f"#own {axis.name}", own)))
    return tuple(each for each in slices if each.outer.size > 1)
