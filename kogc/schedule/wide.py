"""Derives the wide step, which reads several tokens of a prompt in one pass over the weights.

It keeps the narrow step's partitions, streams and caches. Each token has its own copy of the channels and the resident
values, and takes its turn at the small maths and the caches; only products serve all tokens at once. So every sum has
the order that it has in a narrow step, and a window that wraps within a step needs no further rows.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from kogc.abi.layout import round_up
from kogc.ir.axes import Axes
from kogc.ir.graph import Node
from kogc.ir.phases import RESERVED_BYTES, Compute, Epilogue, Key, Local, Multiply, Phase, SignalRoute, Store
from kogc.ir.schedule import Schedule
from kogc.ir.wide import Plan, Sharing, Wide, WidePhase, operand_skew, plan_bytes
from kogc.schedule.memory import ALIGNMENT, Room, allocate, lay_out
from kogc.schedule.prologue import Access, Prologue
from kogc.target import Target


class Draft(NamedTuple):
    """What a phase was laid out from."""

    accesses: Sequence[Access]
    shapes: Mapping[Key, tuple[int, Axes]]
    prologue: Prologue


class _Parts(NamedTuple):
    """A wide phase whose buffers count from 0."""

    sharing: Sharing
    first: Phase
    rest: Phase | None = None


def widen(schedule: Schedule, drafts: Sequence[Draft]) -> Wide | None:
    """As wide as the target allows and its shared memory holds."""
    target, phases = schedule.target, schedule.phases[: schedule.prompt_phases]
    steps = [step for phase in phases for step in phase.steps]
    products = [phase for phase in phases if phase.multiply]
    # Tokens take turns at a state, which they cannot do on both sides of a matrix that they share.
    if not products or any(isinstance(step, Store) for phase in products for step in phase.steps):
        return None
    parts = _split_all(schedule, phases, drafts)
    made = [node for step in steps if isinstance(step, Epilogue) for node in step.keeps]
    made += [step.node for step in steps if isinstance(step, Compute) and step.node in schedule.resident]
    if any(schedule.resident[node].is_spilled for node in made):  # tokens' copies lie in shared memory
        return None
    ends = (schedule.resident[node].offset + schedule.resident[node].bytes for node in made)
    resident_bytes = round_up(max(ends, default=RESERVED_BYTES) - RESERVED_BYTES, ALIGNMENT)
    for tokens in range(target.step_tokens, 1, -1):
        plans, start = _plans(parts, tokens, RESERVED_BYTES + tokens * resident_bytes)
        vote = replace(
            schedule.phases[-1], locals={"tally": schedule.phases[-1].locals["tally"]._replace(offset=start)}
        )
        placed = [_place(each, plans, tokens, start, target) for each in parts]
        buffers = [local for each in placed for local in each.buffers()] + list(vote.locals.values())
        local_bytes = round_up(max(local.offset + local.bytes for local in buffers), 128)
        if (ring := _ring(schedule, local_bytes)) is not None:
            return Wide(tokens, tuple(placed), vote, resident_bytes, local_bytes, ring)
    return None


def _ring(schedule: Schedule, local_bytes: int) -> int | None:
    """What is left for the ring, if that is enough. Warps read as much of it at once as they do in a narrow step."""
    target, room = schedule.target, schedule.target.shared_bytes - local_bytes
    if not target.producer_warps:
        return schedule.ring_bytes if room >= 0 else None
    step = 4 * target.tile_rows * target.step_columns
    at_once = max(schedule.ring_bytes // target.consumer_warps // step, 1) * step
    least = max(target.wide_ring_bytes, target.slot_bytes + max(min(at_once, 4 * step), target.slot_bytes))
    ring = min(room // target.slot_bytes * target.slot_bytes, schedule.ring_bytes)
    return ring if ring >= min(least, schedule.ring_bytes) else None


def _split_all(schedule: Schedule, phases: Sequence[Phase], drafts: Sequence[Draft]) -> list[_Parts]:
    """There is no room to hold an operand for every token, so each phase that would inherit one receives it."""
    parts, held = list[_Parts](), None
    for number, (phase, draft) in enumerate(zip(phases, drafts, strict=False)):
        if not phase.inherited:
            held = draft if schedule.phases[number + 1].inherited else None
            if held:
                continue
        parts.append(_split(schedule, phase, draft, held))
    return parts


def _split(schedule: Schedule, phase: Phase, draft: Draft, held: Draft | None) -> _Parts:
    def part(accesses: Sequence[Access], *apart: Key) -> Phase:
        shapes = {**(held.shapes if held else {}), **draft.shapes}
        if held and any(access.reads.intersection(phase.inherited) for access in accesses):
            accesses, shapes = [*held.accesses, *accesses], shapes | {key: held.shapes[key] for key in phase.inherited}
        steps, buffers = lay_out(accesses, shapes, {*outliving, *apart}, Room(0))
        return replace(phase, steps=steps, locals=buffers, inherited=())

    outliving = {key for key, local in schedule.resident.items() if local.axes}
    if not phase.multiply or (sharing := _sharing(phase, phase.multiply, schedule.target)) == "apart":
        return _Parts("apart", part(draft.accesses))
    end = next(i for i, access in enumerate(draft.accesses) if access.step is phase.multiply) + 1
    epilogues = [access for access in draft.accesses if isinstance(access.step, Epilogue)]
    # Whatever the epilogue needs is worked out anew, since the prologue's buffers have gone on to other tokens.
    wanted = [
        node for step in phase.steps if isinstance(step, Epilogue) for node in step.outside() if node not in step.early
    ]
    again = draft.prologue.afresh().prepare(wanted)
    return _Parts(sharing, part(draft.accesses[:end], "operand", "products"), part([*again, *epilogues]))


def _sharing(phase: Phase, multiply: Multiply, target: Target) -> Sharing:
    if not multiply.route:
        return "together"
    stays = any(isinstance(step, Epilogue) and (step.keeps or step.reused) for step in phase.steps)
    if phase.task_axes[:1] == multiply.route.axes and not stays:
        return "union"
    # A GPU's warps add up several experts in one run of sums, whose order only that token's own route can give.
    return "apart" if target.producer_warps else "together"


def _plans(parts: Sequence[_Parts], tokens: int, start: int) -> tuple[dict[Node, Plan], int]:
    """A plan for each route that picks matrices within the step, and where the last ends."""
    last = {each.first.multiply.route: i for i, each in enumerate(parts) if each.first.multiply}
    lives = {
        step.route: (plan_bytes(tokens, step.route.size), i, last[step.route])
        for i, each in enumerate(parts)
        for step in each.first.steps
        if isinstance(step, SignalRoute) and step.route in last
    }
    offsets = allocate(lives, start)
    plans = {route: Plan(route, i + 1, Local(offsets[route], life[0])) for i, (route, life) in enumerate(lives.items())}
    return plans, round_up(max((offsets[route] + life[0] for route, life in lives.items()), default=start), ALIGNMENT)


def _place(parts: _Parts, plans: Mapping[Node, Plan], tokens: int, start: int, target: Target) -> WidePhase:
    def moved(phase: Phase) -> Phase:
        own = {key: local._replace(offset=local.offset + start) for key, local in phase.locals.items()}
        return replace(phase, steps=tuple(s for s in phase.steps if not isinstance(s, SignalRoute)), locals=own | areas)

    first, multiply, areas = parts.first, parts.first.multiply, dict[Key, Local]()
    route = multiply.route if multiply else next((s.route for s in first.steps if isinstance(s, SignalRoute)), None)
    plan = plans.get(route) if route else None
    if not multiply or not parts.rest:
        return WidePhase("apart", moved(first), plan=plan)
    layout, rows = multiply.layout, first.most_rows
    if target.producer_warps:
        columns, partials = layout.panel, target.consumer_warps * target.tile_rows
    else:  # it holds whole operands, and keeps each picked matrix's products until it can add them in order
        columns, partials = (
            layout.slots * layout.padded,
            layout.slots * len(layout.panels()) * rows * (layout.slots > 1),
        )
    for name, size in (("operand", 4 * columns + operand_skew(target)), ("products", 4 * rows)):
        areas[name] = Local(start := round_up(start, operand_skew(target)), tokens * size)
        start += round_up(tokens * size, ALIGNMENT)
    # No token's buffers are in use while the matrices stream.
    return WidePhase(parts.sharing, moved(first), moved(parts.rest), plan, Local(start, 4 * tokens * partials))
