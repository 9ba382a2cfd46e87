"""Makes the prompt program of a schedule."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from kogc.abi.layout import round_up
from kogc.abi.rows import packing_of
from kogc.abi.structs import LINE_BYTES
from kogc.ir import ops
from kogc.ir.axes import size_of
from kogc.ir.graph import Node, cache_of
from kogc.ir.prompts import Barrier, PromptModule, PromptProgram, RowTable, Scan
from kogc.ir.schedule import Schedule
from kogc.ir.tiles import PROMPT_RESERVED_BYTES, flash_tile, product_area, prompt_warps
from kogc.schedule.prompts.buffers import for_each, place_buffers
from kogc.schedule.prompts.lowering import lowered
from kogc.schedule.prompts.scans import NoPromptProgram
from kogc.schedule.prompts.steps import steps_of

_MEMORY_SHARE = 1 / 48  # of a device's, that a chunk's values may take
_LEAST_TOKENS = 16


def plan_prompts(schedule: Schedule) -> PromptProgram:
    """A chunk has the target's `prompt_tokens`, or as many halvings of that as it takes to fit."""
    target, modules, keeps = schedule.target, list[PromptModule](), False
    for module in reversed(schedule.modules):
        graph = lowered(module, keeps)
        modules.insert(0, PromptModule(module, graph, steps_of(module, graph), {}))
        keeps = graph.only(ops.Carry) is not None
    if not modules[0].steps:
        raise NoPromptProgram("it keeps nothing of a prompt")
    if modules[1:] and (steps := modules[1].steps):  # a drafter's values take the places of the model's
        modules[1] = replace(modules[1], steps=(steps[0]._replace(barrier=Barrier.AMONG_RANKS), *steps[1:]))
    shared = round_up(PROMPT_RESERVED_BYTES + max(size for each in modules for size in _areas(each)), LINE_BYTES)
    if shared > target.shared_bytes:
        raise NoPromptProgram(
            f"its tiles take {shared:,} bytes of shared memory, and there are {target.shared_bytes:,}"
        )
    tokens, kept = min(target.prompt_tokens, schedule.graph.context), modules[0].graph.only(ops.Keep)
    while True:
        carry = for_each(tokens, 4 * kept.size if kept else 0)
        placed = tuple(replace(each, buffers=place_buffers(each, tokens, carry)) for each in modules)
        work, peers = (_end(placed, peer_buffer) for peer_buffer in (False, True))
        if work + peers <= 1e9 * target.costs.memory_gb * _MEMORY_SHARE:
            return PromptProgram(tokens, placed, work, peers * (target.ranks > 1), shared, *_row_tables(placed))
        if (tokens := tokens // 2) < _LEAST_TOKENS:
            raise NoPromptProgram(f"the values of {_LEAST_TOKENS} tokens take too much memory")


def _end(modules: Sequence[PromptModule], peer_buffer: bool) -> int:
    buffers = (each for module in modules for each in module.buffers.values() if each.peer_buffer == peer_buffer)
    return max((each.offset + each.bytes for each in buffers), default=LINE_BYTES)


def _areas(module: PromptModule) -> Iterator[int]:
    """What steps need of a block's shared memory. A CPU also works out rows there, before it converts them."""
    target = module.decoding.target
    yield 0
    for work in (step.work for step in module.steps):
        if isinstance(work, Scan):
            yield work.in_shared * prompt_warps(target) * work.area
        match work.op if isinstance(work, Node) else None:
            case ops.Product():
                yield product_area(target)
            case ops.Flash(phase):
                if not (tile := flash_tile(target, module.attention(phase).node.op_as(ops.Attend))):
                    raise NoPromptProgram("a head of its attention is too wide for a block")
                yield tile.area
            case ops.Operand(layout) if isinstance(work, Node) and not target.producer_warps:
                yield 4 * work.size // layout.columns * layout.padded
            case ops.Append(phase) | ops.Window(phase) if not target.producer_warps:
                attention = module.attention(phase)
                caches = size_of(module.decoding.decode.phases[phase].task_axes) // cache_of(attention.node).splits
                yield 2 * caches * attention.chunk_bytes // target.attention_chunk


def _row_tables(modules: Sequence[PromptModule]) -> tuple[tuple[RowTable, ...], dict[tuple[int, int], int], int]:
    tables, firsts, end = dict[object, tuple[RowTable, int]](), dict[tuple[int, int], int](), 0
    for number, module in enumerate(modules):
        products, extents = module.decoding.streamed.products, module.decoding.streams.extents
        for op in (node.op for node in module.graph.nodes if isinstance(node.op, ops.Product)):
            if (key := (packing_of(products[op.number], extents[op.number]), op.items)) not in tables:
                tables[key], end = (RowTable(number, op.number, op.items), end), end + op.items * op.rows
            firsts[number, op.number] = tables[key][1]
    return tuple(table for table, _ in tables.values()), firsts, end
