"""Programs -> what each block streams, in the order in which it uses it."""

from __future__ import annotations

from collections.abc import Sequence

from kogc.abi.manifest import Fetch, Part, Piece, Product, ProgramPlan, StreamPlan
from kogc.ir import ops
from kogc.ir.axes import without
from kogc.ir.graph import Node
from kogc.ir.instructions import SignalRoute
from kogc.ir.places import Partition
from kogc.ir.schedule import Program


def plan_streams(programs: Sequence[Program]) -> StreamPlan:
    partitions, products = dict[Partition, int](), list[Product]()
    for phase in programs[0].phases:
        if instruction := phase.matmul:
            pieces = tuple(_piece(node, row_set) for node, row_set in instruction.dots)
            partition = partitions.setdefault(phase.partition, len(partitions))
            products.append(Product(instruction.layout, partition, pieces, instruction.dot.experts))
    tasks = tuple(
        tuple((task.block, tuple(rows[:2] for rows in task.rows)) for task in partition.tasks)
        for partition in partitions
    )
    return StreamPlan(tasks, tuple(products), tuple(map(_program_plan, programs)))


def _program_plan(program: Program) -> ProgramPlan:
    routes, fetches = list[int](), list[Fetch]()
    for number, phase in enumerate(program.phases):
        routes += [number for instruction in phase.instructions if isinstance(instruction, SignalRoute)]
        if instruction := phase.matmul:
            route = (program.experts[instruction.route].offset, instruction.route.size) if instruction.route else (0, 0)
            fetches.append(Fetch(number, *route, phase.follows_runs, phase.takers))
    return ProgramPlan(program.tokens, program.prompt_phases, len(program.phases), tuple(routes), tuple(fetches))


def _piece(node: Node, row_set: int) -> Piece:
    dot = node.op_as(ops.Dot)
    axes = without(node.axes + dot.over, node.inputs[1].axes if dot.experts else ())
    order = tuple(dot.axes.index(axis) for axis in axes if axis in dot.axes)
    repeated, shape = tuple(axis not in dot.axes for axis in axes), tuple(axis.size for axis in axes)
    parts = tuple(Part(axes.index(own), parts, stride, own in dot.over) for own, parts, stride in dot.shards)
    return Piece(dot.weight, order, repeated, shape, row_set, parts)
