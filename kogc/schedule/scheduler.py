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
    Announce,
    Attention,
    Choose,
    Deal,
    Finish,
    Key,
    Local,
    Multiply,
    Phase,
    Recall,
    Store,
    awaited,
    is_long_reduction,
    most_rows,
    warp_axis,
)
from kogc.ir.schedule import Schedule
from kogc.passes.homes import Stage
from kogc.passes.order import Settings, run_passes
from kogc.passes.ranks import is_total
from kogc.schedule.addresses import Addresses, bytes_of
from kogc.schedule.cache_phases import CachePhases
from kogc.schedule.deal import deal_items, deal_owners
from kogc.schedule.layouts import layout_of
from kogc.schedule.memory import lay_out
from kogc.schedule.placement import place
from kogc.schedule.prologue import Access, OwnRows, Prologue, Root, with_stores
from kogc.schedule.wide import Draft, widen
from kogc.target import Target


def make_schedule(graph: Graph, formats: Sequence[str], target: Target, dump: Dump = NO_DUMP) -> Schedule:
    """`formats` gives the stored format of each of the graph's weights."""
    scheduler = _Scheduler(run_passes(graph, Settings(formats, target), dump), formats, target)
    dump("place-over-blocks", scheduler.graph)
    schedule = scheduler.schedule(graph.logits.size)
    dump("schedule", schedule)
    return schedule


class _Scheduler:
    def __init__(self, graph: Graph, formats: Sequence[str], target: Target) -> None:
        self.formats, self.target = formats, target
        self.layouts = {
            node.op: layout_of(node.op, graph.weights[node.op.weight], formats[node.op.weight], target)
            for node in graph.nodes
            if isinstance(node.op, ops.Dot)
        }
        self.placement = place(graph, self.layouts, target)
        self.graph, self.homes = self.placement.graph, self.placement.homes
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
                phases.append(self._phase(name, stage.nodes[0], stage.pins, stage.deal, accesses, prologue, areas))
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
            self.graph, self.target, vocab, tuple(phases), prompt_phases, addresses.mailboxes, addresses.kept, tables,
            table_bytes, addresses.state_bytes, addresses.words[False], addresses.words[True], local_bytes,
            addresses.ring(local_bytes, phases[ends.index(max(ends))]), spill,
        )  # fmt: skip
        return replace(narrow, wide=widen(narrow, [self.drafts[phase] for phase in phases[:-1]]))

    def _phase(
        self,
        name: str,
        anchor: Node,
        pins: Axes,
        deal: Deal,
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
        phase = Phase(name, anchor.layer, pins, deal, steps, buffers | self.held, tuple(self.held))
        self.drafts[phase] = Draft(accesses, shapes, prologue)
        return phase

    def _reuses(self) -> dict[Stage, int]:
        """For the first of several stages with one whole operand, such as a router's, the last one's index."""
        first, reuses = dict[Node, Stage](), dict[Stage, int]()
        for stage in self.placement.stages:
            operand = stage.nodes[0].inputs[0] if isinstance(stage.nodes[0].op, ops.Dot) else None
            if isinstance(stage.nodes[0].op, ops.Cached):
                first.clear()  # it needs the room
            elif operand and operand not in self.split and not set(operand.axes) & set(stage.pins):
                reuses[first.setdefault(operand, stage)] = stage.index
        return {stage: last for stage, last in reuses.items() if last > stage.index}

    def _holding_phase(self, stage: Stage, last: int) -> Phase:
        """Every block polls the operand's inputs once, for all those stages. It leaves room for their panels."""
        firsts = (each.nodes[0] for each in self.placement.stages[stage.index : last + 1])
        spare = max(self.layouts[node.op].operand_bytes for node in firsts if isinstance(node.op, ops.Dot))
        operand, blocks = stage.nodes[0].inputs[0], self.target.blocks
        prologue = Prologue([Root(operand, operand.axes)], (), self.split, self.shared)
        receives = [access for access in prologue.prepare([operand]) if awaited(access.step)]
        phase = self._phase("receive", stage.nodes[0], (), deal_items(blocks, blocks), receives, prologue, {}, spare)
        self.held = {node: local for node, local in phase.locals.items() if isinstance(node, Node)}
        self.shared.update(self.held)
        return phase

    def _release(self) -> None:
        self.shared -= self.held.keys()
        self.held = {}

    def _position_phase(self) -> Phase:
        prologue = Prologue([Root(node, node.axes) for node in self.angles], (), {}, (), self.angles)
        every_block = deal_items(self.target.blocks, self.target.blocks)
        return self._phase("position", self.graph.logits, (), every_block, prologue.prepare(self.angles), prologue, {})

    def _route_phase(self, stage: Stage) -> Phase:
        """The route is announced first, so that its matrices are on their way while the rest is worked out."""
        (route,), values = stage.nodes, self.placement.everywhere[stage]
        prologue = Prologue([Root(node, node.axes) for node in values], (), self.split, frozenset(self.shared), values)
        self.shared.update(values)
        announce = Announce(route, list(self.placement.everywhere).index(stage) + 1)
        accesses = [*prologue.prepare([route]), Access(announce, {route}), *prologue.prepare(values)]
        return self._phase("route", route, (), stage.deal, accesses, prologue, {})

    def _recalls(self, stage: Stage, prologue: Prologue) -> list[Recall]:
        late = any(node in self.homes and self.homes[node].stage.index >= stage.index for node in prologue.nodes)
        for state in prologue.states if late else ():
            raise SourceError(
                self.graph.stores[state].where,
                f"the next value of `{self.graph.name(state)}` waits for a matrix or an attention that comes after its "
                "first use; apply that first, and never to the state itself",
            )
        sizes = {node: round_up(bytes_of(node, prologue.free[node]), 128) for node in prologue.states}
        return [Recall(node, self.addresses.state(len(stage.deal.tasks) * size), size) for node, size in sizes.items()]

    def _rows_phase(self, stage: Stage) -> Phase:
        finishes = [self._finish(stage, row_set) for row_set in range(len(stage.row_sets))]
        outside = [[node for node in finish.outside() if node not in finish.early] for finish in finishes]
        roots = []
        for finish, sources in zip(finishes, outside, strict=True):
            own = OwnRows(finish.row_set, without(finish.axes, stage.pins), stage.deal.longest[finish.row_set])
            roots += [Root(source, finish.axes, own) for source in sources]
        first, accesses, areas = stage.nodes[0], list[Access](), dict[str, int]()
        multiply = self._multiply(stage) if isinstance(first.op, ops.Dot) else None
        early = [Root(multiply.operand, multiply.operand.axes)] if multiply and not multiply.direct else []
        prologue = with_stores(early + roots, stage.pins, self.split, frozenset(self.shared), self.graph.stores)
        recalls = self._recalls(stage, prologue)  # first, while the phase's inputs are still on their way
        accesses += [Access(recall, set(), (recall.node,)) for recall in recalls]
        if multiply:
            rows = most_rows(stage.deal, tuple(row_set for _, row_set in multiply.dots))
            areas = {"operand": multiply.layout.operand_bytes, "products": 4 * rows}
            operand = [root.node for root in early]
            accesses += [*prologue.prepare(operand), Access(multiply, prologue.reads(operand), tuple(areas))]
        # What only the epilogue needs is awaited after the matrices have streamed. A chain's one warp starts first.
        accesses += prologue.prepare(node for node in prologue.nodes if isinstance(node.op, ops.Chain))
        accesses += prologue.prepare(root.node for root in roots)
        for finish, sources in zip(finishes, outside, strict=True):
            accesses.append(Access(finish, prologue.reads(sources) | ({"products"} if multiply else set())))
        for recall in recalls:  # after what other blocks await
            store = Store(self.graph.stores[recall.node], recall.offset, recall.stride)
            accesses += [*prologue.prepare([store.node]), Access(store, prologue.reads(store.node.inputs[1:]))]
        name = "all-reduce" if is_total(first.inputs[0]) else "hop"
        name = ", ".join(map(self.graph.name, prologue.states)) or name
        name = (
            ", ".join(self.graph.weights[node.op_as(ops.Dot).weight].name for node in stage.nodes) if multiply else name
        )
        return self._phase(name, first, stage.pins, stage.deal, accesses, prologue, areas)

    def _multiply(self, stage: Stage) -> Multiply:
        first, dots = stage.nodes[0], tuple((node, stage.row_sets.index(node.axes)) for node in stage.nodes)
        operand, dot = first.inputs[0], first.op_as(ops.Dot)
        return Multiply(operand, dots, self.layouts[dot], direct=self.split.get(operand) == stage.pins + dot.over)

    def _finish(self, stage: Stage, row_set: int) -> Finish:
        chain = self.placement.chains[stage, row_set]
        home = self.homes[chain[0]]
        earlier = [
            s
            for node in chain
            if isinstance(node.op, ops.Map)
            for s in node.inputs
            if s in self.homes and s not in chain
        ]
        finish = Finish(
            row_set,
            home.axes,
            tuple(dict.fromkeys(source for source in earlier if self.homes[source].shares_rows(home))),
            tuple(chain),
            tuple(node for node in chain if node in self.placement.published),
            tuple(node for node in chain if node in self.placement.kept),
        )
        threads = self.target.consumer_warps * self.target.warp_lanes * (self.target.producer_warps > 0)
        if stage.deal.longest[row_set] > threads:
            return finish
        return replace(finish, early=tuple(node for node in dict.fromkeys(finish.outside()) if self._loads(node)))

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
        logits, blocks, mailbox = self.graph.logits, self.target.blocks, self.addresses.mailbox
        stage, row_set, _ = self.homes[logits]
        assert row_set is not None
        select = mailbox(SELECT_ROUNDS * SELECT_BINS * (blocks + 1) + 2 * blocks)
        step = Choose(logits, select, mailbox(VOTE_WORDS * blocks, copies=2))
        if (ranks := self.target.ranks) > 1:
            select = mailbox((SELECT_ROUNDS + 1) * ranks * SELECT_BINS, inbox=True)
            step = replace(step, across=(select, mailbox(ranks * VOTE_WORDS, copies=2, inbox=True)))
        tally = Local(self.room.start, 4 * max(SELECT_BINS, 2 * blocks))
        return Phase("choose", None, (), deal_owners(stage.deal.bounds[row_set]), (step,), {"tally": tally})
