"""The verifier's checks on a wide step.

Each token has its own copy of every channel, so the narrow step's order of hand-offs holds for it too, as long as the
wide step does the same things in the same phases. What is new is the use of shared memory.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from kogc.base.errors import ScheduleFault
from kogc.ir.graph import Node
from kogc.ir.phases import (
    RESERVED_BYTES,
    Attention,
    Compute,
    Epilogue,
    LoadState,
    Local,
    Multiply,
    Phase,
    Step,
    Store,
    published,
)
from kogc.ir.schedule import Schedule
from kogc.ir.wide import Wide, WidePhase, plan_bytes
from kogc.verify.shared_memory import check_shared_memory, overlap

_SHARED_AREAS = ("operand", "products")


def check_wide(schedule: Schedule) -> None:
    if wide := schedule.wide:
        _check_work(schedule, wide)
        _check_copies(schedule, wide)
        _check_plans(wide)
        parts = tuple(part for phase in wide.phases for part in _replayed(phase))
        check_shared_memory(replace(schedule, phases=parts, local_bytes=wide.local_bytes, ring_bytes=wide.ring_bytes))


def _effects(phases: Iterable[Phase]) -> list[tuple[object, Step]]:
    kinds = Multiply | Attention | Epilogue | LoadState | Store
    return [(phase.partition, step) for phase in phases for step in phase.steps if isinstance(step, kinds)]


def _check_work(schedule: Schedule, wide: Wide) -> None:
    effects = _effects(part for phase in wide.phases for part in phase.parts)
    if effects != _effects(schedule.phases[: schedule.prompt_phases]):
        raise ScheduleFault("a wide step streams, caches or publishes otherwise than a prompt's narrow step")
    if any(isinstance(step, LoadState) for phase in wide.phases if phase.rest for step in phase.first.steps):
        raise ScheduleFault("a wide step reads a state before the token that comes first has written it")
    sent = set[Node]()
    for phase in wide.phases:
        for node in (node for part in phase.parts for node in part.waits() if node not in sent):
            raise ScheduleFault(f"cycle: `{phase.first.title}` waits in a wide step for `{schedule.graph.name(node)}`")
        sent.update(node for part in phase.parts for step in part.steps for node in published(step))
        if phase.sharing == "union" and any(
            isinstance(s, Epilogue) and (s.keeps or s.reused) for s in phase.parts[-1].steps
        ):
            raise ScheduleFault(f"`{phase.first.title}` keeps rows that another block may work out in a wide step")


def _check_copies(schedule: Schedule, wide: Wide) -> None:
    for phase in wide.phases:
        early = f"early buffer reuse: in a wide step, `{phase.first.title}`"
        for step in (step for part in phase.parts for step in part.steps):
            made = step.keeps if isinstance(step, Epilogue) else (step.node,) if isinstance(step, Compute) else ()
            for local in filter(None, map(schedule.resident.get, made)):
                if local.offset + local.bytes > RESERVED_BYTES + wide.resident_bytes:
                    raise ScheduleFault(f"{early} keeps a value over the next token's")
        for local in (*phase.buffers(), *wide.vote.locals.values()):
            if (
                local.offset < RESERVED_BYTES + wide.tokens * wide.resident_bytes
                or local.offset + local.bytes > wide.local_bytes
            ):
                raise ScheduleFault(f"{early} has a buffer over the kept values, or over the ring")
        for area in (phase.first.locals[name] for name in _SHARED_AREAS if phase.rest):
            if any(local is not area and overlap(area, local) for local in phase.buffers()):
                raise ScheduleFault(f"{early} writes over another token's operand or products")


def _check_plans(wide: Wide) -> None:
    intact, made = dict[Node, Local](), 0
    for phase in wide.phases:
        plan, multiply = phase.plan, phase.first.multiply
        written = [local for local in phase.buffers() if not (plan and multiply and local is plan.local)]
        intact = {route: at for route, at in intact.items() if not any(overlap(at, local) for local in written)}
        if plan and not multiply:
            intact[plan.route], made = plan.local, made + 1
            if plan.number != made or plan.local.bytes < plan_bytes(wide.tokens, plan.route.size):
                raise ScheduleFault(f"`{phase.first.title}` makes a plan out of its turn, or in too little room")
        elif multiply and multiply.route and not (plan and intact.get(multiply.route) == plan.local):
            raise ScheduleFault(f"`{phase.first.title}` streams matrices whose plan has no producer")


def _replayed(phase: WidePhase) -> Iterator[Phase]:
    """One token's parts, of which the second finds the first's products."""
    for part in phase.parts:
        yield replace(part, inherited=("products",) if phase.rest else ())  # type: ignore[arg-type]
