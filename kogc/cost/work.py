"""How much work each instruction of a schedule is, for each task."""

from __future__ import annotations

import functools
from typing import NamedTuple

from kogc.abi.layout import Layout
from kogc.ir import ops
from kogc.ir.axes import size_of
from kogc.ir.graph import Node, cache_of, reduced_axes
from kogc.ir.instructions import (
    Attention,
    Compute,
    Epilogue,
    Instruction,
    MatMul,
    Receive,
    ReceiveRows,
    Sample,
    SelectRows,
    Store,
    polled_for,
)
from kogc.ir.phases import Phase
from kogc.ir.places import Task
from kogc.ir.schedule import Schedule


class Maths(NamedTuple):
    """A loop's elements, the ops that each takes, and whether any of those loads from a table in global memory."""

    elements: int
    ops: int
    loads: bool


def task_rows(instruction: MatMul, task: Task) -> int:
    return sum(task.rows[row_set].length for _, row_set in instruction.dots)


@functools.lru_cache(maxsize=4096)
def streamed_bytes(layout: Layout, rows: int) -> int:
    return layout.substream_bytes(rows) * layout.substreams * layout.slots


def live_rows(node: Node, tokens: int) -> int:
    """Of a cache, over all its splits."""
    cache = cache_of(node)
    return min(tokens // cache.every, cache.window)


def is_needless(search: Node, tokens: int) -> bool:
    return live_rows(search, tokens) <= cache_of(search).picks


def cache_rows(instruction: Attention, task: Task, chunk: int, tokens: int) -> int:
    """Those that a task reads, with any picked rows spread evenly."""
    cache, live = cache_of(instruction.node), live_rows(instruction.node, tokens)
    rounds, rest = divmod(live, chunk * cache.splits)
    rows = rounds * chunk + min(max(rest - task.item % cache.splits * chunk, 0), chunk)
    if isinstance(instruction.node.op, ops.Search):
        return 0 if is_needless(instruction.node, tokens) else rows
    return -(-rows * cache.picks // live) if 0 < cache.picks < live else rows


def polled_words(schedule: Schedule, phase: Phase, instruction: Instruction, tokens: int) -> int:
    """Of 4 bytes, by each task, if every word has arrived when it is first polled."""
    match instruction:
        case Receive():
            return sum(
                size_of(phase.locals[node].axes) * polled_for(node).size // node.size for node in instruction.nodes
            )
        case ReceiveRows(total=Node()):
            return schedule.target.ranks * phase.partition.longest[instruction.row_set]
        case ReceiveRows():
            return size_of(phase.locals[instruction.node].axes)
        case MatMul() if instruction.direct:
            return size_of(instruction.dot.over) * (schedule.target.ranks if instruction.terms else 1)
        case SelectRows() if not is_needless(instruction.search, tokens):
            live = live_rows(instruction.search, tokens)
            return 2 * (live + 4 * max(live - instruction.held, 0))
        case Sample():
            return 4 * (schedule.target.ranks if instruction.across else schedule.target.blocks)
    return 0


def maths_of(schedule: Schedule, phase: Phase, instruction: Instruction) -> Maths | None:
    """The small maths in an instruction, whose unstored inputs are worked out in place."""
    stored = {*phase.locals, *(each.node for each in phase.instructions if isinstance(each, Compute))}

    def inline(nodes: tuple[Node, ...] | list[Node]) -> tuple[int, bool]:
        count, loads = 0, False
        for node in nodes:
            if node in stored or node in schedule.decode.resident or node in schedule.channels:
                count += 1
                continue
            inner, deeper = inline(node.inputs)
            terms = size_of(reduced_axes(node))
            count, loads = (
                count + terms * inner + (not isinstance(node.op, ops.View)),
                loads or deeper or isinstance(node.op, ops.Weight),
            )
        return count, loads

    match instruction:
        case Compute(node) | Store(node):
            place = node.inputs[0] if isinstance(instruction, Store) else node
            local = phase.locals.get(place) or schedule.decode.resident.get(place)
            elements, (count, loads) = size_of(local.axes) if local else 1, inline(node.inputs)
            if isinstance(node.op, ops.Reduce | ops.Combine):
                return Maths(elements * size_of(node.op.over), count + 1, loads)
            if isinstance(node.op, ops.TopK):  # each lane of one warp sorts its terms, and then gives up its best
                each, best = -(-node.op.along.size // schedule.target.warp_lanes), node.op.best.size
                return Maths(1, each * (count + 2 * min(each, best)) + best * schedule.target.warp_lanes // 4, loads)
            return Maths(
                elements,
                count + (2 * len(node.op.formula) if isinstance(node.op, ops.Chain) else 1),
                loads or isinstance(node.op, ops.Weight),
            )
        case MatMul():
            count, loads = inline(instruction.evaluated)
            splits = 2 * (schedule.target.producer_warps > 0)  # into the matrix units' two terms
            # A norm's gains are loaded before the operand's words are polled.
            waits = loads and not instruction.direct
            return Maths(instruction.layout.columns * instruction.layout.slots, count + splits, waits)
        case Epilogue():
            count, loads = (
                inline(instruction.outside())[0],
                inline([n for n in instruction.outside() if n not in instruction.early])[1],
            )
            rows = max(task.rows[instruction.row_set].length for task in phase.partition.tasks)
            dots = sum(isinstance(node.op, ops.Dot) for node in instruction.chain) + bool(instruction.scale)
            stores = sum(
                schedule.target.ranks if isinstance(node.op, ops.Exchange) else 2 for node in instruction.sends
            )
            parts = dots * (schedule.target.consumer_warps - 1)  # each warp's, of a product
            return Maths(rows, count + len(instruction.chain) + stores + parts, loads)
        case Sample():
            return Maths(-(-instruction.logits.size // schedule.target.blocks), 2, False)
    return None
