"""Replays the prompt program's memory, from its graphs, barriers and addresses alone.

Whatever a step reads must be intact. Two accesses to the same bytes, of which one writes, must have a barrier between
them, unless both go token by token through one value. What other ranks write needs a barrier among the ranks.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kogc.base.errors import ScheduleFault
from kogc.ir import ops
from kogc.ir.graph import Node
from kogc.ir.instructions import Attention, LoadState
from kogc.ir.prompts import Barrier, Buffer, Part, PromptModule, PromptProgram, Scan, StateCopy, Value, Work

_CARRY = "carry"


class _Touch(NamedTuple):
    value: object
    buffer: Buffer
    writes: bool
    by_token: bool

    def meets(self, other: _Touch) -> bool:
        a, b = self.buffer, other.buffer
        return a.peer_buffer == b.peer_buffer and a.offset < b.offset + b.bytes and b.offset < a.offset + a.bytes


def check_prompts(program: PromptProgram) -> None:
    intact, recent, sent = list[_Touch](), list[_Touch](), list[_Touch]()
    for module in program.modules:
        _check_sizes(program, module)
        _check_state(module)
        for step in module.steps:
            recent, sent = [] if step.barrier else recent, [] if step.barrier == Barrier.AMONG_RANKS else sent
            touches, title = list(_touches(module, step.work)), f"the prompt's step `{module.graph.name(step.node)}`"
            for own in touches:
                if not own.writes and not any(each[:2] == own[:2] for each in intact):
                    raise ScheduleFault(f"{title} reads a value that is not there, or has been written over")
                rivals = (each for each in (*recent, *sent) if own.meets(each) and (own.writes or each.writes))
                if any(each.value != own.value or not (own.by_token and each.by_token) for each in rivals):
                    raise ScheduleFault(f"{title} meets another in memory, with no barrier between them")
                if own.writes and any(own.meets(each) and each.value != own.value for each in touches):
                    raise ScheduleFault(f"{title} writes over what it uses")
            for own in (each for each in touches if each.writes):
                intact = [*(each for each in intact if not own.meets(each)), own]
            recent += touches
            sent += (each for each in touches if each.buffer.peer_buffer)


def _touches(module: PromptModule, work: Work) -> Iterator[_Touch]:
    def touch(node: Node, part: Part, writes: bool, by_token: bool = False) -> _Touch:
        value = Value(node, part)
        if not (buffer := module.buffers.get(value)):
            raise ScheduleFault(f"the prompt's `{module.graph.name(node)}` has no buffer")
        if writes and buffer.peer_buffer != isinstance(node.op, ops.Terms | ops.Total | ops.Exchange):
            raise ScheduleFault(f"the prompt's `{module.graph.name(node)}` is in the wrong memory")
        name = _CARRY if isinstance(node.op, ops.Keep | ops.Carry) else value
        return _Touch(name, buffer, writes, by_token and not (writes and buffer.peer_buffer))

    def reads(inputs: Iterable[Node], by_token: bool) -> Iterator[_Touch]:
        seen, pending = set[Node](), list(inputs)
        while pending:
            if (node := pending.pop()) in seen or isinstance(node.op, ops.Append):
                continue
            seen.add(node)
            if isinstance(node.op, ops.Window | ops.Sorted):
                yield touch(node, "whole", False)
            elif Value(node) in module.buffers or not isinstance(node.op, ops.Leaf | ops.Small):
                yield touch(node, "tokens", False, by_token)
            else:
                pending += node.inputs

    if isinstance(work, StateCopy):
        yield touch(work.state, "whole", work.loads)
    elif isinstance(work, Scan):
        yield from reads({source for node in work.members for source in node.inputs} - set(work.members), False)
        yield from (touch(state, "whole", writes) for state in work.nexts for writes in (False, True))
        yield from (touch(node, "tokens", True) for node in work.exits)
        yield from [] if work.in_shared else [touch(work.members[0], "areas", True)]
    else:
        by_token = not isinstance(work.op, ops.Product | ops.Flash | ops.Sorted | ops.Total)
        yield from reads(work.inputs, by_token)
        if isinstance(work.op, ops.Window | ops.Sorted):
            yield touch(work, "whole", True)
        elif not isinstance(work.op, ops.Append):
            yield touch(work, "tokens", True, by_token)
        yield from [touch(work, "areas", True)] if isinstance(work.op, ops.Picks) else []


def _check_sizes(program: PromptProgram, module: PromptModule) -> None:
    for (node, part), buffer in module.buffers.items():
        assert isinstance(node, Node)
        is_plain = part == "tokens" and not isinstance(node.op, ops.Operand | ops.Queries | ops.Picks)
        start, end = (
            (4 * module.decoding.target.ranks, program.peer_buffer_bytes)
            if buffer.peer_buffer
            else (0, program.work_bytes)
        )
        if not start <= buffer.offset <= end - buffer.bytes:
            raise ScheduleFault(f"the prompt's `{module.graph.name(node)}` lies outside its memory")
        if (part == "tokens" and buffer.bytes < program.tokens * buffer.each) or (
            is_plain and buffer.each < 4 * node.size
        ):
            raise ScheduleFault(f"the prompt's `{module.graph.name(node)}` is too small for a chunk")


def _check_state(module: PromptModule) -> None:
    """Each cache, and each copy of a state, is written once. A window is read before that, and other caches after."""
    written, latest, barriers = Counter[object](), dict[int, tuple[type, int]](), 0
    for step in module.steps:
        barriers, work = barriers + bool(step.barrier), step.work
        if isinstance(work, StateCopy):
            written[work.kept] += not work.loads
        elif isinstance(work, Node) and isinstance(op := work.op, ops.Append | ops.Window | ops.Flash | ops.Picks):
            kind, when = latest.get(op.phase, (type(None), -1))
            is_read = isinstance(op, ops.Flash | ops.Picks)
            if when == barriers or (is_read and when < 0) or (isinstance(op, ops.Window) and kind is ops.Append):
                raise ScheduleFault(f"the prompt's step `{module.graph.name(work)}` takes a cache out of turn")
            latest |= {} if is_read else {op.phase: (type(op), barriers)}
            written[op.phase] += isinstance(op, ops.Append)
    for number, phase in enumerate(module.decoding.decode.phases):
        for each in phase.instructions:
            if (
                isinstance(each, Attention | LoadState)
                and written[number if isinstance(each, Attention) else each] != 1
            ):
                raise ScheduleFault(f"the prompt program does not fill the state of `{phase.title}` just once")
