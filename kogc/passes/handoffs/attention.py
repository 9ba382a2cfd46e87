"""Splits each attention over blocks, as flash-decoding does.

An `Attend` gets one more batch axis: each split attends over its share of the cache, and a `Combine` joins the shares.
A `Search` is split too, and its axes say which split has which row.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from kogc.cost.choices import Caches, attention_plan
from kogc.ir import ops
from kogc.ir.axes import SPLIT, Axes, Axis, size_of, without
from kogc.ir.builder import Builder, rebuild
from kogc.ir.graph import Graph, Node, value_starts_key
from kogc.target import Target

_MOST_FACTORED, _LEAST_SCORE = 200, -1e30


def split_attention(graph: Graph, target: Target) -> Graph:
    def remake(builder: Builder, node: Node, new: Mapping[Node, Node]) -> Node | None:
        if isinstance(node.op, ops.Search):
            return _search(builder, node, [new[source] for source in node.inputs], target)
        if isinstance(node.op, ops.Merge):
            parts, sink = (node.inputs[:-1], [new[node.inputs[-1]]]) if node.op.has_sink else (node.inputs, [])
            return _attention(builder, parts, sink, new, target)
        if isinstance(node.op, ops.Attend) and (
            node is graph.logits or any(not isinstance(user.op, ops.Merge) for user in graph.digraph[node])
        ):
            return _attention(builder, [node], [], new, target)
        return None

    return rebuild(graph, remake)


def _search(builder: Builder, node: Node, inputs: list[Node], target: Target) -> Node:
    search = node.op_as(ops.Search)
    chunks = -(-search.window // target.attention_chunk)
    split = Axis(SPLIT, -(-chunks // -(-chunks // target.blocks)))
    axes = Axis("#round", -(-chunks // split.size)), split, Axis("#row", target.attention_chunk)
    return builder.add(replace(search, splits=split.size), inputs, axes)


def _attention(
    builder: Builder, parts: Sequence[Node], sink: list[Node], new: Mapping[Node, Node], target: Target
) -> Node:
    """The queries of one cache may form groups, each with its own copy of it."""
    inside = [value_starts_key(part) and target.producer_warps > 0 for part in parts]
    attends = [replace(part.op_as(ops.Attend), inside=each) for part, each in zip(parts, inside, strict=True)]
    first, q = attends[0], new[parts[0].inputs[0]]
    groups, splits = attention_plan(target, tuple(map(_caches, attends)), tuple(axis.size for axis in first.query))
    batch, query = first.batch, first.query
    factors: Axes = ()
    while groups > 1 and groups >= query[0].size:
        batch, query, groups = (*batch, query[0]), query[1:], groups // query[0].size
    if groups > 1:
        axis, done = query[0], dict[Node, Node]()
        factors = Axis("#query group", groups), Axis(f"{axis.name} in a query group", axis.size // groups)
        batch, query = (*batch, factors[0]), (factors[1], *query[1:])
        q, *sink = (_factored(builder, each, axis, factors, done) for each in (q, *sink))
    shares = [
        _shares(
            builder,
            replace(attend, batch=batch, query=query, splits=split.splits),
            [q, *map(new.__getitem__, part.inputs[1:])],
        )
        for part, attend, split in zip(parts, attends, splits, strict=True)
    ]
    merged, polled = (
        _merged(builder, shares, sink),
        sum(each.size + each.size // size_of(first.value) for each in shares),
    )
    if not any(split.relay for split in splits) and (not shares[1:] or polled <= target.poll_words):
        return builder.view(merged, factors, (axis,)) if factors else merged
    whole = polled // size_of(batch + query) <= target.attention_words
    merged = builder.add(ops.Relay(batch + query, whole), [merged], merged.axes)
    return builder.add(ops.Regroup(), [merged], parts[0].axes) if factors else merged


def _factored(builder: Builder, node: Node, axis: Axis, parts: Axes, done: dict[Node, Node]) -> Node:
    """A value with an axis in parts. Those go back to where it was published, or a block could not take a slice."""
    if axis not in node.axes:
        return node
    if node not in done:
        axes = tuple(part for each in node.axes for part in (parts if each == axis else (each,)))
        if isinstance(node.op, ops.Dot):
            done[node] = builder.add(ops.Regroup(), [node], axes)
        elif _carries(node, axis) and len(done) < _MOST_FACTORED:
            done[node] = node
            inputs = [_factored(builder, source, axis, parts, done) for source in node.inputs]
            done[node] = builder.add(node.op, inputs, axes, node.dtype)
        else:
            done[node] = builder.view(node, (axis,), parts)
    return done[node]


def _carries(node: Node, axis: Axis) -> bool:
    """Whether an op passes an axis on from its inputs, untouched."""
    match node.op:
        case ops.View(new=new):
            return axis not in new
        case ops.Concat(first, second, joined):
            return axis not in (first, second, joined)
    return isinstance(node.op, ops.Map | ops.Reduce)


def _caches(attend: ops.Attend) -> Caches:
    count, queries, key, value = map(size_of, attend.shape)
    row_bytes = 2 * (key if attend.inside else key + value)
    return Caches(count, queries, key, value, row_bytes, attend.window, attend.every, attend.picks)


def _shares(builder: Builder, attend: ops.Attend, inputs: list[Node]) -> Node:
    q, k, v, *search = inputs
    heads, splits = attend.batch + attend.query, attend.splits
    # A head's shares lie together, for the one block that merges them.
    axes = heads + (Axis(SPLIT, splits),) * (splits > 1) + attend.value
    return builder.add(attend, [q, k, k if attend.inside else v, *search], axes)


def weighted(builder: Builder, whole: Node, mass: Node, other: Node) -> Node:
    """An attention's part of a softmax, by its own log-sum-exp and that of all the rest."""
    odds = builder.map("add", builder.constant(1), builder.map("exp", builder.map("sub", other, mass)))
    return builder.add(ops.Map("mul"), [whole, builder.map("div", builder.constant(1), odds)], whole.axes)


def _merged(builder: Builder, shares: list[Node], sink: list[Node]) -> Node:
    """A split with no live rows gives zeros, and a log-sum-exp of minus infinity. One has rows, or there is a sink."""
    attend = shares[0].op_as(ops.Attend)
    if len(shares) == attend.splits == 1 and not sink:
        return shares[0]

    def splits_of(node: Node) -> Axes:
        return tuple(axis for axis in node.axes if axis.name == SPLIT)

    def over_splits(kind: ops.Reduction, terms: list[Node]) -> Node:
        parts = [builder.reduce(kind, term, splits_of(term)) if splits_of(term) else term for term in terms]
        return functools.reduce(functools.partial(builder.map, "add" if kind == "sum" else kind), parts)

    def log_sum_exp(terms: list[Node]) -> Node:
        if len(terms) == 1 and not splits_of(terms[0]):
            return terms[0]
        top = over_splits("max", [*terms, builder.constant(_LEAST_SCORE)])
        total = over_splits("sum", [builder.map("exp", builder.map("sub", term, top)) for term in terms])
        return builder.map("add", top, builder.map("log", total))

    masses = [builder.add(ops.LogSumExp(), [each], without(each.axes, attend.value)) for each in shares]
    parts, axes = list[Node](), attend.batch + attend.query + attend.value
    for each, mass in zip(shares, masses, strict=True):
        others = [other for other in masses if other is not mass] + sink
        inputs = [each, mass, *([log_sum_exp(others)] if others else [])]
        parts.append(
            builder.add(ops.Combine(splits_of(each)), inputs, axes) if splits_of(each) else weighted(builder, *inputs)
        )
    merged = over_splits("sum", parts)
    builder.names |= dict.fromkeys(shares, "shares") | {merged: "attended"}
    return merged
