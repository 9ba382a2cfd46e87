"""Sizes the prompt program's buffers, and places them by liveness. A life is counted in barriers, so none is added."""

from __future__ import annotations

from kogc.abi.layout import round_up
from kogc.abi.structs import LINE_BYTES, WORD_BYTES
from kogc.ir import ops
from kogc.ir.axes import size_of
from kogc.ir.graph import Node
from kogc.ir.prompts import Barrier, Buffer, PromptModule, Scan, Value, Work
from kogc.ir.tiles import longer_window, operand_bytes, query_bytes, workers_of
from kogc.schedule.memory import allocate
from kogc.schedule.prompts.steps import is_sent


def place_buffers(module: PromptModule, tokens: int, carry: Buffer) -> dict[Value, Buffer]:
    """The carry starts the work memory, and the ranks' counts of their barriers start the peer buffer."""
    found, lives = dict[Value, Buffer](), (dict[Value, tuple[int, int, int]](), dict[Value, tuple[int, int, int]]())
    passed = [0, 0]  # barriers of any kind, and among ranks
    for step in module.steps:
        passed = [passed[0] + (step.barrier > 0), passed[1] + (step.barrier == Barrier.AMONG_RANKS)]
        for value in (access.value for access in step.accesses):
            if not isinstance(node := value.of, Node):
                continue
            if isinstance(node.op, ops.Keep | ops.Carry):
                found[value] = carry
                continue
            if value not in found:
                found[value] = _sized(module, step.work, node, value, tokens)
            own, now = lives[is_sent(value)], passed[is_sent(value)]
            own[value] = found[value].bytes, own[value][1] if value in own else now, now
    flags = round_up(WORD_BYTES * module.decoding.target.ranks, LINE_BYTES)
    offsets = allocate(lives[False], carry.bytes) | allocate(lives[True], flags)
    return {value: buffer._replace(offset=offsets.get(value, 0)) for value, buffer in found.items()}


def for_each(count: int, size: int, peer_buffer: bool = False) -> Buffer:
    return Buffer(0, round_up(count * round_up(size, 32), LINE_BYTES), round_up(size, 32), peer_buffer)


def _sized(module: PromptModule, work: Work, node: Node, value: Value, tokens: int) -> Buffer:
    target = module.decoding.target
    match node.op:
        case _ if value.part == "areas" and isinstance(work, Scan):
            return for_each(workers_of(target), round_up(work.area, LINE_BYTES))
        case ops.Picks(phase):
            rows = round_up(module.cache(phase).window, 64)
            return for_each(workers_of(target), 4 * rows) if value.part == "areas" else for_each(tokens, rows // 8)
        case ops.Window(phase):
            attention = module.attention(phase)
            attend = attention.node.op_as(ops.Attend)
            chunks = longer_window(target, attend, tokens) // target.attention_chunk * size_of(attend.batch)
            return for_each(1, chunks * attention.chunk_bytes)
        case ops.Sorted(experts):
            return for_each(1, 4 * (experts + 1 + tokens * node.inputs[0].size))
        case ops.Operand(layout):
            return for_each(tokens, operand_bytes(node.op, node.size // layout.columns))
        case ops.Queries(key):
            return for_each(tokens, query_bytes(target, node.op, node.size // key))
    count = 2 if value.part == "whole" else round_up(tokens, target.ranks) if is_sent(value) else tokens
    return for_each(count, 4 * node.size, is_sent(value))
