"""Gives each state a relay, whose blocks keep it, so that only what is read out of it is ever handed off.

Every task that reads a state has a private copy of its slice, and works out the next one for itself. That is right
wherever the relays are. A state that feeds only another's relay, as a short convolution's does, needs none of its own.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import permutations

import networkx as nx

from kogc.base.errors import SourceError
from kogc.ir import ops
from kogc.ir.axes import Axes, size_of, without
from kogc.ir.graph import Graph, Node
from kogc.passes.handoffs.relays import Request, with_relays
from kogc.passes.paths import closure, on_the_way, reductions_reading
from kogc.target import Target

_COPIED_SHARE = 8  # a task may copy a state of this share of the words that it may poll


def relay_states(graph: Graph, target: Target) -> Graph:
    if not graph.stores:
        return graph
    if graph.digraph[graph.logits]:  # they feed a state, which must not wait for the relay that gives them owners
        logits = replace(graph.logits, id=len(graph.nodes), op=ops.Relay(), inputs=(graph.logits,))
        graph = replace(graph, nodes=(*graph.nodes, logits), logits=logits)
    inside: dict[Node, set[Node]] = {}  # for each value that leaves by a relay, the users that come before the relay
    fixed: dict[Node, Axes] = {}  # what a state's relay works out, and that relay's task axes
    for states in reversed(_groups(graph)):
        cone = _cone(graph, states)
        exits = [node for node in cone if not cone.issuperset(graph.digraph[node])]
        if any(node.dtype != "float" for node in exits):
            cause = f"indices made from `{graph.name(states[0])}` cannot be used until after its last write"
            raise SourceError(graph.stores[states[0]].where, cause)
        users = {user for node in exits for user in graph.digraph[node]} - cone
        task_axes = _task_axes_downstream(graph, users, fixed)
        if (
            task_axes is None
            or sum(size_of(without(s.axes, task_axes)) for s in states) > target.poll_words // _COPIED_SHARE
        ):
            inside |= {node: cone | inside.get(node, set()) for node in exits}
            task_axes = min((node.axes[:-1] for node in exits), key=len, default=())
        fixed |= dict.fromkeys(cone, task_axes)
    requests: dict[Node, Request] = {}
    for node in graph.nodes:  # a relay comes just before its first reader
        for value in (s for s in node.inputs if s in inside and node not in inside[s] and s not in requests):
            readers = set(graph.digraph[value]) - inside[value]
            requests[value] = Request(value, value.axes[:-1], readers, graph.nodes[node.id - 1])
    return with_relays(graph, requests.values())[0]


def _groups(graph: Graph) -> list[list[Node]]:
    """States that feed one another, in the order of their last writes."""
    feeds: nx.DiGraph[Node] = nx.DiGraph()
    feeds.add_nodes_from(graph.stores)
    for (a, a_store), (b, b_store) in permutations(graph.stores.items(), 2):
        if a.id < b_store.id and b.id < a_store.id and a in on_the_way(graph, a, {b_store}):
            feeds.add_edge(a, b)
    groups = (
        sorted(group, key=lambda state: graph.stores[state].id) for group in nx.strongly_connected_components(feeds)
    )
    return sorted(groups, key=lambda group: graph.stores[group[-1]].id)


def _cone(graph: Graph, states: list[Node]) -> set[Node]:
    """The small ops on states until their stores; and on to the reductions that read them, if nothing else does."""
    ends = reductions_reading(graph, states)
    written = graph.stores[states[-1]].id
    early = closure(
        states, lambda node: (u for u in graph.digraph[node] if isinstance(u.op, ops.Small) and u.id <= written)
    )
    return early.union(*(on_the_way(graph, state, ends) for state in states if ends))


def _task_axes_downstream(graph: Graph, users: set[Node], fixed: Mapping[Node, Axes]) -> Axes | None:
    """The task axes of the relays in which all these values end, if they do."""
    found, seen, pending = list[Axes](), set[Node](), list(users)
    while pending:
        if (node := pending.pop()) in fixed:
            found.append(fixed[node])
        elif node is graph.logits or not isinstance(node.op, ops.Small):
            return None
        elif node not in seen:
            seen.add(node)
            pending += graph.digraph[node]
    return min(found, key=len, default=None)
