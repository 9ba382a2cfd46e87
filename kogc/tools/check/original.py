"""Finds the first value at which a spec, run on the reference, leaves another implementation of its model.

The two share no names, so each value that the original recorded is looked for among the spec's values of its layer.
A right spec need not have them all: it may fuse, absorb or reorder. So a value that is not found counts only if the
values after it bear it out.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import networkx as nx
import numpy as np

from kogc.base.errors import KogcError
from kogc.compiler.model import Model
from kogc.ir import ops
from kogc.ir.arrays import Array
from kogc.ir.graph import Graph, Node
from kogc.reference.interpreter import Reference
from kogc.tools.check.finding import Finding, Gap, explain, varying
from kogc.tools.check.verdict import TOLERANCES, Verdict, compare, row_errors

_TOLERANCE = TOLERANCES["reference"]
_ROUNDING = 1e-5  # two fp32 programs may differ by this much anywhere
_JUMP = 8  # and, up to the tolerance, by this many times what they have so far
_DILUTION = 1000  # how much smaller or larger a fault may be in later values than where it starts
_UNRELATED = 0.7  # from this error on, nearness does not tell which of the spec's values was meant
_MOST_PERMUTED_AXES = 3


class Record(NamedTuple):
    """A module's input or output."""

    module: str  # its path, with which the names of its tensors start
    is_input: bool
    layer: int | None
    values: Array  # [position, element]
    carried: bool = False  # all that a layer or the model passes on


class Trace(NamedTuple):
    name: str
    records: Sequence[Record]  # in the order in which they were made, the logits last


class _Suspect(NamedTuple):
    gap: Gap
    error: float
    doubtful: bool  # the spec may have no such value, or have it in another form


def compare_with(model: Model, ids: Sequence[int], trace: Trace) -> tuple[Verdict, Finding | None]:
    """A fault that is too small to fail the logits may still be found."""
    graph, expected = model.graph, trace.records[-1].values
    if (vocab := expected.shape[1]) != graph.logits.size:
        raise KogcError(f"{trace.name} gives {vocab:,} logits, but the spec's `vocab` is {graph.logits.size:,}")
    search, reference = _Search(graph, trace.records), Reference(graph, model.open_weights())
    reference.observer = search.observe
    found = reference.extend(ids).astype(np.float32)
    verdict, errors = compare(found, expected, _TOLERANCE), row_errors(found, expected)
    telling = errors > (-1 if verdict.passed else _TOLERANCE)  # a fault may show at a few positions only
    gap, agreed = _first_gap(search, telling, min(_typical(errors[telling]), 1))
    if not gap and not verdict.passed:
        gap = Gap(graph.logits, verdict.worst_position, verdict.error_max, f"the logits of {trace.name}")
    return verdict, gap and explain(model, gap, agreed)


def _typical(errors: Array) -> float:
    return float(np.percentile(errors, 90))


def _first_gap(search: _Search, telling: Array, final_error: float) -> tuple[Gap | None, set[Node]]:
    """Also gives the nodes that agree with a record."""
    graph, agreed, suspects, noise = search.graph, set[Node](), list[_Suspect](), 0.0
    owners = _owners(graph)
    weighted = set[str]().union(*owners.values())
    for record, errors in zip(search.records, search.errors, strict=True):
        limit = max(_ROUNDING, final_error / _DILUTION, min(_TOLERANCE, _JUMP * noise))
        scores = {node: _typical(each[telling]) for node, each in errors.items()}
        if equal := [node for node in scores if scores[node] <= limit]:
            error = min(scores.values())
            noise = max(noise, error)
            agreed.update(equal)
            suspects = [
                each
                for each in suspects
                if each.error <= _DILUTION * error
                or not (record.carried or (each.doubtful and nx.has_path(graph.digraph, each.gap.node, equal[0])))
            ]
            continue
        named = not record.is_input and record.module in weighted
        left = [node for node in scores if record.carried or node not in agreed]
        node = min((n for n in left if not named or record.module in owners[n]), key=scores.__getitem__, default=None)
        if node and (named or record.carried or scores[node] < _UNRELATED):
            position = int(np.argmax(errors[node] > limit))
            against = f"the {'input' if record.is_input else 'output'} of `{record.module}`"
            gap = Gap(node, position, float(errors[node][position]), against)
            doubtful = not record.carried and (not named or scores[node] >= _UNRELATED)
            suspects.append(_Suspect(gap, scores[node], doubtful))
    return suspects[0].gap if suspects else None, agreed


class _Search:
    """For each record, the errors at every position of each node that might be it."""

    def __init__(self, graph: Graph, records: Sequence[Record]) -> None:
        self.graph, self.records, self._activations = graph, records, varying(graph)
        self.errors: list[dict[Node, Array]] = [{} for _ in records]
        self._places: dict[tuple[int | None, int], list[int]] = defaultdict(list)
        for number, record in enumerate(records[:-1]):
            self._places[record.layer, record.values.shape[1]].append(number)

    def observe(self, node: Node, positions: Array, value: Array) -> Array:
        if node is self.graph.logits:
            numbers = [*self._places[node.layer, node.size], len(self.records) - 1]
        elif node in self._activations and node.dtype == "float":
            leaves = any(user.layer != node.layer for user in self.graph.digraph[node])
            numbers = [n for n in self._places[node.layer, node.size] if leaves or not self.records[n].carried]
        else:
            return value
        full = np.broadcast_to(value, (len(positions), *(axis.size for axis in node.axes)))
        orders = list(_orders(full)) if numbers else []
        for number in numbers:
            expected = self.records[number].values
            rows = expected[positions]
            order = orders[row_errors(np.stack([order[-1] for order in orders]), rows[-1:]).argmin()]
            self.errors[number].setdefault(node, np.empty(len(expected)))[positions] = row_errors(order, rows)
        return value


def _orders(value: Array) -> Iterator[Array]:
    """The order of a value's axes means nothing in a spec, so each is tried."""
    value = value.reshape(len(value), *(size for size in value.shape[1:] if size > 1))
    dimensions = range(1, value.ndim)
    for order in itertools.permutations(dimensions) if len(dimensions) <= _MOST_PERMUTED_AXES else [dimensions]:
        yield value.transpose(0, *order).reshape(len(value), -1)


def _owners(graph: Graph) -> dict[Node, set[str]]:
    """For each value, the modules whose tensors its last op uses, directly or by way of constants."""
    owners, activations = dict[Node, set[str]](), varying(graph)
    for node in graph.nodes:
        owners[node] = set().union(*(owners[source] for source in node.inputs if source not in activations))
        if isinstance(node.op, ops.Weight | ops.Dot):
            tensor = graph.weights[node.op.weight].tensors[0]
            owners[node].add(re.sub(r"[._](weight|bias)$", "", tensor))
    return owners
