"""Gives owners to a residual that no matrix's rows can hold, or every phase would rebuild it from all earlier layers.

Such a value is *carried*: it is normed after its sublayer, or has more axes than what is added to it, or takes in a sum
over ranks that is read directly. Its relay comes at once; or *late*, off the longest path, if the next matrices' blocks
can afford to work it out for themselves.
Where it is too wide for a block to poll, each thing that reads it whole takes a slice, and the results are handed off.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace

from kogc.cost.choices import recomputes
from kogc.ir import ops
from kogc.ir.axes import size_of, without
from kogc.ir.builder import Builder, rebuild
from kogc.ir.graph import Graph, Node
from kogc.ir.instructions import is_long_reduction
from kogc.passes.handoffs.relays import Request, with_relays
from kogc.passes.ownership import Ownership
from kogc.passes.ranks import is_total
from kogc.target import Target

_MOST_LINKS = 5


def relay_carried(graph: Graph, target: Target) -> Graph:
    if not (carried := _relays(graph, target)):
        return graph
    before, (graph, old) = _wide(graph, carried, target.poll_words), with_relays(graph, carried.values())
    wide = {node for node in graph.nodes if old[node if node in old else node.inputs[0]] in before}

    def remake(builder: Builder, node: Node, new: Mapping[Node, Node]) -> Node | None:
        return _sliced(builder, node, [new[source] for source in node.inputs], wide, target)

    return rebuild(graph, remake) if wide else graph


def overgrown(found: Ownership) -> set[Node]:
    """The links of any other long chain of recomputed values, such as a running sum that only the head reads.

    A link is a value with a user that waits for a later phase than it does, or that is first needed in a later one.
    """
    graph, reads = found.graph, dict[Node, float]()
    for node in reversed(graph.nodes):
        reads[node] = min(found.first_uses(node, reads).values(), default=math.inf)
    when = {node: (found.needs[node], reads[node]) for node in graph.nodes if found.is_recomputed(node)}
    before, after, links = dict[Node, int](), dict[Node, int](), set[Node]()  # the most links on any path
    for node in when:
        before[node] = max((before[s] + (when[s] != when[node]) for s in node.inputs if s in when), default=0)
    for node in reversed(when):
        users = [user for user in graph.digraph[node] if user in when]
        after[node] = max((after[user] + (when[user] != when[node]) for user in users), default=0)
        on_chain = (before[node] + 1 + after[user] > _MOST_LINKS for user in users if when[user] != when[node])
        if before[node] and node.dtype == "float" and any(on_chain):
            links.add(node)
    return links


def _relays(graph: Graph, target: Target) -> dict[Node, Request]:
    """The values that get owners."""
    found, old = Ownership(graph, {}), {node: node for node in graph.nodes}
    if totals := {node for node in found.unowned() if is_total(node)}:  # as they will be placed
        relayed, old = with_relays(graph, map(Request, totals))
        found = Ownership(relayed, {})
    carried, relays = _carried(found), dict[Node, Request]()
    ready: dict[Node, float] = {}  # the first phase that can poll each carried value
    for node, uses in reversed(carried.items()):
        reader = found.phases[int(first := min(uses.values()))].nodes[0]
        later = {old[user] for user in uses if isinstance(user.op, ops.Small) and uses[user] > first}
        polled, made = _ingredients(found, node, {each for each, phase in ready.items() if phase <= first})
        # A relay that comes at once adds up the ranks' terms too, in place of the relay that they would take.
        saves_a_relay = not polled <= old.keys() and not any(map(is_long_reduction, made))
        can_wait = later and isinstance(reader.op, ops.Dot) and reader.id > node.id and size_of(node.axes[:-1]) == 1
        terms = max(-(-sum(each.size for each in polled) // node.size), 2)
        is_late = bool(can_wait) and not saves_a_relay and recomputes(target, node.size, terms)
        request, ready[node] = Request(old[node], node.axes[:-1]), first + is_late
        relays[old[node]] = request._replace(readers=later, after=old[reader]) if is_late else request
    sums = _long_sums(found, carried, target.poll_words)
    return relays | {old[node]: Request(old[node], node.axes[:-1]) for node in sums}


def _carried(found: Ownership) -> dict[Node, dict[Node, float]]:
    """Recomputed values that a phase reads, and that also go round it into a later such value on the same axes.

    Each comes with the first phase that works out each of its users.
    """
    reads, carried = dict[Node, float](), dict[Node, dict[Node, float]]()
    for node in reversed(found.graph.nodes):
        uses = found.first_uses(node, reads)
        first = reads[node] = min(uses.values(), default=math.inf)
        if (
            isinstance(node.op, ops.Map)
            and node.dtype == "float"
            and found.is_recomputed(node)
            and found.needs[node] >= 0
        ):
            later = _same_values(found.graph, node, carried, found.is_recomputed)
            if any(found.needs[each] >= first for each in later if set(each.axes) == set(node.axes)):
                carried[node], reads[node] = uses, found.needs[node] + 1
    return carried


def _long_sums(found: Ownership, carried: Collection[Node], words: int) -> Iterator[Node]:
    """Sums of vectors within an operand, whose terms are too many for each of its blocks to poll."""
    in_operand = {node.inputs[0] for node in found.graph.nodes if isinstance(node.op, ops.Dot)}
    for node in reversed(found.graph.nodes):
        if node not in in_operand or node in carried or not found.is_recomputed(node):
            continue
        is_sum = node.op in (ops.Map("add"), ops.Map("sub")) and node.dtype == "float" and node.axes
        if is_sum and all(node.axes[-1] in term.axes and found.needs[term] >= 0 for term in node.inputs):
            terms = [each.size for each in _ingredients(found, node, carried)[0] if node.axes[-1] in each.axes]
            if len(terms) > 1 and sum(terms) > max(words, 2 * node.size - 1):
                yield node
                continue
        in_operand.update(node.inputs)


def _ingredients(found: Ownership, value: Node, carried: Collection[Node]) -> tuple[set[Node], set[Node]]:
    """What a block polls to work a carried value out, and what it recomputes on the way."""
    polled, made, pending = set[Node](), set[Node](), list(value.inputs)
    while pending:
        if (node := pending.pop()) in found.owners or node in carried:
            is_derived = (
                node in found.owners and isinstance(node.op, ops.Map) and len(set(node.inputs)) == 1
            )  # as squares are
            polled.add(node.inputs[0] if is_derived else node)
        elif node not in made and found.needs[node] >= 0:
            made.add(node)
            pending += node.inputs
    return polled, made


def _sliced(builder: Builder, node: Node, inputs: list[Node], wide: Collection[Node], target: Target) -> Node | None:
    """A dot or a reduction across a wide value's leading axes, in shares that each poll a slice of it."""
    if not isinstance(node.op, ops.Dot | ops.Reduce):
        return None
    source, over = node.inputs[0], node.op.over
    if source not in wide or node in wide or node.inputs[1:] or set(source.axes[:-1]) <= set(node.axes):
        return None
    if isinstance(node.op, ops.Reduce) and size_of(over) <= target.poll_words:
        return builder.add(ops.Relay(node.axes[:-1]), [builder.like(node, inputs)], node.axes)
    if not (slices := over[:-1]):
        return None
    if isinstance(node.op, ops.Dot):
        dot = replace(node.op, over=over[-1:], batch=node.op.batch + slices)
        terms = builder.add(dot, inputs, dot.batch + without(node.axes, dot.batch))
        return builder.reduce("sum", terms, slices)
    terms = builder.reduce(node.op.kind, inputs[0], over[-1:])
    return builder.reduce(node.op.kind, builder.add(ops.Relay(terms.axes, True), [terms], terms.axes), slices)


def _same_values(graph: Graph, start: Node, relays: Collection[Node], passes: Callable[[Node], bool]) -> set[Node]:
    """What such ops make of a value without shrinking it, as far as the next relays."""
    found, pending, size = set[Node](), list(graph.digraph[start]), start.size
    while pending:
        if (node := pending.pop()) not in found and passes(node) and node.size >= size:
            found.add(node)
            pending += () if node in relays else graph.digraph[node]
    return found


def _wide(graph: Graph, carried: Collection[Node], words: int) -> set[Node]:
    """Carried values that no block should poll whole, and what is made of them without shrinking."""
    values = (node for node in carried if node.size > words)
    return {
        each
        for n in values
        for each in (n, *_same_values(graph, n, carried, lambda each: isinstance(each.op, ops.Small)))
    }
