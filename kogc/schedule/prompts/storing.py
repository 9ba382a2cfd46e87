"""Chooses the values that get a buffer. Any other is worked out in place, wherever it is read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from kogc.ir import ops
from kogc.ir.axes import size_of
from kogc.ir.graph import Graph, Node, reduced_axes
from kogc.ir.prompts import is_long

_WORKED_OUT = ops.Map | ops.Gain | ops.Reduce | ops.Concat | ops.Gather


class Storing(NamedTuple):
    stored: set[Node]  # for every token
    held: set[Node]  # by a scan's workers, for the token that they are at


def choose_stored(graph: Graph, groups: Sequence[tuple[Node, ...]]) -> Storing:
    """A value is stored if it would be worked out more than once; or more than twice, if that is one op on buffers."""
    fixed, given = set[Node](), set[Node]()  # the same for all tokens; and read with no arithmetic
    for node in graph.nodes:
        if not isinstance(node.op, ops.Token | ops.Pos | ops.Carry | ops.State) and fixed.issuperset(node.inputs):
            fixed.update([node] * (not _has_step(node)))
        if node in fixed or _has_step(node) or (isinstance(node.op, ops.View) and node.inputs[0] in given):
            given.add(node)
    scan_of = {node: group for group in groups if group[1:] for node in group}
    found, reads = Storing(set(), set()), Counter[Node]()
    for node in reversed(graph.nodes):
        users = graph.digraph[node]
        if node in scan_of and any(scan_of.get(user) is not scan_of[node] for user in users):
            found.stored.add(node)
            reads[node] += node.size
        spare = 2 if given.issuperset(node.inputs) or node.op == ops.Map("neg") else 1
        pays = isinstance(node.op, _WORKED_OUT) and node.dtype == "float" and reads[node] > spare * node.size
        if _has_step(node) or (pays and node not in fixed) or any(isinstance(user.op, ops.Sorted) for user in users):
            (found.held if node in scan_of else found.stored).add(node)
            reads[node] = node.size
        for source in set(node.inputs):
            if source not in scan_of or scan_of[source] is scan_of.get(node):
                reads[source] += _reads(node, source, reads[node])
    return found


def _has_step(node: Node) -> bool:
    own = ops.Chunked | ops.Exchange | ops.Keep | ops.Carry | ops.TopK | ops.Chain | ops.State | ops.Store
    return isinstance(node.op, own) or is_long(node)


def _reads(node: Node, source: Node, elements: int) -> int:
    """Of a source's elements, for so many of a node's."""
    if isinstance(node.op, ops.Append | ops.Window | ops.Picks | ops.Exchange | ops.TopK):
        return source.size
    return elements * size_of(reduced_axes(node))
