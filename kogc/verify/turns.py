"""The verifier's checks on how a step's tokens share a phase: in turn, in teams, or spread over the blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kogc.base.errors import ScheduleFault
from kogc.ir.instructions import (
    Attention,
    Epilogue,
    FreshRow,
    Instruction,
    LoadState,
    Rejoin,
    SignalRoute,
    may_deal,
    may_move,
    suits_a_team,
)
from kogc.ir.phases import Phase
from kogc.ir.places import FRESH_ROWS, Key, Local
from kogc.ir.schedule import Program
from kogc.ir.sizes import operand_copies
from kogc.target import Target

Buffers = Callable[[Sequence[Instruction]], set[Key]]  # the phase's own, that some instructions touch


def overlap(a: Local, b: Local) -> bool:
    return max(a.offset, b.offset) < min(a.end, b.end)


def check_turns(target: Target, program: Program, phase: Phase, buffers: Buffers) -> None:
    prelude, rest, matmul = phase.prelude, phase.instructions[len(phase.prelude) :], phase.matmul
    shared = dict[Key, int]()
    if matmul and phase.sharing != "apart":
        shared = {area: program.tokens for area in matmul.areas if area != "sums"}
        shared["operand"] = operand_copies(target, matmul.layout, program.tokens)
    if program.tokens > 1:
        for turn in prelude, rest:
            _check_copies(phase, buffers(turn), shared)
        if any(isinstance(instruction, SignalRoute) for instruction in phase.instructions[:-1]):
            raise ScheduleFault(f"`{phase.title}` signals a route before every token has had its turn")
    if shared and any(isinstance(instruction, LoadState) for instruction in phase.instructions):
        raise ScheduleFault(f"`{phase.title}` reads a state before the token that comes first has written it")
    if phase.takers > 1 and not (
        phase.sharing == "together" and phase.taken.is_single and phase.taken.tasks[-1].block < target.blocks
    ):
        raise ScheduleFault(f"`{phase.title}` gives tokens to blocks that cannot take them")
    if phase.moves:
        _check_moves(target, program, phase)
    if prelude and isinstance(rejoin := prelude[-1], Rejoin):
        _check_teams(target, program, phase, prelude[:-1], rejoin.team, buffers(prelude) - {FRESH_ROWS})
    if phase.team:
        turn = rest[rest.index(matmul) + 1 :] if matmul else rest
        _check_teams(target, program, phase, turn, phase.team, buffers(turn))


def _check_copies(phase: Phase, keys: set[Key], least: dict[Key, int]) -> None:
    """Other tokens take their turns between any two of one token's, so nothing may share the place of a copy."""
    for key in keys:
        if (local := phase.locals[key]).copies > 1 or key in least:
            others = (phase.locals[other] for other in keys if other != key)
            if local.copies < least.get(key, 0) or any(overlap(local, other) for other in others):
                raise ScheduleFault(f"early buffer reuse: `{phase.title}` writes over another token's buffer")


def _check_moves(target: Target, program: Program, phase: Phase) -> None:
    """Of a phase whose turns other blocks take."""
    for each in phase.instructions:
        if isinstance(each, Attention) and FreshRow(each.node) in phase.prelude:
            copy, size = phase.locals[FRESH_ROWS], program.tokens * each.chunk_bytes // target.attention_chunk
            is_lone = phase.prelude[-1] == Rejoin(target.warp_lanes)
            if not (may_deal(each, program.tokens, target) and is_lone and copy.is_spilled and copy.bytes >= size):
                raise ScheduleFault(f"`{phase.title}` cannot give each turn its own copy of the step's rows")
        elif not may_move(each):
            raise ScheduleFault(f"`{phase.title}` keeps rows that another block may work out")


def _check_teams(
    target: Target, program: Program, phase: Phase, turn: Sequence[Instruction], team: int, keys: set[Key]
) -> None:
    """Their turns run at the same time."""
    rows = (phase.partition.longest[each.row_set] for each in turn if isinstance(each, Epilogue))
    teams = target.consumer_warps * target.warp_lanes // team
    if team % target.warp_lanes or max(rows, default=0) > team or not all(map(suits_a_team, turn)):
        raise ScheduleFault(f"`{phase.title}` needs more than a team of {team} threads for a token")
    if any(phase.locals[key].copies not in (teams, program.tokens) for key in keys):
        raise ScheduleFault(f"early buffer reuse: `{phase.title}` writes over another token's buffer")
