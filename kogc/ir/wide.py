"""A schedule's wide step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from kogc.ir.graph import Node
from kogc.ir.phases import Local, Phase
from kogc.target import Target

# How a wide step's tokens share a phase. `apart`: each runs all of it in turn. `together`: one pass over its matrices
# serves them all. `union`: the experts that they picked go to the tasks, and each serves those that picked it.
Sharing = Literal["apart", "together", "union"]


class Plan(NamedTuple):
    """Where a block lists the experts that a wide step's tokens picked. It is the step's `number`th route, from 1."""

    route: Node
    number: int
    local: Local


def operand_skew(target: Target) -> int:
    """Bytes between the operands of a wide step's tokens, which put them in different banks, or cache sets.

    `ldmatrix` serves eight neighbouring lanes at once. CDNA serves lanes of two quarters of a wave together, whose
    columns are already 32 bytes apart.
    """
    return 32 if target.warp_lanes == 32 else 64


def plan_bytes(tokens: int, slots: int) -> int:
    """The size of the `Plan` of templates/wide.h."""
    return tokens * slots * (18 + 2 * tokens)


@dataclass(frozen=True, eq=False)
class WidePhase:
    """Each token runs `first`. If they share its Multiply, which is then its last step, each goes on to run `rest`."""

    sharing: Sharing
    first: Phase
    rest: Phase | None = None
    plan: Plan | None = None  # that its matrices follow; with no matrices, that it makes
    partials: Local | None = None  # the shared Multiply's work area

    @property
    def parts(self) -> tuple[Phase, ...]:
        return (self.first, self.rest) if self.rest else (self.first,)

    def buffers(self) -> list[Local]:
        own = (local for part in self.parts for local in part.locals.values())
        return [*own, *filter(None, [self.partials, self.plan and self.plan.local])]


@dataclass(frozen=True, eq=False)
class Wide:
    """A step over up to `tokens` of a prompt. It only feeds the caches, and divides shared memory in its own way."""

    tokens: int
    phases: tuple[WidePhase, ...]
    vote: Phase
    resident_bytes: int  # from one token's kept values to the next one's
    local_bytes: int
    ring_bytes: int
