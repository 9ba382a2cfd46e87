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
from kogc.ir.instructions import Epilogue, LoadState, MatMul, ReceiveRows, Sample, SignalRoute, Store, is_long_reduction
from kogc.ir.phases import Sharing
from kogc.ir.places import Key, Local, Partition, has_thread_for_each_row, most_rows
from kogc.ir.sizes import ARRIVAL_WORDS, SELECT_BINS, SELECT_ROUNDS, table_elements, versions_of
from kogc.passes.ownership import Outline
from kogc.passes.ranks import adds_up_ranks, is_total
from kogc.schedule.addresses import Addresses, bytes_of
from kogc.schedule.cache_phases import CachePhases
from kogc.schedule.matmuls import matmul_areas, matmul_of
from kogc.schedule.partitions import partition_items, partition_owners
from kogc.schedule.prologue import Access, OwnRows, Prologue, Root, with_stores


@dataclass(frozen=True, eq=False)
class Draft:
    name: str
    layer: int | None
    task_axes: Axes
    partition: Partition
    accesses: list[Access]
    shapes: Mapping[Key, Local]  # each buffer, at offset 0
    prologue: Prologue
    sharing: Sharing = "apart"
    team: int = 0
    spread: bool = False
    takers: int = 1

    @functools.cached_property
    def matmul(self) -> MatMul | None:
        return next((access.instruction for access in self.accesses if isinstance(access.instruction, MatMul)), None)


def draft_phases(addresses: Addresses, layouts: Mapping[ops.Dot, Layout]) -> list[Draft]:
    return _Drafter(addresses, layouts).drafts()


class _Drafter:
    def __init__(self, addresses: Addresses, layouts: Mapping[ops.Dot, Layout]) -> None:
        self.addresses, self.layouts, self.target = addresses, layouts, addresses.target
        self.placement, self.graph, self.owners = addresses.placement, addresses.graph, addresses.owners
        self.split, self.angles = addresses.split, addresses.angles
        self.shared = set(self.angles)  # what every block has, as the phases are made

    def drafts(self) -> list[Draft]:
        drafts = [self._position_phase()] if self.angles else []
        for phase in self.placement.phases:
            if isinstance(phase.nodes[0].op, ops.Cached):
                name, accesses, prologue, sizes = CachePhases(self.target, self.addresses, self.shared).work(phase)
                areas: dict[Key, Local] = {area: Local(0, size) for area, size in sizes.items()}
                drafts.append(
                    self._phase(name, phase.nodes[0], phase.task_axes, phase.partition, accesses, prologue, areas)
                )
            else:
                drafts.append(self._route_phase(phase) if phase.is_route else self._rows_phase(phase))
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
        shapes: dict[Key, Local] = {node: Local(0, bytes_of(node, axes), axes) for node, axes in prologue.free.items()}
        shapes |= areas
        return Draft(name, anchor.layer, task_axes, partition, accesses, shapes, prologue)

    def _position_phase(self) -> Draft:
        prologue = Prologue([Root(node, node.axes) for node in self.angles], (), {}, (), self.angles)
        every_block = partition_items(self.target.blocks, self.target.blocks)
        return self._phase("position", self.graph.logits, (), every_block, prologue.prepare(self.angles), prologue, {})

    def _route_phase(self, phase: Outline) -> Draft:
        """The route is signalled first, so that its matrices are on their way while the rest is worked out."""
        (route,), values = phase.nodes, self.placement.everywhere[phase]
        roots, shared = [Root(node, node.axes) for node in values], frozenset(self.shared)
        prologue = Prologue(roots, (), self.split, shared, values, most_loaded=table_elements(self.target))
        self.shared.update(values)
        signal_route = SignalRoute(route, list(self.placement.everywhere).index(phase) + 1)
        accesses = [*prologue.prepare([route, *prologue.tables]), Access(signal_route, {route})]
        accesses += prologue.prepare(values)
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
        copies = versions_of(self.target) * len(phase.partition.tasks)
        return [LoadState(node, self.addresses.state(copies * size), size) for node, size in sizes.items()]

    def _rows_phase(self, phase: Outline) -> Draft:
        first, accesses, areas = phase.nodes[0], list[Access](), dict[Key, Local]()
        matmul = (
            matmul_of(phase, self.layouts[first.op], self.split, self.shared) if isinstance(first.op, ops.Dot) else None
        )
        norm = matmul.norm if matmul else None
        epilogues = [self._epilogue(phase, row_set, norm and norm.scale) for row_set in range(len(phase.row_sets))]
        totals = [each for epilogue in epilogues for each in self._totals(phase, epilogue)]
        outside = [
            [node for node in epilogue.outside() if node not in (*epilogue.early, *(each.total for each in totals))]
            for epilogue in epilogues
        ]
        roots = []
        for epilogue, sources in zip(epilogues, outside, strict=True):
            own = OwnRows(
                epilogue.row_set, without(epilogue.axes, phase.task_axes), phase.partition.longest[epilogue.row_set]
            )
            roots += [Root(source, epilogue.axes, own) for source in sources]
        early = [Root(node, matmul.operand.axes) for node in matmul.evaluated] if matmul else []
        shared, made = frozenset(self.shared), [norm.squares] if norm else []
        prologue = with_stores(
            early + roots, phase.task_axes, self.split, shared, self.graph.stores, made, table_elements(self.target)
        )
        state_loads = self._state_loads(phase, prologue)  # first, while the phase's inputs are still on their way
        accesses += [Access(load_state, set(), (load_state.node,)) for load_state in state_loads]
        if matmul:
            rows = most_rows(phase.partition, tuple(row_set for _, row_set in matmul.dots))
            areas = matmul_areas(matmul, rows, 1, self.target)
            accesses += prologue.prepare(matmul.evaluated)
            accesses.append(Access(matmul, prologue.reads(matmul.evaluated), matmul.areas))
        accesses += map(Access, totals)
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
        if matmul:
            name = ", ".join(dict.fromkeys(self.graph.weights[node.op_as(ops.Dot).weight].name for node in phase.dots))
        return self._phase(name, first, phase.task_axes, phase.partition, accesses, prologue, areas)

    def _totals(self, phase: Outline, epilogue: Epilogue) -> list[ReceiveRows]:
        """The sums over ranks that each row's thread can poll for itself, and add up in its registers."""
        if phase.task_axes or phase.row_sets[1:] or not has_thread_for_each_row(self.target, phase.partition, 0):
            return []
        sums = (node for node in dict.fromkeys(epilogue.outside()) if adds_up_ranks(node) and node not in self.shared)
        return [
            ReceiveRows(node.inputs[0], epilogue.row_set, epilogue.axes, node)
            for node in sums
            if self.split[node.inputs[0]][1:] == epilogue.axes == node.axes and not is_long_reduction(node)
        ]

    def _epilogue(self, phase: Outline, row_set: int, scale: Node | None) -> Epilogue:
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
            scale=scale,
        )
        if not has_thread_for_each_row(self.target, phase.partition, row_set):
            return epilogue
        return replace(epilogue, early=tuple(node for node in dict.fromkeys(epilogue.outside()) if self._loads(node)))

    def _loads(self, node: Node, depth: int = 6) -> int | None:
        """How many tables a short expression reads; None unless the rest of it is at hand as the phase starts."""
        if node in self.shared or not node.inputs:
            return None if isinstance(node.op, ops.State) else int(isinstance(node.op, ops.Weight))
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
        if not self.addresses.model:
            instruction = replace(instruction, matches=channel(blocks), saves=channel(blocks))
        if (ranks := self.target.ranks) > 1:
            select = channel((SELECT_ROUNDS + 1) * ranks * SELECT_BINS, peer_buffer=True)
            instruction = replace(
                instruction, across=(select, channel(ranks * ARRIVAL_WORDS, copies=2, peer_buffer=True))
            )
        tally: dict[Key, Local] = {"tally": Local(0, 4 * max(SELECT_BINS, 2 * blocks))}
        owners, accesses = partition_owners(phase.partition.bounds[row_set]), [Access(instruction, set(), ("tally",))]
        return Draft("choose", None, (), owners, accesses, tally, Prologue([], (), {}, ()))
