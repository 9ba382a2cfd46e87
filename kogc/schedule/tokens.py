"""Adds the token axis to a phase, for a step of several tokens. With one token it adds nothing.

A task's tokens take turns at its instructions, so every sum has the order that it has in decoding, and a window that
wraps within a step needs no further rows. Only a matmul or a route's signal serves them all at once. The turns are then
cut in two there. The operand and the products get a copy for each token, as resident values and channels do; any other
value that crosses the cut is worked out again.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from kogc.ir.graph import Node
from kogc.ir.phases import (
    Compute,
    Epilogue,
    Key,
    Local,
    MatMul,
    Sample,
    Sharing,
    SignalRoute,
    Store,
    most_rows,
)
from kogc.schedule.addresses import Addresses
from kogc.schedule.drafts import Draft
from kogc.schedule.matmuls import matmul_areas
from kogc.schedule.prologue import Access
from kogc.target import Target


def most_tokens(drafts: Iterable[Draft], target: Target) -> int:
    """Tokens take turns at a state, which they cannot do on both sides of a matrix that they share."""
    stores = (access for draft in drafts if draft.matmul for access in draft.accesses)
    return 1 if any(isinstance(access.instruction, Store) for access in stores) else target.step_tokens


def add_token_axis(draft: Draft, tokens: int, addresses: Addresses) -> Draft:
    if tokens == 1:
        return draft
    if isinstance(instruction := draft.accesses[0].instruction, Sample):
        return _with_logits(draft, addresses.resident(1)[instruction.logits])
    if matmul := draft.matmul:
        sharing = _sharing(draft, matmul, target := addresses.target)
        return draft if sharing == "apart" else _around(replace(draft, sharing=sharing), matmul, tokens, target)
    return replace(
        draft, accesses=sorted(draft.accesses, key=lambda access: isinstance(access.instruction, SignalRoute))
    )


def _with_logits(draft: Draft, of_decoding: Local) -> Draft:
    """The programs share one sampler, so each token's logits are brought into the memory that holds decoding's."""
    if of_decoding.is_spilled:
        return draft
    accesses = [replace(access, writes=(*access.writes, "logits")) for access in draft.accesses]
    return replace(draft, accesses=accesses, shapes={**draft.shapes, "logits": Local(0, of_decoding.bytes)})


def _sharing(draft: Draft, matmul: MatMul, target: Target) -> Sharing:
    if not matmul.route:
        return "together"
    stays = any(
        isinstance(each.instruction, Epilogue) and (each.instruction.keeps or each.instruction.reused)
        for each in draft.accesses
    )
    if draft.task_axes[:1] == matmul.route.axes and not stays:
        return "by expert"
    # A GPU's warps add up several experts in one run of sums, whose order only that token's own route can give.
    return "apart" if target.producer_warps else "together"


def _around(draft: Draft, matmul: MatMul, tokens: int, target: Target) -> Draft:
    at = next(i for i, access in enumerate(draft.accesses) if access.instruction is matmul)
    before, shared, after = draft.accesses[:at], draft.accesses[at], draft.accesses[at + 1 :]
    rows = most_rows(draft.partition, tuple(row_set for _, row_set in matmul.dots))
    first = _making(draft, before, matmul.evaluated)
    again = _making(
        draft,
        before,
        [n for each in after if isinstance(each.instruction, Epilogue) for n in each.instruction.outside()],
    )
    areas = matmul_areas(matmul, rows, tokens, target)
    shared = replace(shared, writes=tuple(area for area in matmul.areas if area != "sums"), scratch=("sums",))
    return replace(draft, accesses=[*first, shared, *again, *after], shapes={**draft.shapes, **areas})


def _making(draft: Draft, accesses: Sequence[Access], nodes: list[Node]) -> list[Access]:
    """Those of some instructions that it takes to evaluate these nodes."""
    needed = set[Key](draft.prologue.ancestry(nodes))
    return [
        access
        for access in accesses
        if needed.intersection([access.instruction.node] if isinstance(access.instruction, Compute) else access.writes)
    ]
