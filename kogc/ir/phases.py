"""A program's phases. In each, every block runs the instructions for each of its tasks and tokens."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from kogc.ir.axes import Axes
from kogc.ir.graph import Node, cache_of
from kogc.ir.instructions import Attention, Instruction, MatMul, Rejoin, awaited
from kogc.ir.places import Key, Local, Partition, Task, most_rows

# How a step's tokens share a phase's matmul.
#   apart      There is none to share, or there is one token. Each takes its turn at the whole phase. Only a route's
#              signal, which then comes last, is for all.
#   together   Each takes its turn at what comes before the matmul, the matmul serves all of them, and each takes its
#              turn at what comes after it. On a GPU, the turns before it come again for each panel. Where tokens
#              add up several experts, there is a pass for each expert; or if those share a panel, for each token.
#   by expert  The same, for each group of the tokens that picked the experts of a task's slot.
# A turn that has buffers of its own ends in a barrier, since the next token takes them over. So does a shared
# matmul.
Sharing = Literal["apart", "together", "by expert"]


@dataclass(frozen=True, eq=False)
class Phase:
    name: str
    layer: int | None
    task_axes: Axes
    partition: Partition
    instructions: tuple[Instruction, ...]
    locals: Mapping[Key, Local]
    sharing: Sharing = "apart"
    runs_on: bool = False  # or else each task ends in a barrier
    # If not 0, the turns after any matmul go side by side, each with so many threads and its own copy of every buffer.
    team: int = 0
    spread: bool = False  # the turns, one for each task and token, are dealt over all the blocks
    takers: int = 1  # so many blocks take each task of a shared matmul, from its own on, and share the tokens

    @property
    def title(self) -> str:
        return self.name if self.layer is None else f"layer {self.layer}: {self.name}"

    @functools.cached_property
    def matmul(self) -> MatMul | None:
        return next((instruction for instruction in self.instructions if isinstance(instruction, MatMul)), None)

    @property
    def moves(self) -> bool:
        """Whether other blocks than a task's own may take its turns."""
        return self.sharing == "by expert" or self.spread or self.takers > 1

    @property
    def follows_runs(self) -> bool:
        """Whether its matmul streams each expert of a dispatch table once, for all the tokens that picked it."""
        adds_apart = self.sharing == "together" and self.matmul and self.matmul.layout.kept_apart > 1
        return self.sharing == "by expert" or bool(adds_apart)

    @property
    def taken(self) -> Partition:
        """With a task for each taker."""
        return _repeated(self.partition, self.takers) if self.takers > 1 else self.partition

    @functools.cached_property
    def prelude(self) -> tuple[Instruction, ...]:
        """With its Rejoin."""
        ends = (place + 1 for place, each in enumerate(self.instructions) if isinstance(each, Rejoin))
        return self.instructions[: next(ends, 0)]

    @property
    def polls_ahead(self) -> bool:
        """Whether each token's operand can be asked for while the one before it is put in place."""
        if self.sharing == "apart" or not (matmul := self.matmul) or self.instructions[0] is not matmul:
            return False
        own_gains = self.sharing == "by expert" and matmul.norm and set(matmul.norm.gain.axes) & set(self.task_axes)
        return matmul.direct and not own_gains

    @property
    def most_rows(self) -> int:
        """That a task streams."""
        return most_rows(self.partition, tuple(row_set for _, row_set in self.matmul.dots)) if self.matmul else 0

    def waits(self) -> Iterator[Node]:
        for instruction in self.instructions:
            yield from awaited(instruction)


@functools.lru_cache(maxsize=256)
def _repeated(partition: Partition, times: int) -> Partition:
    tasks = (task._replace(block=task.block + further) for task in partition.tasks for further in range(times))
    return Partition(tuple(tasks), partition.bounds)


def dealing_order(phase: Phase) -> list[Task]:
    """Of a spread phase. The first shares of all caches come first, since a short sequence has rows in only those."""
    splits = next((cache_of(each.node).splits for each in phase.instructions if isinstance(each, Attention)), 1)
    return sorted(phase.partition.tasks, key=lambda task: task.item % splits)


def has_spread_window(phase: Phase) -> bool:
    return phase.spread and any(isinstance(each, Attention) and each.saved is not None for each in phase.instructions)
