"""Sizes the teams in which a GPU's block takes several tokens' turns side by side."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from kogc.abi.layout import round_up
from kogc.ir import ops
from kogc.ir.axes import size_of
from kogc.ir.graph import reduced_axes
from kogc.ir.instructions import Compute, Epilogue, is_long_reduction, suits_a_team
from kogc.ir.places import Key, Local
from kogc.schedule.drafts import Draft
from kogc.schedule.memory import ALIGNMENT
from kogc.schedule.prologue import Access
from kogc.target import Target

_THREAD_BYTES = 128  # of a turn's values. With more for each thread, larger teams are quicker for a few tokens
USUAL_TOKENS = 4  # of a step


class Teams(NamedTuple):
    size: int  # in threads
    shapes: Mapping[Key, Local]  # the turn's buffers, with a copy for each team


def written_by(turn: Iterable[Access]) -> set[Key]:
    return {key for access in turn for key in access.writes}


def teams_for(
    draft: Draft, turn: Sequence[Access], tokens: int, target: Target, spare: int, lasting: Collection[Key] = ()
) -> Teams | None:
    """The smallest that are large enough, and whose buffers fit. What is `lasting` has a copy for each token.

    A team has a thread for each row. A merge of attention's shares has work for all the warps that it can get.
    """
    threads, instructions = target.consumer_warps * target.warp_lanes, [access.instruction for access in turn]
    nodes = [each.node for each in instructions if isinstance(each, Compute)]
    rows = [draft.partition.longest[each.row_set] for each in instructions if isinstance(each, Epilogue)]
    sums = [4 * size_of(reduced_axes(node)) for node in nodes if is_long_reduction(node)]
    work = max([sum(draft.shapes[key].bytes for key in written_by(turn)), *sums])
    merges = any(isinstance(node.op, ops.Combine) for node in nodes)
    least = max(
        *rows, target.warp_lanes, min(-(-work // _THREAD_BYTES), threads // 2), threads // USUAL_TOKENS * merges
    )
    sizes = (1 << bits for bits in range((least - 1).bit_length(), threads.bit_length() - 1))
    return next(filter(None, (_fitted(draft, turn, size, tokens, target, spare, lasting) for size in sizes)), None)


def lone_warps(draft: Draft, turn: Sequence[Access], tokens: int, target: Target, spare: int) -> Teams | None:
    """For a turn that only some tokens take, so that their teams can share no barrier."""
    return _fitted(draft, turn, target.warp_lanes, tokens, target, spare, ())


def _fitted(
    draft: Draft, turn: Sequence[Access], size: int, tokens: int, target: Target, spare: int, lasting: Collection[Key]
) -> Teams | None:
    if not target.producer_warps or not all(suits_a_team(access.instruction) for access in turn):
        return None
    teams = min(target.consumer_warps * target.warp_lanes // size, tokens)
    shapes = {key: draft.shapes[key]._replace(copies=tokens if key in lasting else teams) for key in written_by(turn)}
    return Teams(size, shapes) if sum(round_up(each.end, ALIGNMENT) for each in shapes.values()) <= spare else None
