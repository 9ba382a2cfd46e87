"""Schedule -> what each block streams, in the order in which it uses it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from kogc.abi.manifest import Part, Piece, Product, Tasks, WideProduct
from kogc.abi.segments import StreamMap, map_streams
from kogc.ir import ops
from kogc.ir.axes import without
from kogc.ir.graph import Node
from kogc.ir.phases import Multiply, Partition, SignalRoute
from kogc.ir.schedule import Schedule
from kogc.ir.wide import Wide


@dataclass(frozen=True)
class StreamPlan:
    partitions: tuple[Tasks, ...]
    products: tuple[Product, ...]
    prompt_products: int
    wide_products: tuple[WideProduct, ...]
    map: StreamMap


def plan_streams(schedule: Schedule) -> StreamPlan:
    partitions: dict[Partition, int] = {}
    products, prompt_products, routes = list[Product](), 0, 0
    for number, phase in enumerate(schedule.phases):
        for step in phase.steps:
            routes += isinstance(step, SignalRoute)
            if isinstance(step, Multiply):
                pieces = tuple(_piece(node, row_set) for node, row_set in step.dots)
                routing = (step.dot.experts, schedule.resident[step.route].offset) if step.route else (0, 0)
                products.append(
                    Product(
                        step.layout, partitions.setdefault(phase.partition, len(partitions)), pieces, routes, *routing
                    )
                )
                prompt_products += number < schedule.prompt_phases
    tasks = tuple(
        tuple((task.block, tuple(rows[:2] for rows in task.rows)) for task in partition.tasks)
        for partition in partitions
    )
    wide = tuple(_wide_products(schedule.wide)) if schedule.wide else ()
    mapped = map_streams(schedule.target, tasks, products, prompt_products, wide, schedule.step_tokens)
    return StreamPlan(tasks, tuple(products), prompt_products, wide, mapped)


def _wide_products(wide: Wide) -> Iterator[WideProduct]:
    routes = 0
    for phase in wide.phases:
        if not phase.first.multiply:
            routes += phase.plan is not None
        elif phase.plan:
            slots, union = phase.plan.route.size, phase.sharing == "union"
            yield WideProduct(routes, phase.plan.local.offset + 4 * wide.tokens * slots * union, slots, union)
        else:
            yield WideProduct(routes, 0, 0, False)


def _piece(node: Node, row_set: int) -> Piece:
    dot = node.op_as(ops.Dot)
    axes = without(node.axes + dot.over, node.inputs[1].axes if dot.experts else ())
    order = tuple(dot.axes.index(axis) for axis in axes if axis in dot.axes)
    repeated, shape = tuple(axis not in dot.axes for axis in axes), tuple(axis.size for axis in axes)
    parts = tuple(Part(axes.index(own), parts, stride, own in dot.over) for own, parts, stride in dot.shards)
    return Piece(dot.weight, order, repeated, shape, row_set, parts)
