"""The schedule: the phases that every block walks, and the memory that they use."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from kogc.ir import ops
from kogc.ir.graph import Graph, Node
from kogc.ir.phases import Channel, Local, Multiply, Phase, SignalRoute, Spill, awaited, published
from kogc.ir.wide import Wide
from kogc.target import Target


class Collective(NamedTuple):
    """An exchange between ranks, and the phases that send it and first wait for it."""

    node: Node
    sent: int
    awaited: int
    delayed: bool  # matrices stream in between


@dataclass(frozen=True, eq=False)
class Schedule:
    graph: Graph  # one rank's, after the scheduler's rewrites
    target: Target
    vocab: int  # of all ranks together, without padding
    phases: tuple[Phase, ...]  # the last one chooses the token
    prompt_phases: int  # a step whose logits nobody wants runs this many, then the last
    channels: Mapping[Node, Channel]
    resident: Mapping[Node, Local]  # own rows, routes, and values of the position, that outlive their phase
    tables: Mapping[int, tuple[int, str]]  # for each weight that is not streamed, its offset and format
    table_bytes: int
    state_bytes: int
    channel_words: int
    peer_buffer_words: int
    local_bytes: int
    ring_bytes: int
    spill: Spill
    wide: Wide | None = None

    @property
    def step_tokens(self) -> int:
        return self.wide.tokens if self.wide else 1

    @property
    def shared_bytes(self) -> int:
        """That a block needs. With no producer warps, the ring is the data cache."""
        kinds: list[Schedule | Wide] = [self, self.wide or self]
        return max(each.local_bytes + each.ring_bytes * (self.target.producer_warps > 0) for each in kinds)

    @property
    def handoffs(self) -> int:
        """Grid-wide waits on a token's longest path."""
        return sum(self.handoffs_by_phase())

    def handoffs_by_phase(self) -> list[int]:
        """How many of those each phase adds. The last one's are the grid barrier's."""
        depth: dict[Node, int] = {}
        deepest, added = 0, []
        for phase in self.phases[:-1]:
            added.append(max((deepest, *(depth[node] + 1 for node in phase.waits()))) - deepest)
            deepest += added[-1]
            depth |= {node: deepest for step in phase.steps for node in published(step)}
        return [*added, 1 if self.target.ranks == 1 else 2]

    @property
    def routes(self) -> int:
        return sum(isinstance(step, SignalRoute) for phase in self.phases for step in phase.steps)

    @property
    def collectives(self) -> list[Collective]:
        """A token's exchanges, apart from the grid barrier."""
        sent: dict[Node, tuple[int, int]] = {}
        found, streamed = [], 0
        for number, phase in enumerate(self.phases):
            for step in phase.steps:
                streamed += isinstance(step, Multiply)
                for node in awaited(step):
                    if node in sent:
                        start, before = sent.pop(node)
                        found.append(Collective(node, start, number, streamed > before))
                sent |= {node: (number, streamed) for node in published(step) if isinstance(node.op, ops.Exchange)}
        return found

    @property
    def blocking_collectives(self) -> int:
        """For a greedy token, the grid barrier included."""
        return sum(not each.delayed for each in self.collectives) + (self.target.ranks > 1)
