"""Gives an address to what outlives a phase: channels, caches, tables, and the values that blocks keep."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from kogc.abi.layout import round_up
from kogc.base.errors import KogcError
from kogc.formats import FORMATS, SCALED
from kogc.formats.codes import QUARTER
from kogc.ir import ops
from kogc.ir.axes import Axes, size_of, without
from kogc.ir.graph import Node
from kogc.ir.instructions import polled_for
from kogc.ir.places import SPILLED, Channel, Local
from kogc.ir.schedule import Schedule
from kogc.ir.sizes import RESERVED_BYTES
from kogc.schedule.memory import Room, allocate, allocate_or_spill
from kogc.schedule.placement import Placement
from kogc.target import LEAST_SLOTS, Target

_LINE_WORDS = 32  # channels start on a cache line
_MOST_WORDS = 1 << 30  # a GPU counts their bytes in 32 bits
_MOST_SHARED_ANGLES = 1024
_RESIDENT_SHARE = 4  # kept rows burden every phase, so they get at most this share of the room


def bytes_of(node: Node, axes: Axes) -> int:
    return (8 if node.dtype in ("long", "f64") else 4) * size_of(axes)


class Addresses:
    def __init__(self, placement: Placement, target: Target, model: Schedule | None = None) -> None:
        """A drafter's come after its model's."""
        self.model = model
        self.placement, self.graph, self.owners, self.target = placement, placement.graph, placement.owners, target
        self.split = {  # an exchange's channel has one more axis than its owner: the rank
            node: node.axes if isinstance(node.op, ops.Regroup) else without(node.axes, owner.axes) + owner.axes
            for node, owner in self.owners.items()
        }
        self.split |= {node: node.axes for node in self.graph.nodes if polled_for(node) is not node}
        self.angles = self._angles()
        self.least_ring = LEAST_SLOTS * target.slot_bytes if target.producer_warps else 0  # of decoding
        self._whole = Room(RESERVED_BYTES, (target.shared_bytes - self.least_ring) // 128 * 128)
        self._lives = self._resident_lives()
        self.room = self._whole.after(self.resident(1).values())  # for each of decoding's phases
        self.state_bytes, self.words = 0, [0, 0]  # of the rank's own channels, and of its peer buffer
        if model:
            self.state_bytes, self.words = model.state_bytes, [model.channel_words, model.peer_buffer_words]
        else:
            self.channel(target.blocks)  # each block's count of the steps that have written the others
        self.channels = {node: self._channel_of(node) for node in self.graph.nodes if node in placement.published}

    def _channel_of(self, node: Node) -> Channel:
        """A search scores only the rows that there are, and only once it must pick among them."""
        exchanged, wide = isinstance(node.op, ops.Exchange), isinstance(node.op, ops.Search)
        return self.channel(node.size, self.split[node], peer_buffer=exchanged, wide=wide)

    def state(self, size: int) -> int:
        offset = self.state_bytes
        self.state_bytes += round_up(size, 128)
        return offset

    def channel(
        self, words: int, axes: Axes = (), copies: int = 1, peer_buffer: bool = False, wide: bool = True
    ) -> Channel:
        """Every edge has a slot of its own, which the step's barrier makes safe to write again."""
        channel = Channel(self.words[peer_buffer], words, axes, copies, peer_buffer, wide)
        self.words[peer_buffer] += round_up(channel.span * copies, _LINE_WORDS)
        if self.words[peer_buffer] * (self.target.step_tokens if peer_buffer else 1) > _MOST_WORDS:
            raise KogcError("this model's hand-offs would take over 4 GiB; try a shorter `--context`")
        return channel

    def _angles(self) -> list[Node]:
        """Sines and cosines of the position. Layers share them, so each block computes them once a step."""
        positional, found = set[Node](), list[Node]()
        for node in self.graph.nodes:
            if isinstance(node.op, ops.Pos | ops.Const | ops.Index | ops.Map | ops.View) and positional.issuperset(
                node.inputs
            ):
                if node.op not in (ops.Map("sin"), ops.Map("cos")):
                    positional.add(node)
                elif node.axes and node.size + sum(each.size for each in found) <= _MOST_SHARED_ANGLES:
                    found.append(node)
        return found

    def resident(self, tokens: int) -> dict[Node, Local]:
        """Each token has a copy. Several tokens' logits are spilled, or they would narrow the step."""
        lives = {node: (tokens * size, first, last) for node, (size, first, last) in self._lives.items()}
        if tokens == 1:
            start, end, _ = self._whole
            room = Room(start, start + (end - start) // _RESIDENT_SHARE)
            offsets = allocate_or_spill(lives, room, self.placement.resident)
        else:
            del lives[self.graph.logits]
            offsets = allocate(lives, RESERVED_BYTES) | {self.graph.logits: SPILLED}
        return {
            node: Local(offsets[node], life[0], () if node in self.owners else node.axes, tokens)
            for node, life in self._lives.items()
        }

    def _resident_lives(self) -> dict[Node, tuple[int, int, int]]:
        end = len(self.placement.phases)
        lives = {node: (4 * node.size, -1, end) for node in self.angles}
        last_read = self._last_reads()
        for phase, nodes in self.placement.everywhere.items():
            lives |= {node: (bytes_of(node, node.axes), phase.index, last_read[node]) for node in nodes}
        for node in sorted(self.placement.resident, key=lambda node: node.id):
            phase, row_set, _ = owner = self.owners[node]
            assert row_set is not None
            users = [self.owners[user] for user in self.graph.digraph[node] if user in self.owners]
            last = (
                end
                if node is self.graph.logits
                else max((user.phase.index for user in users if user.shares_rows(owner)), default=phase.index)
            )
            lives[node] = 4 * max(b - a for a, b in pairwise(phase.partition.bounds[row_set])), phase.index, last
        return lives

    def _last_reads(self) -> dict[Node, int]:
        """For each node, the last phase that reads it or recomputes something from it."""
        made = {node: owner.phase.index for node, owner in self.owners.items()}
        made |= {node: phase.index for phase, nodes in self.placement.everywhere.items() for node in nodes}
        last: dict[Node, int] = {}
        for node in reversed(self.graph.nodes):
            unknown = (
                len(self.placement.phases) if isinstance(node.op, ops.Store) else 0
            )  # it is run where its state is read
            last[node] = max((made.get(user, last[user]) for user in self.graph.digraph[node]), default=unknown)
        return last

    def tables(self, formats: Sequence[str]) -> tuple[dict[int, tuple[int, str]], int]:
        """Vectors widen to fp32. A table that is only looked up keeps its stored format."""
        tables, end = dict[int, tuple[int, str]](), self.model.table_bytes if self.model else 0
        for node in self.graph.nodes:
            if isinstance(node.op, ops.Weight) and (weight := node.op.weight) not in tables:
                looked_up = all(isinstance(user.op, ops.Gather) for user in self.graph.digraph[node])
                own = self.graph.weights[weight]
                is_whole = formats[weight] not in SCALED or not (own.cut[2] or own.stored[-1] % QUARTER)
                tables[weight] = end, (stored := formats[weight] if looked_up and is_whole else "f32")
                if self.model and (shared := self.model.tables.get(weight)) and shared[1] == stored:
                    tables[weight] = shared
                else:
                    end += round_up(FORMATS[stored].table_bytes(node.size), 128)
        return tables, end
