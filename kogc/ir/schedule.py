"""The schedule: the programs that every block walks, and the memory that they use."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from kogc.abi.layout import round_up
from kogc.abi.manifest import StreamPlan
from kogc.abi.segments import StreamMap
from kogc.abi.structs import BLOCK_DRAFTER, HEAD_DRAFTER, MODEL_DRAFTER, NO_DRAFTER
from kogc.ir import ops
from kogc.ir.graph import Graph, Node
from kogc.ir.instructions import MatMul, awaited, published
from kogc.ir.phases import Phase
from kogc.ir.places import Channel, Local
from kogc.ir.sizes import versions_of
from kogc.target import Target


class Collective(NamedTuple):
    """An exchange between ranks, and the phases that send it and first wait for it."""

    node: Node
    sent: int
    awaited: int
    delayed: bool  # matrices stream in between


@dataclass(frozen=True, eq=False)
class Program:
    """The phases of a step of up to so many tokens, and how they divide a block's shared memory."""

    tokens: int
    phases: tuple[Phase, ...]  # the last one samples
    prompt_phases: int  # a step that does not sample runs this many, then the last
    resident: Mapping[Node, Local]  # own rows, routes, and values of the position, that outlive their phase
    experts: Mapping[Node, Local]  # where each route's matmuls find theirs: in the route, or in its dispatch table
    local_bytes: int
    ring_bytes: int
    spill_bytes: int  # of each block's spill area
    drafts: bool = False  # it is a drafter's

    @property
    def name(self) -> str:
        return "draft_" * self.drafts + ("decode" if self.tokens == 1 else "multi_token")

    @functools.cached_property
    def sampled(self) -> set[Node]:
        """The values that only a step that samples publishes."""
        instructions = (each for phase in self.phases[self.prompt_phases :] for each in phase.instructions)
        return {node for instruction in instructions for node in published(instruction)}


@dataclass(frozen=True, eq=False)
class Schedule:
    """The programs share the weights, the state and the channels. Each token of a step has a copy of the channels.

    A learned drafter has a schedule of its own, with its own streams. All else of it lies after the model's in the same
    memories, whose sizes both give.
    """

    graph: Graph  # one rank's, after the scheduler's rewrites
    target: Target
    vocab: int  # of all ranks together, without padding
    programs: tuple[Program, ...]  # decoding, and then the widest step that fits, if that has several tokens
    channels: Mapping[Node, Channel]
    tables: Mapping[int, tuple[int, str]]  # for each weight that is not streamed, its offset and format
    table_bytes: int
    state_bytes: int
    channel_words: int
    peer_buffer_words: int
    streamed: StreamPlan
    streams: StreamMap
    drafter: Schedule | None = None
    carry: int = 0  # where in the state the carries are, if the graph keeps any

    @property
    def modules(self) -> tuple[Schedule, ...]:
        return (self, self.drafter) if self.drafter else (self,)

    @property
    def all_programs(self) -> list[Program]:
        return [program for module in self.modules for program in module.programs]

    @property
    def drafter_kind(self) -> int:
        """As templates/abi.h numbers them."""
        if not self.drafter or not self.graph.only(ops.Keep):
            return MODEL_DRAFTER if self.drafter else NO_DRAFTER
        return HEAD_DRAFTER if self.drafter.graph.only(ops.Keep) else BLOCK_DRAFTER

    @property
    def carry_shape(self) -> tuple[int, int]:
        """The rows of each of the two rings, and a row's words."""
        return 2 * self.step_tokens, round_up(kept.size, 32) if (kept := self.graph.only(ops.Keep)) else 0

    @property
    def most_drafts(self) -> int:
        """A step has room for them, and no two of its rows meet in a window."""
        caches = (node.op for module in self.modules for node in module.graph.nodes if isinstance(node.op, ops.Attend))
        spans = (cache.window * cache.every for cache in caches)
        return min(self.step_tokens, versions_of(self.target), *spans) - 1

    @property
    def decode(self) -> Program:
        return self.programs[0]

    @property
    def step_tokens(self) -> int:
        return self.programs[-1].tokens

    @property
    def shared_bytes(self) -> int:
        """That a block needs. With no producer warps, the ring is the data cache."""
        return max(each.local_bytes + each.ring_bytes * (self.target.producer_warps > 0) for each in self.all_programs)

    @property
    def spill_bytes(self) -> int:
        """From one block's spill area to the next. Nothing in them outlives a step."""
        return max(each.spill_bytes for each in self.programs)

    @property
    def handoffs(self) -> int:
        """Grid-wide waits on a token's longest path."""
        return sum(self.handoffs_by_phase())

    def handoffs_by_phase(self) -> list[int]:
        """How many of those each of decoding's phases adds. The last one's are the grid barrier's."""
        depth: dict[Node, int] = {}
        deepest, added = 0, []
        for phase in self.decode.phases[:-1]:
            added.append(max((deepest, *(depth[node] + 1 for node in phase.waits()))) - deepest)
            deepest += added[-1]
            depth |= {node: deepest for instruction in phase.instructions for node in published(instruction)}
        return [*added, 1 if self.target.ranks == 1 else 2]

    @property
    def collectives(self) -> list[Collective]:
        """A token's exchanges, apart from the grid barrier."""
        sent: dict[Node, tuple[int, int]] = {}
        found, streamed = [], 0
        for number, phase in enumerate(self.decode.phases):
            for instruction in phase.instructions:
                for node in awaited(instruction):
                    if node in sent:
                        start, before = sent.pop(node)
                        found.append(Collective(node, start, number, streamed > before))
                streamed += isinstance(instruction, MatMul)
                sent |= {
                    node: (number, streamed) for node in published(instruction) if isinstance(node.op, ops.Exchange)
                }
        return found

    @property
    def blocking_collectives(self) -> int:
        """For a greedy token, the grid barrier included."""
        return sum(not each.delayed for each in self.collectives) + (self.target.ranks > 1)
