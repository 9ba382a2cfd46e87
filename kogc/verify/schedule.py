"""Checks a schedule from its instructions and addresses alone, trusting nothing that the scheduler worked out."""

from __future__ import annotations

from itertools import pairwise

from kogc.base.errors import ScheduleFault
from kogc.ir.graph import Node
from kogc.ir.phases import (
    Attention,
    LoadState,
    MatMul,
    SignalRoute,
    Store,
)
from kogc.ir.schedule import Program, Schedule
from kogc.verify.handoffs import check_handoffs
from kogc.verify.shared_memory import check_shared_memory
from kogc.verify.streams import check_streams


def verify(schedule: Schedule) -> None:
    check_handoffs(schedule)
    for program in schedule.programs:
        _check_routes(schedule, program)
        _check_state(schedule, program)
        check_shared_memory(schedule, program)
    check_streams(schedule)


def _check_routes(schedule: Schedule, program: Program) -> None:
    """A producer waits for routes by their numbers, so each block must signal every one, once and in order."""
    signalled: list[Node] = []
    for phase in program.phases:
        for instruction in phase.instructions:
            if isinstance(instruction, SignalRoute):
                signalled.append(instruction.route)
                everyone = [task.block for task in phase.partition.tasks] == list(range(schedule.target.blocks))
                if instruction.number != len(signalled) or not everyone:
                    raise ScheduleFault(f"`{phase.title}` is not signalled by every block, in its turn")
            elif isinstance(instruction, MatMul) and instruction.route and instruction.route not in signalled:
                raise ScheduleFault(f"`{phase.title}` streams matrices whose route has no producer")


def _check_state(schedule: Schedule, program: Program) -> None:
    spans = list[tuple[int, int]]()
    for number, phase in enumerate(program.phases):
        own = [
            (instruction.cache, instruction.cache + instruction.cache_bytes)
            for instruction in phase.instructions
            if isinstance(instruction, Attention)
        ]
        loaded = {
            instruction.node: (instruction.offset, instruction.stride)
            for instruction in phase.instructions
            if isinstance(instruction, LoadState)
        }
        stored = {
            instruction.node.inputs[0]: (instruction.offset, instruction.stride)
            for instruction in phase.instructions
            if isinstance(instruction, Store)
        }
        if loaded != stored or any(stride < phase.locals[node].bytes for node, (_, stride) in loaded.items()):
            raise ScheduleFault(f"`{phase.title}` reads a state that has no producer, or writes another's")
        own += [(at, at + len(phase.partition.tasks) * stride) for at, stride in loaded.values()]
        if own and number >= program.prompt_phases:
            raise ScheduleFault("prompt steps skip a phase that writes a cache or a state")
        spans += own
    if any(end > begin for (_, end), (begin, _) in pairwise([*sorted(spans), (schedule.state_bytes, 0)])):
        raise ScheduleFault("two caches or states overlap, or one lies outside their memory")
    if _state_writes(program) != _state_writes(schedule.decode):
        raise ScheduleFault("the programs share the state, but write it otherwise")


def _state_writes(program: Program) -> list[object]:
    writes = Attention | Store
    return [
        (phase.partition, instruction)
        for phase in program.phases
        for instruction in phase.instructions
        if isinstance(instruction, writes)
    ]
