"""The scheduler's driver: run the passes, place the graph, and make a phase of each stage."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kogc.abi.layout import round_up
from kogc.base.errors import SourceError
from kogc.ir import ops
from kogc.ir.axes import Axes, without
from kogc.ir.dump import NO_DUMP, Dump
from kogc.ir.graph import Graph, Node
from kogc.ir.phases import (
    SELECT_BINS,
    SELECT_ROUNDS,
    VOTE_WORDS,
    Attention,
    Choose,
    Epilogue,
    Key,
    LoadState,
    Local,
    Multiply,
    Partition,
    Phase,
    SignalRoute,
    Store,
    awaited,
    is_long_reduction,
    most_rows,
    warp_axis,
)
from kogc.ir.schedule import Schedule
from kogc.passes.order import Settings, run_passes
from kogc.passes.ownership import Stage
from kogc.passes.ranks import is_total
from kogc.schedule.addresses import Addresses, DoesNotFit, bytes_of
from kogc.schedule.cache_phases import CachePhases
from kogc.schedule.layouts import layout_of
from kogc.schedule.memory import lay_out
from kogc.schedule.partitions import partition_items, partition_owners
from kogc.schedule.placement import place
from kogc.schedule.prologue import Access, OwnRows, Prologue, Root, with_stores
from kogc.schedule.wide import Draft, widen
from kogc.target import Target


def make_schedule(graph: Graph, formats: Sequence[str], target: Target, dump: Dump = NO_DUMP) -> Schedule:
    """`formats` gives the stored format of each of the graph's weights."""
    passed, panel = run_passes(graph, Settings(formats, target), dump), target.panel_columns
    while True:
        try:
            schedule = _Scheduler(passed, formats, target, panel).schedule(graph.logits.size)
            break
        except DoesNotFit:  # an operand cannot spill, so it is taken in narrower panels
            if (panel := panel // 2) < target.step_columns:
                raise
    dump("place-over-blocks", schedule.graph)
    dump("schedule", schedule)
    return schedule


class _Scheduler:
    def __init__(self, graph: Graph, formats: Sequence[str], target: Target, panel_columns: int) -> None:
        self.formats, self.target, narrowed = formats, target, replace(target, panel_columns=panel_columns)
        self.layouts = {
            node.op: layout_of(node.op, graph.weights[node.op.weight], formats[node.op.weight], narrowed)
            for node in graph.nodes
            if isinstance(node.op, ops.Dot)
        }
        self.placement = place(graph, self.layouts, target)
        self.graph, self.owners = self.placement.graph, self.placement.owners
        self.addresses = addresses = Addresses(self.placement, target)
        self.split, self.angles, self.room = addresses.split, addresses.angles, addresses.room
        self.shared = set(self.angles)  # what every block has, as the phases are made
        self.held: dict[Node, Local] = {}  # received once for several phases; they lie before those phases' own buffers
        self.drafts: dict[Phase, Draft] = {}

    def schedule(self, vocab: int) -> Schedule:
        phases = [self._position_phase()] if self.angles else []
        prompt_phases, reuses, held_until = 0, self._reuses(), -1
        for stage in self.placement.stages:
            if stage.index > held_until:
                self._release()
                if stage in reuses and (holding := self._holding_phase(stage, reuses[stage])).steps:
                    phases.append(holding)
                    held_until = reuses[stage]
            if isinstance(stage.nodes[0].op, ops.Cached):
                name, accesses, prologue, areas = CachePhases(self.target, self.addresses, self.shared).draft(stage)
                phases.append(
                    self._phase(name, stage.nodes[0], stage.task_axes, stage.partition, accesses, prologue, areas)
                )
            else:
                phases.append(self._route_phase(stage) if stage.is_route else self._rows_phase(stage))
            if any(isinstance(step, Attention | Store) for step in phases[-1].steps):
                prompt_phases = len(phases)
        self._release()
        phases.append(self._choice_phase())
        left, addresses = [self.room.after(phase.locals.values()) for phase in phases], self.addresses
        ends, spill = [room.start for room in left], addresses.spill(max(room.spill for room in left))
        local_bytes = round_up(max(ends), 128)
        tables, table_bytes = addresses.tables(self.formats)
        narrow = Schedule(
            self.graph, self.target, vocab, tuple(phases), prompt_phases, addresses.channels, addresses.resident,
            tables, table_bytes, addresses.state_bytes, addresses.words[False], addresses.words[True], local_bytes,
            addresses.ring(local_bytes, phases[ends.index(max(ends))]), spill,
        )  # fmt: skip
        return replace(narrow, wide=widen(narrow, [self.drafts[phase] for phase in phases[:-1]]))

    def _phase(
        self,
        name: str,
        anchor: Node,
        task_axes: Axes,
        partition: Partition,
        accesses: list[Access],
        prologue: Prologue,
        areas: dict[str, int],
        spare: int = 0,
    ) -> Phase:
        shapes: dict[Key, tuple[int, Axes]] = {area: (size, ()) for area, size in areas.items()}
        for node, axes in prologue.free.items():
            axes = (warp_axis(self.target),) if node in prologue.squares else axes
            shapes[node] = bytes_of(node, axes), axes
        room = self.room.after(self.held.values())
        steps, buffers = lay_out(accesses, shapes, self.shared, room._replace(end=room.end - spare))
        phase = Phase(name, anchor.layer, task_axes, partition, steps, buffers | self.held, tuple(self.held))
        self.drafts[phase] = Draft(accesses, shapes, prologue)
        return phase

    def _reuses(self) -> dict[Stage, int]:
        """For the first of several stages with one whole operand, such as a router's, the last one's index."""
        first, reuses = dict[Node, Stage](), dict[Stage, int]()
        for stage in self.placement.stages:
            operand = stage.nodes[0].inputs[0] if isinstance(stage.nodes[0].op, ops.Dot) else None
            if isinstance(stage.nodes[0].op, ops.Cached):
                first.clear()  # it needs the room
            elif operand and operand not in self.split and not set(operand.axes) & set(stage.task_axes):
                reuses[first.setdefault(operand, stage)] = stage.index
        return {stage: last for stage, last in reuses.items() if last > stage.index}

    def _holding_phase(self, stage: Stage, last: int) -> Phase:
        """Every block polls the operand's inputs once, for all those stages. It leaves room for their panels."""
        firsts = (each.nodes[0] for each in self.placement.stages[stage.index : last + 1])
        spare = max(self.layouts[node.op].operand_bytes for node in firsts if isinstance(node.op, ops.Dot))
        operand, blocks = stage.nodes[0].inputs[0], self.target.blocks
        prologue = Prologue([Root(operand, operand.axes)], (), self.split, self.shared)
        receives = [access for access in prologue.prepare([operand]) if awaited(access.step)]
        phase = self._phase(
            "receive", stage.nodes[0], (), partition_items(blocks, blocks), receives, prologue, {}, spare
        )
        self.held = {node: local for node, local in phase.locals.items() if isinstance(node, Node)}
        self.shared.update(self.held)
        return phase

    def _release(self) -> None:
        self.shared -= self.held.keys()
        self.held = {}

    def _position_phase(self) -> Phase:
        prologue = Prologue([Root(node, node.axes) for node in self.angles], (), {}, (), self.angles)
        every_block = partition_items(self.target.blocks, self.target.blocks)
        return self._phase("position", self.graph.logits, (), every_block, prologue.prepare(self.angles), prologue, {})

    def _route_phase(self, stage: Stage) -> Phase:
        """The route is signalled first, so that its matrices are on their way while the rest is worked out."""
        (route,), values = stage.nodes, self.placement.everywhere[stage]
        prologue = Prologue([Root(node, node.axes) for node in values], (), self.split, frozenset(self.shared), values)
        self.shared.update(values)
        signal_route = SignalRoute(route, list(self.placement.everywhere).index(stage) + 1)
        accesses = [*prologue.prepare([route]), Access(signal_route, {route}), *prologue.prepare(values)]
        return self._phase("route", route, (), stage.partition, accesses, prologue, {})

    def _state_loads(self, stage: Stage, prologue: Prologue) -> list[LoadState]:
        late = any(node in self.owners and self.owners[node].stage.index >= stage.index for node in prologue.nodes)
        for state in prologue.states if late else ():
            raise SourceError(
                self.graph.stores[state].where,
                f"the next value of `{self.graph.name(state)}` waits for a matrix or an attention that comes after its "
                "first use; apply that first, and never to the state itself",
            )
        sizes = {node: round_up(bytes_of(node, prologue.free[node]), 128) for node in prologue.states}
        return [
            LoadState(node, self.addresses.state(len(stage.partition.tasks) * size), size)
            for node, size in sizes.items()
        ]

    def _rows_phase(self, stage: Stage) -> Phase:
        epilogues = [self._epilogue(stage, row_set) for row_set in range(len(stage.row_sets))]
        outside = [[node for node in epilogue.outside() if node not in epilogue.early] for epilogue in epilogues]
        roots = []
        for epilogue, sources in zip(epilogues, outside, strict=True):
            own = OwnRows(
                epilogue.row_set, without(epilogue.axes, stage.task_axes), stage.partition.longest[epilogue.row_set]
            )
            roots += [Root(source, epilogue.axes, own) for source in sources]
        first, accesses, areas = stage.nodes[0], list[Access](), dict[str, int]()
        multiply = self._multiply(stage) if isinstance(first.op, ops.Dot) else None
        early = [Root(multiply.operand, multiply.operand.axes)] if multiply and not multiply.direct else []
        prologue = with_stores(early + roots, stage.task_axes, self.split, frozenset(self.shared), self.graph.stores)
        state_loads = self._state_loads(stage, prologue)  # first, while the phase's inputs are still on their way
        accesses += [Access(load_state, set(), (load_state.node,)) for load_state in state_loads]
        if multiply:
            rows = most_rows(stage.partition, tuple(row_set for _, row_set in multiply.dots))
            areas = {"operand": multiply.layout.operand_bytes, "products": 4 * rows}
            operand = [root.node for root in early]
            accesses += [*prologue.prepare(operand), Access(multiply, prologue.reads(operand), tuple(areas))]
        # What only the epilogue needs is awaited after the matrices have streamed. A chain's one warp starts first.
        accesses += prologue.prepare(node for node in prologue.nodes if isinstance(node.op, ops.Chain))
        accesses += prologue.prepare(root.node for root in roots)
        for epilogue, sources in zip(epilogues, outside, strict=True):
            accesses.append(Access(epilogue, prologue.reads(sources) | ({"products"} if multiply else set())))
        for load_state in state_loads:  # after what other blocks await
            store = Store(self.graph.stores[load_state.node], load_state.offset, load_state.stride)
            accesses += [*prologue.prepare([store.node]), Access(store, prologue.reads(store.node.inputs[1:]))]
        name = "all-reduce" if is_total(first.inputs[0]) else "relay"
        name = ", ".join(map(self.graph.name, prologue.states)) or name
        name = (
            ", ".join(self.graph.weights[node.op_as(ops.Dot).weight].name for node in stage.nodes) if multiply else name
        )
        return self._phase(name, first, stage.task_axes, stage.partition, accesses, prologue, areas)

    def _multiply(self, stage: Stage) -> Multiply:
        first, dots = stage.nodes[0], tuple((node, stage.row_sets.index(node.axes)) for node in stage.nodes)
        operand, dot = first.inputs[0], first.op_as(ops.Dot)
        return Multiply(operand, dots, self.layouts[dot], direct=self.split.get(operand) == stage.task_axes + dot.over)

    def _epilogue(self, stage: Stage, row_set: int) -> Epilogue:
        chain = self.placement.chains[stage, row_set]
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
        if stage.partition.longest[row_set] > threads:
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

    def _choice_phase(self) -> Phase:
        logits, blocks, channel = self.graph.logits, self.target.blocks, self.addresses.channel
        stage, row_set, _ = self.owners[logits]
        assert row_set is not None
        select = channel(SELECT_ROUNDS * SELECT_BINS * (blocks + 1) + 2 * blocks)
        step = Choose(logits, select, channel(VOTE_WORDS * blocks, copies=2))
        if (ranks := self.target.ranks) > 1:
            select = channel((SELECT_ROUNDS + 1) * ranks * SELECT_BINS, peer_buffer=True)
            step = replace(step, across=(select, channel(ranks * VOTE_WORDS, copies=2, peer_buffer=True)))
        tally = Local(self.room.start, 4 * max(SELECT_BINS, 2 * blocks))
        return Phase("choose", None, (), partition_owners(stage.partition.bounds[row_set]), (step,), {"tally": tally})
