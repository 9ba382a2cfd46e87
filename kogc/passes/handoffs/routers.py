"""Takes an all-reduce's relay out of the way to a route, where no block can afford to read the whole exchange.

The router is cut into slices of its columns, and each block adds up the ranks' terms for its own slice. The route adds
up the slices' products, and their sums of squares, and only then applies the norm's scale. The relay follows the
router, so it arrives with the route.

    x = r + sum(p, ranks)    ->  x = sum(r + p if rank == 0 else p, ranks)
    W @ (gain(x, g) * s(x))  ->  sum(W[slice] @ gain(x, g)[slice], slice) * s(x)
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from kogc.cost.choices import router_slices
from kogc.formats import SCALED
from kogc.ir import ops
from kogc.ir.axes import SLICE, Axis
from kogc.ir.builder import Builder, rebuild
from kogc.ir.graph import Graph, Node
from kogc.ir.instructions import Norm
from kogc.passes.handoffs.relays import Request, with_relays
from kogc.passes.norms import made_by_maps, norm_in
from kogc.passes.ownership import Ownership
from kogc.passes.ranks import adds_up_ranks
from kogc.target import Target


class _Router(NamedTuple):
    norm: Norm
    total: Node  # over ranks, which only additions make the norm's value
    slices: int


def slice_routers(graph: Graph, formats: Sequence[str], target: Target) -> Graph:
    if target.ranks == 1 or not target.producer_warps:
        return graph
    found, routers, totals = Ownership(graph, {}), dict[Node, _Router](), dict[Node, Node]()
    for route in sorted(found.routes, key=lambda node: node.id):
        if (dot := _only_matrix(route)) and formats[dot.op_as(ops.Dot).weight] not in SCALED:
            router = _router(found, dot, target) if _serves_only(found, dot, route) else None
            if router and router.norm.value not in totals:  # any later router of that value reads the relay
                routers[dot], totals[router.norm.value] = router, router.total
    if not routers:
        return graph

    def remake(builder: Builder, node: Node, new: Mapping[Node, Node]) -> Node | None:
        if node in totals:
            return _summed(builder, node, totals[node], new)
        return _sliced(builder, node, routers[node], new) if node in routers else None

    graph = rebuild(graph, remake)
    return with_relays(graph, _late_relays(graph))[0]


def _only_matrix(route: Node) -> Node | None:
    """The product from which a route is worked out, with only small ops between."""
    seen, pending = set[Node](), [route]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += node.inputs if isinstance(node.op, ops.Small) else ()
    sources = [node for node in seen if not isinstance(node.op, ops.Small | ops.Leaf)]
    return sources[0] if len(sources) == 1 and isinstance(sources[0].op, ops.Dot) else None


def _serves_only(found: Ownership, product: Node, route: Node) -> bool:
    """Whether only the route's own phase reads it."""
    seen, pending = found.along(route), [product]
    while pending:
        node = pending.pop()
        is_small = node is product or (isinstance(node.op, ops.Small) and found.needs[node] == found.needs[product])
        if not is_small or node is found.graph.logits:
            return False
        pending += (users := found.graph.digraph[node].keys() - seen)
        seen |= users
    return True


def _router(found: Ownership, node: Node, target: Target) -> _Router | None:
    dot, norm = node.op_as(ops.Dot), norm_in(node.inputs[0])
    if not norm or dot.batch or dot.shards or not norm.value.axes == norm.gain.axes == dot.over == dot.axes[-1:]:
        return None
    scaling = {each for each in made_by_maps(node.inputs[0].inputs[1]) if not isinstance(each.op, ops.Map | ops.Const)}
    total, slices = _total_in(found, norm.value), router_slices(target, norm.value.size, node.size)
    return _Router(norm, total, slices) if total and slices and scaling == {norm.squares} else None


def _total_in(found: Ownership, value: Node) -> Node | None:
    """The relayed sum over ranks that is a value's last term to arrive, if nothing else reads it on the way."""
    others = list[Node]()
    while value.op == ops.Map("add"):
        other, later = sorted(value.inputs, key=found.needs.__getitem__)
        if later.axes != value.axes or len(found.graph.digraph[later]) > 1:
            return None
        others.append(other)
        value = later
    if not adds_up_ranks(value) or value.inputs[0].op != ops.Exchange():
        return None
    return value if all(found.needs[other] < found.needs[value] for other in others) else None


def _redone(builder: Builder, node: Node, old: Node, other: Node, new: Mapping[Node, Node]) -> Node:
    """What the maps that make `node` of `old` would make of another value."""
    if node is old:
        return other
    if node.id < old.id or not isinstance(node.op, ops.Map):
        return new[node]
    return builder.like(node, [_redone(builder, source, old, other, new) for source in node.inputs])


def _summed(builder: Builder, value: Node, total: Node, new: Mapping[Node, Node]) -> Node:
    term = new[(every := total.inputs[0]).inputs[0]]
    is_first = builder.map("eq", builder.add(ops.Rank(), (), (), "int"), builder.constant(0))
    own = builder.add(ops.Map("select"), [is_first, _redone(builder, value, total, term, new), term], term.axes)
    builder.names[own] = "term"
    return builder.like(total, [builder.add(ops.Exchange(direct=True), [own], every.axes)])


def _sliced(builder: Builder, node: Node, router: _Router, new: Mapping[Node, Node]) -> Node:
    dot, (value, gain, squares, scale) = node.op_as(ops.Dot), router.norm
    assert scale
    outer, inner = Axis(SLICE, router.slices), Axis("#in slice", value.size // router.slices)
    x, gains = (builder.view(new[each], dot.over, (outer, inner)) for each in (value, gain))
    own = replace(dot, axes=(*dot.axes[:-1], outer, inner), over=(inner,), batch=(outer,))
    products = builder.add(own, [builder.add(ops.Gain(), [x, gains], x.axes)], (outer, *node.axes))
    sums = builder.add(ops.Relay((outer,)), [builder.reduce("sum", builder.map("mul", x, x), (inner,))], (outer,))
    builder.names[sums] = "squares"
    factor = _redone(builder, scale, squares, builder.reduce("sum", sums, (outer,)), new)
    return builder.map("mul", builder.reduce("sum", products, (outer,)), factor)


def _late_relays(graph: Graph) -> list[Request]:
    requests = []
    for node in graph.nodes:
        if isinstance(node.op, ops.Relay) and node.axes and node.axes[0].name == SLICE:
            (total,) = (view := node.inputs[0].inputs[0].inputs[0]).inputs
            requests.append(Request(total, readers=set(graph.digraph[total]) - {view}, after=node))
    return requests
