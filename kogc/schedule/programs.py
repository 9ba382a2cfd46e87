"""Divides a block's shared memory for a step of so many tokens: resident values, each phase's buffers, and the ring."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

from kogc.abi.layout import round_up
from kogc.base.errors import KogcError
from kogc.ir.graph import Node
from kogc.ir.instructions import (
    Attention,
    Compute,
    Epilogue,
    Instruction,
    MatMul,
    Receive,
    ReceiveRows,
    SignalRoute,
    Store,
    Sync,
    is_keep,
)
from kogc.ir.phases import Phase
from kogc.ir.places import FRESH_ROWS, SPILLED, Local
from kogc.ir.schedule import Program
from kogc.ir.sizes import RESERVED_BYTES, dispatch_table_bytes
from kogc.schedule.addresses import Addresses
from kogc.schedule.drafts import Draft
from kogc.schedule.memory import Room, allocate, lay_out
from kogc.schedule.tokens import add_token_axis
from kogc.target import Target

_LINE = 128


class DoesNotFit(KogcError):
    """A block's shared memory cannot hold what must be in it."""


def make_program(
    drafts: Sequence[Draft], addresses: Addresses, tokens: int = 1, decoding: Program | None = None
) -> Program:
    """Decoding spills what it must. Several tokens fit if they spill no more, but for on the way to their logits."""
    target, resident = addresses.target, addresses.resident(tokens)
    most_ring = decoding.ring_bytes if decoding else target.ring_bytes
    least_ring = addresses.least_ring if tokens == 1 else _least_ring(target, most_ring)
    room = Room(RESERVED_BYTES, (target.shared_bytes - least_ring) // _LINE * _LINE).after(resident.values())
    experts = _experts(drafts, resident, tokens, room.start)
    room = room.after(experts.values())
    last_write = max((i for i, draft in enumerate(drafts) if _writes_state(draft, not addresses.model)), default=-1)
    everywhere = {node for node, local in resident.items() if local.axes}
    phases, prompt_phases, used = list[Phase](), 0, room
    for number, each in enumerate(drafts):
        draft = add_token_axis(each, tokens, addresses, room)
        instructions, buffers = lay_out(draft.accesses, draft.shapes, everywhere, room, target.warp_lanes)
        phase = Phase(draft.name, draft.layer, draft.task_axes, draft.partition, instructions, buffers, draft.sharing)
        phases.append(replace(phase, team=draft.team, spread=draft.spread, takers=draft.takers))
        used = used.after(buffers.values())
        spills_more = decoding and _spilled_bytes(phases[-1]) > _spilled_bytes(decoding.phases[number])
        if used.start + least_ring > target.shared_bytes or (number <= last_write and spills_more):
            raise DoesNotFit(
                f"this model does not fit {target.name}: with all else spilled, `{phases[-1].title}` still needs "
                f"{round_up(used.start, _LINE) + least_ring:,} bytes of shared memory in a block, and there are "
                f"{target.shared_bytes:,}; in a hardware YAML, lower `slot_bytes` or raise `shared_bytes`"
            )
        if number == last_write:
            prompt_phases = len(phases)
            if tokens > 1 and least_ring:  # a prompt does not pay for the head's buffers with its ring
                room = room._replace(end=(target.shared_bytes - _ring(target, used, most_ring)) // _LINE * _LINE)
    sizes = round_up(used.start, _LINE), _ring(target, used, most_ring), round_up(used.spill - SPILLED, _LINE)
    if tokens == 1:
        phases = [replace(phase, runs_on=_may_run_on(phase, phases[i + 1 :])) for i, phase in enumerate(phases)]
    return Program(tokens, tuple(phases), prompt_phases, resident, experts, *sizes, drafts=bool(addresses.model))


def _spilled_bytes(phase: Phase) -> int:
    return sum(each.end - each.offset for key, each in phase.locals.items() if each.is_spilled and key != FRESH_ROWS)


def _may_run_on(phase: Phase, later: Sequence[Phase]) -> bool:
    """Whether it needs no barrier at its end: it touches only kept rows, and each block's next task starts without."""
    if (
        phase.locals
        or not phase.partition.is_single
        or not all(isinstance(each, ReceiveRows | Epilogue) for each in phase.instructions)
    ):
        return False
    blocks = {task.block for task in phase.partition.tasks}
    for other in later:
        before_barrier = takewhile(lambda each: each != Sync(), other.instructions)
        if not all(map(_reads_no_buffer, before_barrier)):
            return False
        if not (blocks := blocks - {task.block for task in other.partition.tasks}):
            return True
    return False


def _reads_no_buffer(instruction: Instruction) -> bool:
    """Or only those that instructions before it in its phase wrote."""
    is_table = isinstance(instruction, Compute) and instruction.is_table
    return is_table or isinstance(instruction, Receive | ReceiveRows | MatMul)


def _writes_state(draft: Draft, keeps_count: bool) -> bool:
    """A drafter's own carry is read only after a row that has sampled."""
    return any(
        isinstance(instruction, Attention | Store) or (keeps_count and is_keep(instruction))
        for instruction in (access.instruction for access in draft.accesses)
    )


def _ring(target: Target, used: Room, most: int) -> int:
    """The weight ring takes what shared memory is left. With no producer warps, the ring is the data cache."""
    if not target.producer_warps:
        return most
    slots = (target.shared_bytes - round_up(used.start, _LINE)) // target.slot_bytes
    return min(most, min(slots, target.warp_lanes) * target.slot_bytes)  # a lane follows each slot


def _least_ring(target: Target, decoding: int) -> int:
    """For several tokens. It holds any k-tile, wherever that lies among the slots."""
    if not target.producer_warps:
        return 0
    k_tile = 4 * target.tile_rows * target.k_tile_columns
    least = max(target.least_ring_bytes, target.slot_bytes + max(k_tile, target.slot_bytes))
    return min(round_up(least, target.slot_bytes), decoding)


def _experts(drafts: Sequence[Draft], resident: Mapping[Node, Local], tokens: int, start: int) -> dict[Node, Local]:
    """Producers read a dispatch table after consumers have done with it, so only another table may take its place."""
    instructions = ((i, access.instruction) for i, draft in enumerate(drafts) for access in draft.accesses)
    signals = {instruction.route: i for i, instruction in instructions if isinstance(instruction, SignalRoute)}
    if tokens == 1:
        return {route: resident[route] for route in signals}
    last = {draft.matmul.route: i for i, draft in enumerate(drafts) if draft.matmul}
    lives = {route: (dispatch_table_bytes(tokens, route.size), i, last[route]) for route, i in signals.items()}
    return {route: Local(offset, lives[route][0]) for route, offset in allocate(lives, start).items()}
