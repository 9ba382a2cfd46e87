"""Rewrites the graph so that each step of the schedule is one node. It adds four ops:

    copy        its input, laid out in (and broadcast to) its own axes
    logsumexp   of the scores behind its input, an `attend`
    hop         its input, which blocks compute in shares and publish; `attr` is a Hop
    regroup     a dot's or a hop's rows, unchanged, counted along other axes, so that readers can pin those

and gives `attend` one more batch axis: each split attends over its share of the cache, and plain ops merge the shares.
A `search` is split too, and its axes say which split has which row.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from kogc.cost.choices import Caches, attention_plan
from kogc.ir.builder import Builder, rebuild
from kogc.ir.graph import Attend, Axes, Axis, Graph, Hop, Node, size_of, value_starts_key, without
from kogc.target import Target

_MOST_FACTORED = 200
SPLIT = "#split"


def split_attention(graph: Graph, target: Target) -> Graph:
    def remake(builder: Builder, node: Node, new: Mapping[Node, Node]) -> Node | None:
        if node.op == "search":
            return _search(builder, node, [new[source] for source in node.inputs], target)
        if node.op == "merge":
            parts, sink = (node.inputs[:-1], [new[node.inputs[-1]]]) if node.attr else (node.inputs, [])
            return _attention(builder, parts, sink, new, target)
        if node.op == "attend" and (node is graph.logits or any(user.op != "merge" for user in graph.digraph[node])):
            return _attention(builder, [node], [], new, target)
        return None

    return rebuild(graph, remake)


def _search(builder: Builder, node: Node, inputs: list[Node], target: Target) -> Node:
    search, chunks = node.attr, -(-node.attr.window // target.attention_chunk)
    split = Axis(SPLIT, -(-chunks // -(-chunks // target.blocks)))
    axes = Axis("#round", -(-chunks // split.size)), split, Axis("#row", target.attention_chunk)
    inputs[1] = _copy(builder, "key", inputs[1], search.key)
    return builder.add("search", inputs, axes, attr=search._replace(splits=split.size))


def _copy(builder: Builder, name: str, source: Node, axes: Axes) -> Node:
    builder.names[copy := builder.add("copy", [source], axes, attr=name)] = name
    return copy


def _attention(
    builder: Builder, parts: Sequence[Node], sink: list[Node], new: Mapping[Node, Node], target: Target
) -> Node:
    """The queries of one cache may form teams, each with its own copy of it."""
    inside = [value_starts_key(part) and target.producer_warps > 0 for part in parts]
    attends = [part.attr._replace(inside=each) for part, each in zip(parts, inside, strict=True)]
    first, q = attends[0], new[parts[0].inputs[0]]
    teams, splits = attention_plan(target, tuple(map(_caches, attends)), tuple(axis.size for axis in first.query))
    batch, query = first.batch, first.query
    factors: Axes = ()
    while teams > 1 and teams >= query[0].size:
        batch, query, teams = (*batch, query[0]), query[1:], teams // query[0].size
    if teams > 1:
        axis, done = query[0], dict[Node, Node]()
        factors = Axis("#team", teams), Axis(f"{axis.name} in a team", axis.size // teams)
        batch, query = (*batch, factors[0]), (factors[1], *query[1:])
        q, *sink = (_factored(builder, each, axis, factors, done) for each in (q, *sink))
    shares = [
        _shares(
            builder,
            attend._replace(batch=batch, query=query, splits=split.splits),
            [q, *map(new.__getitem__, part.inputs[1:])],
        )
        for part, attend, split in zip(parts, attends, splits, strict=True)
    ]
    merged, polled = (
        _merged(builder, shares, sink),
        sum(each.size + each.size // size_of(first.value) for each in shares),
    )
    if not any(split.hop for split in splits) and (not shares[1:] or polled <= target.poll_words):
        return builder.view(merged, factors, (axis,)) if factors else merged
    whole = polled // size_of(batch + query) <= target.attention_words
    merged = builder.add("hop", [merged], merged.axes, attr=Hop(batch + query, whole))
    return builder.add("regroup", [merged], parts[0].axes) if factors else merged


def _factored(builder: Builder, node: Node, axis: Axis, parts: Axes, done: dict[Node, Node]) -> Node:
    """A value with an axis in parts. Those go back to where it was published, or a block could not take a slice."""
    if axis not in node.axes:
        return node
    if node not in done:
        axes = tuple(part for each in node.axes for part in (parts if each == axis else (each,)))
        crossed = node.attr.new if node.op == "view" else node.attr if node.op == "concat" else ()
        if node.op == "dot":
            done[node] = builder.add("regroup", [node], axes)
        elif node.op in ("map", "reduce", "view", "concat") and axis not in crossed and len(done) < _MOST_FACTORED:
            done[node] = node
            inputs = [_factored(builder, source, axis, parts, done) for source in node.inputs]
            done[node] = builder.add(node.op, inputs, axes, node.dtype, node.attr)
        else:
            done[node] = builder.view(node, (axis,), parts)
    return done[node]


def _caches(attend: Attend) -> Caches:
    count, queries, key, value = map(size_of, attend[:4])
    row_bytes = 2 * (key if attend.inside else key + value)
    return Caches(count, queries, key, value, row_bytes, attend.window, attend.every, attend.picks)


def _shares(builder: Builder, attend: Attend, inputs: list[Node]) -> Node:
    q, k, v, *search = inputs
    heads, splits = attend.batch + attend.query, attend.splits
    q, k = _copy(builder, "query", q, heads + attend.key), _copy(builder, "key", k, attend.batch + attend.key)
    v = k if attend.inside else _copy(builder, "value", v, attend.batch + attend.value)
    # A head's shares lie together, for the one block that merges them.
    axes = heads + (Axis(SPLIT, splits),) * (splits > 1) + attend.value
    return builder.add("attend", [q, k, v, *search], axes, attr=attend)


def _merged(builder: Builder, shares: list[Node], sink: list[Node]) -> Node:
    """A split with no live rows gives zeros, and a log-sum-exp of minus infinity. One has rows, or there is a sink."""
    attend = shares[0].attr
    if len(shares) == attend.splits == 1 and not sink:
        return shares[0]

    def over_splits(kind: str, terms: list[Node]) -> Node:
        splits = (tuple(axis for axis in term.axes if axis.name == SPLIT) for term in terms)
        parts = [builder.reduce(kind, t, split) if split else t for t, split in zip(terms, splits, strict=True)]
        return functools.reduce(functools.partial(builder.map, "add" if kind == "sum" else kind), parts)

    masses = [builder.add("logsumexp", [each], without(each.axes, attend.value)) for each in shares]
    top = over_splits("max", masses + sink)
    weights = [builder.map("exp", builder.map("sub", mass, top)) for mass in masses + sink]
    terms = [builder.map("mul", each, weight) for each, weight in zip(shares, weights, strict=False)]
    scale = builder.map("div", builder.constant(1), over_splits("sum", weights))
    merged = builder.add(
        "map", [over_splits("sum", terms), scale], attend.batch + attend.query + attend.value, attr="mul"
    )
    builder.names |= dict.fromkeys(shares, "shares") | dict.fromkeys(weights, "weight") | {merged: "attended"}
    return merged
