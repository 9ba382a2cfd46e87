"""Checks a schedule from its instructions and addresses alone, trusting nothing that the scheduler worked out."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from kogc.abi.structs import WORD_BYTES
from kogc.base.errors import ScheduleFault
from kogc.ir.graph import Node, cache_of
from kogc.ir.instructions import Attention, LoadState, MatMul, SignalRoute, Store, is_keep
from kogc.ir.phases import Phase
from kogc.ir.schedule import Program, Schedule
from kogc.ir.sizes import versions_of
from kogc.verify.handoffs import check_handoffs
from kogc.verify.shared_memory import check_shared_memory
from kogc.verify.streams import check_streams


def verify(schedule: Schedule) -> None:
    _check_memories(schedule)
    for module in schedule.modules:
        check_handoffs(module)
        for program in module.programs:
            _check_routes(module, program)
            _check_state(module, program)
            check_shared_memory(module, program)
        check_streams(module)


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
    for number, phase in enumerate(program.phases):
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
        keeps = not program.drafts and any(map(is_keep, phase.instructions))
        if (keeps or any(_spans(schedule, phase))) and number >= program.prompt_phases:
            raise ScheduleFault("prompt steps skip a phase that writes a cache or a state")
    if _state_writes(program) != _state_writes(schedule.decode):
        raise ScheduleFault("the programs share the state, but write it otherwise")


def _spans(schedule: Schedule, phase: Phase) -> Iterator[tuple[int, int]]:
    """Of the state."""
    copies = versions_of(schedule.target) * len(phase.partition.tasks)
    for each in phase.instructions:
        if isinstance(each, LoadState):
            yield each.offset, each.offset + copies * each.stride
        elif isinstance(each, Attention):
            yield each.cache, each.cache + each.cache_bytes
            cache = cache_of(each.node)
            if each.saved is not None:
                yield each.saved, each.saved + copies * each.chunk_bytes // schedule.target.attention_chunk
            elif schedule.step_tokens > 1 and cache.window < schedule.graph.context // cache.every:
                raise ScheduleFault(f"`{phase.title}` cannot take back a draft's row of its window")


def _check_memories(schedule: Schedule) -> None:
    """The model and its drafter share the state and the channels."""
    rows, words = schedule.carry_shape
    spans = [span for each in schedule.modules for phase in each.decode.phases for span in _spans(each, phase)]
    spans += [(schedule.carry, schedule.carry + 2 * rows * words * WORD_BYTES)] * (words > 0)
    if any(end > begin for (_, end), (begin, _) in pairwise([*sorted(spans), (schedule.state_bytes, 0)])):
        raise ScheduleFault("two caches or states overlap, or one lies outside their memory")
    if not schedule.drafter:
        return
    for own in schedule.channels.values():
        others = (each for each in schedule.drafter.channels.values() if each.peer_buffer == own.peer_buffer)
        if any(each.offset < own.offset + own.span for each in others):
            raise ScheduleFault("a stale tag: the drafter writes one of the model's channels")
    if schedule.drafter.step_tokens != schedule.step_tokens:
        raise ScheduleFault("the model and its drafter have steps of different widths")


def _state_writes(program: Program) -> list[object]:
    writes = Attention | Store
    return [
        (phase.partition, instruction)
        for phase in program.phases
        for instruction in phase.instructions
        if isinstance(instruction, writes)
    ]
