"""Puts into a graph the relays that a rule asks for."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

from kogc.ir import ops
from kogc.ir.axes import Axes
from kogc.ir.graph import Graph, Node


class Request(NamedTuple):
    value: Node
    task_axes: Axes = ()
    readers: Collection[Node] | None = None  # those of its users that read the relay, if not all do
    after: Node | None = None  # the relay follows this node, if not the value itself


def with_relays(graph: Graph, requests: Iterable[Request]) -> tuple[Graph, dict[Node, Node]]:
    """Also gives the old node that each new one stands for. Whatever reads a late relay moves behind it."""
    wanted, following = {each.value: each for each in requests}, dict[Node, list[Request]]()
    for each in wanted.values():
        following.setdefault(each.after or each.value, []).append(each)

    def reads_relay(user: Node, source: Node) -> bool:
        return source in wanted and ((readers := wanted[source].readers) is None or user in readers)

    places: dict[Node, int] = {}
    for node in graph.nodes:
        waits = (wanted[source].after for source in node.inputs if reads_relay(node, source))
        places[node] = max([2 * node.id, *(places[s] for s in node.inputs), *(2 * n.id + 1 for n in waits if n)])

    nodes, new, relays = list[Node](), dict[Node, Node](), dict[Node, Node]()
    for node in sorted(graph.nodes, key=places.__getitem__):
        inputs = tuple(relays[source] if reads_relay(node, source) else new[source] for source in node.inputs)
        nodes.append(new.setdefault(node, replace(node, id=len(nodes), inputs=inputs)))
        for value, task_axes, *_ in following.get(node, ()):
            relays[value] = replace(value, id=len(nodes), op=ops.Relay(task_axes), inputs=(new[value],))
            nodes.append(relays[value])

    # A relay that all users read takes its value's place.
    standing = new | {value: relays[value] for value, each in wanted.items() if each.readers is None}
    names = {to[node]: name for to in (standing, relays) for node, name in graph.names.items() if node in to}
    origins = {to[node]: origin for to in (standing, relays) for node, origin in graph.origins.items() if node in to}
    made = replace(graph, nodes=tuple(nodes), logits=standing[graph.logits], names=names, origins=origins)
    return made, {each: node for node, each in new.items()}
