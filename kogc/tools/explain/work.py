"""How much work each step of a schedule is, for each task."""

from __future__ import annotations

import functools
from typing import NamedTuple

from kogc.abi.layout import Layout
from kogc.ir import ops
from kogc.ir.axes import size_of
from kogc.ir.graph import Node, cache_of, reduced_axes
from kogc.ir.phases import (
    Attention,
    Choose,
    Compute,
    Epilogue,
    Multiply,
    Phase,
    Receive,
    ReceiveNormed,
    ReceiveRows,
    SelectRows,
    Step,
    Store,
    Task,
)
from kogc.ir.schedule import Schedule


class Maths(NamedTuple):
    """A loop's elements, the ops that each takes, and whether any of those loads from a table in global memory."""

    elements: int
    ops: int
    loads: bool


def task_rows(step: Multiply, task: Task) -> int:
    return sum(task.rows[row_set].length for _, row_set in step.dots)


@functools.lru_cache(maxsize=4096)
def streamed_bytes(layout: Layout, rows: int) -> int:
    return layout.substream_bytes(rows) * layout.substreams * layout.slots


def live_rows(node: Node, tokens: int) -> int:
    """Of a cache, over all its splits."""
    cache = cache_of(node)
    return min(tokens // cache.every, cache.window)


def is_needless(search: Node, tokens: int) -> bool:
    return live_rows(search, tokens) <= cache_of(search).picks


def cache_rows(step: Attention, task: Task, chunk: int, tokens: int) -> int:
    """Those that a task reads, with any picked rows spread evenly."""
    cache, live = cache_of(step.node), live_rows(step.node, tokens)
    rounds, rest = divmod(live, chunk * cache.splits)
    rows = rounds * chunk + min(max(rest - task.item % cache.splits * chunk, 0), chunk)
    if isinstance(step.node.op, ops.Search):
        return 0 if is_needless(step.node, tokens) else rows
    return -(-rows * cache.picks // live) if 0 < cache.picks < live else rows


def polled_words(schedule: Schedule, phase: Phase, step: Step, tokens: int) -> int:
    """By each task, if every word has arrived when it is first polled."""
    match step:
        case Receive():
            return sum(size_of(phase.locals[node].axes) for node in step.nodes)
        case ReceiveRows():
            return size_of(phase.locals[step.node].axes)
        case ReceiveNormed():
            return size_of(phase.locals[step.gained].axes)
        case Multiply() if step.direct:
            return size_of(step.dot.over)
        case SelectRows() if not is_needless(step.search, tokens):
            live = live_rows(step.search, tokens)
            return live + 4 * max(live - step.held, 0)
        case Choose():
            return 2 * (schedule.target.ranks if step.across else schedule.target.blocks)
    return 0


def maths_of(schedule: Schedule, phase: Phase, step: Step) -> Maths | None:
    """The small maths in a step, whose unstored inputs are worked out in place."""
    stored = {*phase.locals, *(each.node for each in phase.steps if isinstance(each, Compute))}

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

    match step:
        case Compute(node) | Store(node):
            place = node.inputs[0] if isinstance(step, Store) else node
            local = phase.locals.get(place) or schedule.decode.resident.get(place)
            elements, (count, loads) = size_of(local.axes) if local else 1, inline(node.inputs)
            if isinstance(node.op, ops.Reduce):
                return Maths(elements * size_of(node.op.over), count + 1, loads)
            if isinstance(node.op, ops.TopK):  # one warp takes each round
                each = -(-node.op.along.size // schedule.target.warp_lanes)
                return Maths(1, each * count + node.op.best.size * (2 * each + 12), loads)
            return Maths(
                elements,
                count + (2 * len(node.op.formula) if isinstance(node.op, ops.Chain) else 1),
                loads or isinstance(node.op, ops.Weight),
            )
        case Multiply():
            count, loads = (0, False) if step.direct else inline([step.operand])
            return Maths(step.layout.columns * step.layout.slots, count + 2, loads)
        case ReceiveNormed():
            return Maths(size_of(phase.locals[step.gained].axes), 2, False)
        case Epilogue():
            count, loads = inline(step.outside())[0], inline([n for n in step.outside() if n not in step.early])[1]
            rows = max(task.rows[step.row_set].length for task in phase.partition.tasks)
            return Maths(rows, count + len(step.chain) + len(step.sends), loads)
        case Choose():
            return Maths(-(-step.logits.size // schedule.target.blocks), 2, False)
    return None
