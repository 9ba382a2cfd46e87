"""Adds the token axis to a phase, for a step of several tokens. With one token it adds nothing.

A task's tokens take turns at its instructions, so every sum has the order that it has in decoding, and a window that
wraps within a step needs no further rows. Only a matmul or a route's signal serves them all at once. The turns are then
cut in two there. The operand and the products get a copy for each token, as resident values and channels do; any other
value that crosses the cut is worked out again.

A GPU's block is a chain of latencies, and most turns leave most of its warps idle. So the turns go side by side: on
blocks that the phase leaves idle, or else in teams of threads. Teams may also make a matmul's operands, in a prelude.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

from kogc.abi.layout import round_up
from kogc.abi.structs import WORD_BYTES
from kogc.cost.choices import deals
from kogc.cost.work import streamed_bytes
from kogc.ir import ops
from kogc.ir.graph import Node
from kogc.ir.instructions import (
    Attention,
    Compute,
    Epilogue,
    FreshRow,
    MatMul,
    Receive,
    Rejoin,
    Sample,
    SignalRoute,
    Store,
    may_deal,
    may_move,
)
from kogc.ir.phases import Sharing
from kogc.ir.places import FRESH_ROWS, Key, Local, most_rows
from kogc.schedule.addresses import Addresses
from kogc.schedule.drafts import Draft
from kogc.schedule.matmuls import matmul_areas
from kogc.schedule.memory import ALIGNMENT, Room
from kogc.schedule.prologue import Access
from kogc.schedule.teams import USUAL_TOKENS, Teams, lone_warps, teams_for, written_by
from kogc.target import Target

_TEAMS_SHARE = 0.55  # of shared memory, that a phase may fill for its teams' sake. The ring needs the rest


def most_tokens(drafts: Iterable[Draft], target: Target) -> int:
    """Tokens take turns at a state, which they cannot do on both sides of a matrix that they share."""
    stores = (access for draft in drafts if draft.matmul for access in draft.accesses)
    return 1 if any(isinstance(access.instruction, Store) for access in stores) else target.step_tokens


def add_token_axis(draft: Draft, tokens: int, addresses: Addresses, room: Room) -> Draft:
    if tokens == 1:
        return draft
    if isinstance(instruction := draft.accesses[0].instruction, Sample):
        return _with_logits(draft, addresses.resident(1)[instruction.logits])
    target = addresses.target
    spare = min(room.end - room.start, int(_TEAMS_SHARE * target.shared_bytes))
    if matmul := draft.matmul:
        shared = replace(draft, sharing=_sharing(draft, matmul), takers=_takers(draft, matmul, tokens, target))
        return _around(shared, matmul, tokens, target, spare)
    accesses = sorted(draft.accesses, key=lambda access: isinstance(access.instruction, SignalRoute))
    draft = replace(draft, accesses=accesses)
    spread = _spread(draft, tokens, target, spare)
    return spread or _with_teams(draft, teams_for(draft, accesses, tokens, target, spare))


def _with_teams(draft: Draft, teams: Teams | None) -> Draft:
    return replace(draft, team=teams.size, shapes={**draft.shapes, **teams.shapes}) if teams else draft


def _spread(draft: Draft, tokens: int, target: Target, spare: int) -> Draft | None:
    """With its turns dealt over the blocks, if it has blocks to spare and keeps nothing in them."""
    *before, last = draft.accesses
    if not isinstance(attention := last.instruction, Attention):
        moves = all(may_move(each.instruction) for each in draft.accesses)
        has_blocks = target.producer_warps and len(draft.partition.tasks) * tokens <= target.blocks
        return replace(draft, spread=True) if moves and has_blocks else None
    node, attend = attention.node, attention.node.op
    if not isinstance(attend, ops.Attend) or not may_deal(attention, tokens, target) or not deals(target, attend):
        return None
    (query, *row), size = node.inputs[:3], tokens * attention.chunk_bytes // target.attention_chunk
    adding = [*_making(draft, before, row), Access(FreshRow(node), draft.prologue.reads(row), (FRESH_ROWS,))]
    attending = [*_making(draft, before, [query]), replace(last, reads=draft.prologue.reads([query]) | {FRESH_ROWS})]
    teams = lone_warps(draft, adding[:-1], tokens, target, spare)
    if not teams or written_by(adding) & written_by(attending):
        return None
    accesses, shapes = [*adding, Access(Rejoin(teams.size)), *attending], {FRESH_ROWS: Local(0, size), **teams.shapes}
    return replace(draft, accesses=accesses, shapes={**draft.shapes, **shapes}, spread=True)


def _with_logits(draft: Draft, of_decoding: Local) -> Draft:
    """The programs share one sampler, so each token's logits are brought into the memory that holds decoding's."""
    if of_decoding.is_spilled:
        return draft
    accesses = [replace(access, writes=(*access.writes, "logits")) for access in draft.accesses]
    return replace(draft, accesses=accesses, shapes={**draft.shapes, "logits": Local(0, of_decoding.bytes)})


def _sharing(draft: Draft, matmul: MatMul) -> Sharing:
    moves = all(may_move(each.instruction) for each in draft.accesses)
    return "by expert" if matmul.route and draft.task_axes[:1] == matmul.route.axes and moves else "together"


def _takers(draft: Draft, matmul: MatMul, tokens: int, target: Target) -> int:
    """Idle blocks after each task's own take some of its tokens, if its rows are less to read than their operands."""
    if matmul.route or not target.producer_warps or not all(may_move(each.instruction) for each in draft.accesses):
        return 1
    rows = most_rows(draft.partition, tuple(row_set for _, row_set in matmul.dots))
    polled = WORD_BYTES * matmul.layout.columns * (target.ranks if matmul.terms else 1)
    if streamed_bytes(matmul.layout, rows) > polled * USUAL_TOKENS:
        return 1
    blocks = [task.block for task in draft.partition.tasks]
    return max(min(tokens, *(later - block for block, later in pairwise([*blocks, target.blocks]))), 1)


def _around(draft: Draft, matmul: MatMul, tokens: int, target: Target, spare: int) -> Draft:
    at = next(i for i, access in enumerate(draft.accesses) if access.instruction is matmul)
    before, shared, after = draft.accesses[:at], draft.accesses[at], draft.accesses[at + 1 :]
    rows = most_rows(draft.partition, tuple(row_set for _, row_set in matmul.dots))
    first = _making(draft, before, matmul.evaluated)
    epilogues = (each.instruction for each in after if isinstance(each.instruction, Epilogue))
    again = _making(draft, before, [node for each in epilogues for node in each.outside() if node not in each.early])
    areas = matmul_areas(matmul, rows, tokens, target)
    shared = replace(shared, writes=tuple(area for area in matmul.areas if area != "sums"), scratch=("sums",))
    last, held = [*again, *after], sum(round_up(area.end, ALIGNMENT) for area in areas.values())
    draft = replace(draft, accesses=[*first, shared, *last], shapes={**draft.shapes, **areas})
    # A scalar in a register could not outlast a prelude.
    if first and draft.sharing == "together" and all(each.writes for each in first) and not again:
        lasting = written_by(first) & shared.reads
        taken = tokens * sum(round_up(draft.shapes[key].bytes, ALIGNMENT) for key in lasting)
        teams = teams_for(draft, first, tokens, target, spare, lasting)
        if teams and taken + held + sum(draft.shapes[key].bytes for key in written_by(last)) <= spare:
            accesses, held = [*first, Access(Rejoin(teams.size)), shared, *last], held + taken
            draft = replace(draft, accesses=accesses, shapes={**draft.shapes, **teams.shapes})
    return _with_teams(draft, teams_for(draft, last, tokens, target, max(spare - held, 0)))


def _making(draft: Draft, accesses: Sequence[Access], nodes: Iterable[Node]) -> list[Access]:
    """Those of some instructions that it takes to evaluate these nodes."""
    needed, found = set[Key](draft.prologue.ancestry(nodes)), list[Access]()
    for access in accesses:
        if isinstance(each := access.instruction, Receive):
            wanted = tuple(node for node in each.nodes if node in needed)
            found += [Access(Receive(wanted), set(), wanted)] * bool(wanted)
        elif needed.intersection([each.node] if isinstance(each, Compute) else access.writes):
            found.append(access)
    return found
