"""Adds the token axis to a phase, for a step of several tokens. With one token it adds nothing.

A task's tokens take turns at its steps, so every sum has the order that it has in decoding, and a window that wraps
within a step needs no further rows. Only a matmul or a route's signal serves them all at once. The turns are then cut
in two there. The operand and the products get a copy for each token, as resident values and channels do; any other
value that crosses the cut is worked out again.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from kogc.ir.graph import Node
from kogc.ir.phases import (
    Choose,
    Compute,
    Epilogue,
    Key,
    Local,
    Multiply,
    Sharing,
    SignalRoute,
    Store,
    most_rows,
)
from kogc.schedule.addresses import Addresses
from kogc.schedule.drafts import Draft, matmul_areas
from kogc.schedule.prologue import Access
from kogc.target import Target


def most_tokens(drafts: Iterable[Draft], target: Target) -> int:
    """Tokens take turns at a state, which they cannot do on both sides of a matrix that they share."""
    stores = (access for draft in drafts if draft.multiply for access in draft.accesses)
    return 1 if any(isinstance(access.step, Store) for access in stores) else target.step_tokens


def add_token_axis(draft: Draft, tokens: int, addresses: Addresses) -> Draft | None:
    """None for a phase that only receives for later ones: there is no room to hold that for every token."""
    if tokens == 1:
        return draft
    if draft.holds:
        return None
    if isinstance(step := draft.accesses[0].step, Choose):
        return _with_logits(draft, addresses.resident(1)[step.logits])
    if holder := draft.holder:
        reads = set[Key]().union(*(access.reads for access in draft.accesses))
        received = [access for access in holder.accesses if reads.intersection(access.writes)]
        shapes = {**draft.shapes, **{key: holder.shapes[key] for access in received for key in access.writes}}
        draft = replace(draft, accesses=[*received, *draft.accesses], shapes=shapes, holder=None)
    if multiply := draft.multiply:
        sharing = _sharing(draft, multiply, target := addresses.target)
        return draft if sharing == "apart" else _around(replace(draft, sharing=sharing), multiply, tokens, target)
    return replace(draft, accesses=sorted(draft.accesses, key=lambda access: isinstance(access.step, SignalRoute)))


def _with_logits(draft: Draft, of_decoding: Local) -> Draft:
    """The programs share one sampler, so each token's logits are brought into the memory that holds decoding's."""
    if of_decoding.is_spilled:
        return draft
    accesses = [replace(access, writes=(*access.writes, "logits")) for access in draft.accesses]
    return replace(draft, accesses=accesses, shapes={**draft.shapes, "logits": Local(0, of_decoding.bytes)})


def _sharing(draft: Draft, multiply: Multiply, target: Target) -> Sharing:
    if not multiply.route:
        return "together"
    stays = any(isinstance(each.step, Epilogue) and (each.step.keeps or each.step.reused) for each in draft.accesses)
    if draft.task_axes[:1] == multiply.route.axes and not stays:
        return "by expert"
    # A GPU's warps add up several experts in one run of sums, whose order only that token's own route can give.
    return "apart" if target.producer_warps else "together"


def _around(draft: Draft, multiply: Multiply, tokens: int, target: Target) -> Draft:
    at = next(i for i, access in enumerate(draft.accesses) if access.step is multiply)
    before, shared, after = draft.accesses[:at], draft.accesses[at], draft.accesses[at + 1 :]
    rows = most_rows(draft.partition, tuple(row_set for _, row_set in multiply.dots))
    first = _making(draft, before, [] if multiply.direct else [multiply.operand])
    again = _making(
        draft, before, [n for each in after if isinstance(each.step, Epilogue) for n in each.step.outside()]
    )
    areas = matmul_areas(multiply.layout, rows, tokens, target)
    shared = replace(shared, writes=("operand", "products"), scratch=("sums",))
    return replace(draft, accesses=[*first, shared, *again, *after], shapes={**draft.shapes, **areas})


def _making(draft: Draft, accesses: Sequence[Access], nodes: list[Node]) -> list[Access]:
    """Those of some steps that it takes to evaluate these nodes."""
    needed = set[Key](draft.prologue.ancestry(nodes))
    return [
        access
        for access in accesses
        if needed.intersection([access.step.node] if isinstance(access.step, Compute) else access.writes)
    ]
