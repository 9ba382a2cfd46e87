"""Drafts each phase: its instructions for one token, and the buffers that they touch, with no addresses yet."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

from kogc.abi.layout import Layout, round_up
from kogc.base.errors import SourceError
from kogc.ir import ops
from kogc.ir.axes import Axes, without
from kogc.ir.graph import Node
from kogc.ir.phases import (
    ARRIVAL_WORDS,
    SELECT_BINS,
    SELECT_ROUNDS,
    Epilogue,
    Key,
    LoadState,
    Local,
    MatMul,
    Partition,
    Sample,
    Sharing,
    SignalRoute,
    Store,
    awaited,
    is_long_reduction,
    most_rows,
    operand_skew,
    warp_axis,
)
from kogc.passes.ownership import Outline
from kogc.passes.ranks import is_total
from kogc.schedule.addresses import Addresses, bytes_of
from kogc.schedule.cache_phases import CachePhases
from kogc.schedule.partitions import partition_items, partition_owners
from kogc.schedule.prologue import Access, OwnRows, Prologue, Root, with_stores
from kogc.target import Target


@dataclass(frozen=True, eq=False)
class Draft:
    name: str
    layer: int | None
    task_axes: Axes
    partition: Partition
    accesses: list[Access]
    shapes: Mapping[Key, Local]  # each buffer, at offset 0
    prologue: Prologue
    holds: bool = False  # it receives for several later phases, and its buffers lie before their own
    spare: int = 0  # bytes that it must then leave for their panels
    holder: Draft | None = None  # the phase that has done so for this one
    sharing: Sharing = "apart"

    @functools.cached_property
    def matmul(self) -> MatMul | None:
        return next((access.instruction for access in self.accesses if isinstance(access.instruction, MatMul)), None)


def draft_phases(addresses: Addresses, layouts: Mapping[ops.Dot, Layout]) -> list[Draft]:
    return _Drafter(addresses, layouts).drafts()


def matmul_areas(layout: Layout, rows: int, tokens: int, target: Target) -> dict[Key, Local]:
    """The work areas of `matmul`, for a group of up to so many tokens."""
    if target.producer_warps:  # each warp's share of a tile, or for one token of two
        sums = (1 if tokens > 1 else 2) * target.consumer_warps * target.tile_rows
    else:  # each picked matrix's products, until they can be added in order
        sums = layout.slots * len(layout.panels()) * rows if layout.slots > 1 and tokens > 1 else 1
    operand = 4 * layout.held_columns + operand_skew(target) * (tokens > 1)
    products, every_token = Local(0, 4 * rows, (), tokens), Local(0, 4 * tokens * sums)
    return {"operand": Local(0, operand, (), tokens), "products": products, "sums": every_token}


class _Drafter:
    def __init__(self, addresses: Addresses, layouts: Mapping[ops.Dot, Layout]) -> None:
        self.addresses, self.layouts, self.target = addresses, layouts, addresses.target
        self.placement, self.graph, self.owners = addresses.placement, addresses.graph, addresses.owners
        self.split, self.angles = addresses.split, addresses.angles
        self.shared = set(self.angles)  # what every block has, as the phases are made
        self.holder: Draft | None = None
        self.held = set[Key]()  # what that has received

    def drafts(self) -> list[Draft]:
        drafts = [self._position_phase()] if self.angles else []
        reuses, held_until = self._reuses(), -1
        for phase in self.placement.phases:
            if phase.index > held_until:
                self._hold(None)
                if phase in reuses and (holding := self._holding_phase(phase, reuses[phase])).accesses:
                    self._hold(holding)
                    drafts.append(holding)
                    held_until = reuses[phase]
            if isinstance(phase.nodes[0].op, ops.Cached):
                name, accesses, prologue, sizes = CachePhases(self.target, self.addresses, self.shared).work(phase)
                areas: dict[Key, Local] = {area: Local(0, size) for area, size in sizes.items()}
                drafts.append(
                    self._phase(name, phase.nodes[0], phase.task_axes, phase.partition, accesses, prologue, areas)
                )
            else:
                drafts.append(self._route_phase(phase) if phase.is_route else self._rows_phase(phase))
        self._hold(None)
        return [*drafts, self._sampling_phase()]

    def _phase(
        self,
        name: str,
        anchor: Node,
        task_axes: Axes,
        partition: Partition,
        accesses: list[Access],
        prologue: Prologue,
        areas: Mapping[Key, Local],
    ) -> Draft:
        shapes = dict(areas)
        for node, axes in prologue.free.items():
            axes = (warp_axis(self.target),) if node in prologue.squares else axes
            shapes[node] = Local(0, bytes_of(node, axes), axes)
        return Draft(name, anchor.layer, task_axes, partition, accesses, shapes, prologue, holder=self.holder)

    def _reuses(self) -> dict[Outline, int]:
        """For the first of several phases with one whole operand, such as a router's, the last one's index."""
        first, reuses = dict[Node, Outline](), dict[Outline, int]()
        for phase in self.placement.phases:
            operand = phase.nodes[0].inputs[0] if isinstance(phase.nodes[0].op, ops.Dot) else None
            if isinstance(phase.nodes[0].op, ops.Cached):
                first.clear()  # it needs the room
            elif operand and operand not in self.split and not set(operand.axes) & set(phase.task_axes):
                reuses[first.setdefault(operand, phase)] = phase.index
        return {phase: last for phase, last in reuses.items() if last > phase.index}

    def _holding_phase(self, phase: Outline, last: int) -> Draft:
        """Every block polls the operand's inputs once, for all those phases. It leaves room for their panels."""
        firsts = (each.nodes[0] for each in self.placement.phases[phase.index : last + 1])
        spare = max(self._unspillable(self.layouts[node.op]) for node in firsts if isinstance(node.op, ops.Dot))
        operand, blocks = phase.nodes[0].inputs[0], self.target.blocks
        prologue = Prologue([Root(operand, operand.axes)], (), self.split, self.shared)
        receives = [access for access in prologue.prepare([operand]) if awaited(access.instruction)]
        draft = self._phase("receive", phase.nodes[0], (), partition_items(blocks, blocks), receives, prologue, {})
        return replace(draft, holds=True, spare=spare)

    def _unspillable(self, layout: Layout) -> int:
        return sum(area.bytes for area in matmul_areas(layout, 0, 1, self.target).values())

    def _hold(self, holder: Draft | None) -> None:
        self.shared -= self.held
        self.holder, self.held = holder, {key for each in (holder.accesses if holder else ()) for key in each.writes}
        self.shared.update(key for key in self.held if isinstance(key, Node))

    def _position_phase(self) -> Draft:
        prologue = Prologue([Root(node, node.axes) for node in self.angles], (), {}, (), self.angles)
        every_block = partition_items(self.target.blocks, self.target.blocks)
        return self._phase("position", self.graph.logits, (), every_block, prologue.prepare(self.angles), prologue, {})

    def _route_phase(self, phase: Outline) -> Draft:
        """The route is signalled first, so that its matrices are on their way while the rest is worked out."""
        (route,), values = phase.nodes, self.placement.everywhere[phase]
        prologue = Prologue([Root(node, node.axes) for node in values], (), self.split, frozenset(self.shared), values)
        self.shared.update(values)
        signal_route = SignalRoute(route, list(self.placement.everywhere).index(phase) + 1)
        accesses = [*prologue.prepare([route]), Access(signal_route, {route}), *prologue.prepare(values)]
        return self._phase("route", route, (), phase.partition, accesses, prologue, {})

    def _state_loads(self, phase: Outline, prologue: Prologue) -> list[LoadState]:
        late = any(node in self.owners and self.owners[node].phase.index >= phase.index for node in prologue.nodes)
        for state in prologue.states if late else ():
            raise SourceError(
                self.graph.stores[state].where,
                f"the next value of `{self.graph.name(state)}` waits for a matrix or an attention that comes after its "
                "first use; apply that first, and never to the state itself",
            )
        sizes = {node: round_up(bytes_of(node, prologue.free[node]), 128) for node in prologue.states}
        return [
            LoadState(node, self.addresses.state(len(phase.partition.tasks) * size), size)
            for node, size in sizes.items()
        ]

    def _rows_phase(self, phase: Outline) -> Draft:
        epilogues = [self._epilogue(phase, row_set) for row_set in range(len(phase.row_sets))]
        outside = [[node for node in epilogue.outside() if node not in epilogue.early] for epilogue in epilogues]
        roots = []
        for epilogue, sources in zip(epilogues, outside, strict=True):
            own = OwnRows(
                epilogue.row_set, without(epilogue.axes, phase.task_axes), phase.partition.longest[epilogue.row_set]
            )
            roots += [Root(source, epilogue.axes, own) for source in sources]
        first, accesses, areas = phase.nodes[0], list[Access](), dict[Key, Local]()
        matmul = self._matmul(phase) if isinstance(first.op, ops.Dot) else None
        early = [Root(matmul.operand, matmul.operand.axes)] if matmul and not matmul.direct else []
        prologue = with_stores(early + roots, phase.task_axes, self.split, frozenset(self.shared), self.graph.stores)
        state_loads = self._state_loads(phase, prologue)  # first, while the phase's inputs are still on their way
        accesses += [Access(load_state, set(), (load_state.node,)) for load_state in state_loads]
        if matmul:
            rows = most_rows(phase.partition, tuple(row_set for _, row_set in matmul.dots))
            areas = matmul_areas(matmul.layout, rows, 1, self.target)
            operand = [root.node for root in early]
            accesses += [*prologue.prepare(operand), Access(matmul, prologue.reads(operand), tuple(areas))]
        # What only the epilogue needs is awaited after the matrices have streamed. A chain's one warp starts first.
        accesses += prologue.prepare(node for node in prologue.nodes if isinstance(node.op, ops.Chain))
        accesses += prologue.prepare(root.node for root in roots)
        for epilogue, sources in zip(epilogues, outside, strict=True):
            accesses.append(Access(epilogue, prologue.reads(sources) | ({"products"} if matmul else set())))
        for load_state in state_loads:  # after what other blocks await
            store = Store(self.graph.stores[load_state.node], load_state.offset, load_state.stride)
            accesses += [*prologue.prepare([store.node]), Access(store, prologue.reads(store.node.inputs[1:]))]
        name = "all-reduce" if is_total(first.inputs[0]) else "relay"
        name = ", ".join(map(self.graph.name, prologue.states)) or name
        name = (
            ", ".join(self.graph.weights[node.op_as(ops.Dot).weight].name for node in phase.nodes) if matmul else name
        )
        return self._phase(name, first, phase.task_axes, phase.partition, accesses, prologue, areas)

    def _matmul(self, phase: Outline) -> MatMul:
        first, dots = phase.nodes[0], tuple((node, phase.row_sets.index(node.axes)) for node in phase.nodes)
        operand, dot = first.inputs[0], first.op_as(ops.Dot)
        return MatMul(operand, dots, self.layouts[dot], direct=self.split.get(operand) == phase.task_axes + dot.over)

    def _epilogue(self, phase: Outline, row_set: int) -> Epilogue:
        chain = self.placement.chains[phase, row_set]
        owner = self.owners[chain[0]]
        earlier = [
            s
            for node in chain
            if isinstance(node.op, ops.Map)
            for s in node.inputs
            if s in self.owners and s not in chain
        ]
        epilogue = Epilogue(
            row_set,
            owner.axes,
            tuple(dict.fromkeys(source for source in earlier if self.owners[source].shares_rows(owner))),
            tuple(chain),
            tuple(node for node in chain if node in self.placement.published),
            tuple(node for node in chain if node in self.placement.resident),
        )
        threads = self.target.consumer_warps * self.target.warp_lanes * (self.target.producer_warps > 0)
        if phase.partition.longest[row_set] > threads:
            return epilogue
        return replace(epilogue, early=tuple(node for node in dict.fromkeys(epilogue.outside()) if self._loads(node)))

    def _loads(self, node: Node, depth: int = 6) -> int | None:
        """How many tables a short expression reads; None unless the rest of it is at hand as the phase starts."""
        if node in self.shared or not node.inputs:
            return None if isinstance(node.op, ops.State) or node in self.held else int(isinstance(node.op, ops.Weight))
        if (
            node in self.split
            or not isinstance(node.op, ops.Map | ops.View | ops.Gather | ops.Reduce)
            or is_long_reduction(node)
            or not depth
        ):
            return None
        counts = [self._loads(source, depth - 1) for source in node.inputs]
        return None if None in counts else sum(filter(None, counts))

    def _sampling_phase(self) -> Draft:
        logits, blocks, channel = self.graph.logits, self.target.blocks, self.addresses.channel
        phase, row_set, _ = self.owners[logits]
        assert row_set is not None
        select = channel(SELECT_ROUNDS * SELECT_BINS * (blocks + 1) + 2 * blocks)
        instruction = Sample(logits, select, channel(ARRIVAL_WORDS * blocks, copies=2))
        if (ranks := self.target.ranks) > 1:
            select = channel((SELECT_ROUNDS + 1) * ranks * SELECT_BINS, peer_buffer=True)
            instruction = replace(
                instruction, across=(select, channel(ranks * ARRIVAL_WORDS, copies=2, peer_buffer=True))
            )
        tally: dict[Key, Local] = {"tally": Local(0, 4 * max(SELECT_BINS, 2 * blocks))}
        owners, accesses = partition_owners(phase.partition.bounds[row_set]), [Access(instruction, set(), ("tally",))]
        return Draft("choose", None, (), owners, accesses, tally, Prologue([], (), {}, ()))
