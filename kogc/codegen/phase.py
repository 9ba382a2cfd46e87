"""A phase's function: the loops over a block's tasks and a step's tokens, alike on every target."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from kogc.codegen.caches import sees_ahead
from kogc.codegen.instructions import InstructionWriter, pushing_thread
from kogc.codegen.symbols import Symbols, Tables, comment
from kogc.ir.axes import size_of
from kogc.ir.code import (
    Barrier,
    Binary,
    Element,
    Expression,
    For,
    Function,
    If,
    Let,
    Prefix,
    Statement,
    Statements,
    Using,
    call,
    templated,
)
from kogc.ir.graph import Node
from kogc.ir.instructions import (
    Attention,
    Compute,
    Epilogue,
    Instruction,
    MatMul,
    Rejoin,
    Sample,
    SignalRoute,
    Store,
    keeps_step,
)
from kogc.ir.phases import Phase
from kogc.ir.schedule import Program, Schedule

_MOST_QUOTES = 16
_HAS_MEMBER = Binary("member", "<", "group.count")


@dataclass(frozen=True)
class Body:
    phase: Phase
    function: Function
    addresses: list[int]
    quotes: Callable[[], list[str]]


def emit_phase(schedule: Schedule, program: Program, phase: Phase, tables: Tables) -> Body:
    symbols, instruction = Symbols(schedule, program, phase, tables), phase.instructions[0]
    writer = _PhaseWriter(symbols)
    result, body = (
        ("Logits", writer.sample(instruction)) if isinstance(instruction, Sample) else ("void", (writer.tasks(),))
    )
    addresses = symbols.addresses.values
    function = Function(result, tuple(addresses), (*symbols.declarations, *body))
    return Body(phase, function, [*addresses.values()], functools.partial(_quotes, schedule, program, phase))


class _PhaseWriter:
    def __init__(self, symbols: Symbols) -> None:
        self.symbols, self.phase, self.tokens = symbols, symbols.phase, symbols.program.tokens
        self.partition, self.writer = symbols.tables.partition(symbols.phase), InstructionWriter(symbols)

    def sample(self, instruction: Sample) -> Statements:
        """The token loop calls it for each token in turn."""
        if self.tokens == 1:
            return tuple(self.writer.sample(instruction, self.partition))
        body = InstructionWriter(symbols := self.symbols.for_turn()).sample(instruction, self.partition)
        return Let("const u32", "token", "b.token"), *symbols.declarations, *body

    def tasks(self) -> Statement:
        """For each of the block's tasks, `t`."""
        matmul = self.phase.matmul
        if self.phase.spread:
            return self._spread()
        # Among several tokens, each turn loads the task again, so that it takes no registers in between.
        outside_turns = self.tokens == 1 or self.phase.sharing != "apart"
        body = [Let("const auto", "task", Element(self.partition, "t"))] * outside_turns
        work = self._shared(matmul) if matmul and self.phase.sharing != "apart" else self._apart()
        whole = (
            *body,
            *work,
            *[call("b.pass_experts")] * bool(matmul and matmul.route),
            call("b.run_on") if self.phase.runs_on else Barrier(),
        )
        start, test = Let("u32", "t", "b.index"), Binary(f"{self.partition}[t].item", "!=", "NO_TASK")
        if self.phase.partition.is_single:
            return If(test, whole, start)
        goes_on = Binary(Binary("t", "!=", "NO_TASK"), "&&", test)
        return For(start, goes_on, Binary("t", "=", f"{self.partition}[t].next"), whole)

    def _spread(self) -> Statement:
        deal = Let("auto", "deal", call(templated("Deal", len(self.phase.partition.tasks)), "b"))
        writer, rest = self._writer(), self.phase.instructions[len(self.phase.prelude) :]
        body = [*writer.openings(rest), *self._fresh_rows(), *writer.work(rest), Barrier()]
        own = Let("const u32", "t", "deal.task"), Let("const u32", "member", "deal.member")
        return For(deal, call("deal.next"), None, (*own, *self._begun(writer, "member"), *body), rolled=True)

    def _fresh_rows(self) -> list[Statement]:
        """A warp for each token of the turn's own sequence."""
        if not (prelude := self.phase.prelude[:-1]):
            return []
        writer = self._writer(lanes := self.symbols.schedule.target.warp_lanes)
        row = Let("const FreshRow", "row", call("cache.fresh_row", "b"))
        work = If("row.is_wanted", (*writer.instructions(prelude), *[Barrier()] * writer.symbols.has_buffers), row)
        first = Let("u32", "member", Binary("cache.first_token", "+", call("b.warp")))
        turn = *_team(lanes), *self._begun(writer, "member"), work
        turns = For(
            first, Binary("member", "<", "cache.end_token"), Binary("member", "+=", "CONSUMER_WARPS"), turn, True
        )
        return [If(call("cache.find_fresh_rows", "b"), (turns, Barrier()))]

    def _apart(self) -> list[Statement]:
        instructions, group = (
            self.phase.instructions,
            Let("const auto", "group", call(templated("Tokens", self.tokens), "b")),
        )
        if self.tokens == 1:
            return self.writer.instructions(instructions)
        if any(map(sees_ahead, instructions)):
            return [group, self._turns(instructions, 0, appends_only=True), self._turns(instructions, 0)]
        if not isinstance(signal := instructions[-1], SignalRoute):
            return [group, self._turns(instructions, self.phase.team)]
        routes, number = self.symbols.resident(signal.route), self.symbols.address("route number", signal.number)
        turns = self._turns(instructions[:-1], self.phase.team)
        return [group, turns, call("dispatch", "b", self._table(signal.route), routes, number)]

    def _shared(self, instruction: MatMul) -> list[Statement]:
        instructions, at = self.phase.instructions, self.phase.instructions.index(instruction)
        prelude, body = self.phase.prelude, list[Statement]()
        if prelude and isinstance(rejoin := prelude[-1], Rejoin):
            body += self._turns(prelude[:-1], rejoin.team), Barrier()
        writer = self._writer()
        fill = self._turn(writer, [*writer.instructions(instructions[len(prelude) : at]), writer.fill(instruction)])
        members: Expression = "group"
        if instruction.route and instruction.layout.kept_apart > 1:
            members = call("all_picks", self._table(instruction.route), "group.count")
        body += self.writer.matmul(instruction, members, fill)
        turns = self._turns(instructions[at + 1 :], self.phase.team)
        if (takers := self.phase.takers) > 1:
            group = call(templated("SomeTokens", self.tokens, takers), "b", "task.number")
            return [Let("const auto", "group", group), *body, If("group.is_wanted", (turns,))]
        body.append(turns)
        if not instruction.route or self.phase.sharing == "together":
            return [Let("const auto", "group", self.writer.tokens(instruction, self.tokens)), *body]
        slots = instruction.route.size
        kind = templated(
            "ExpertGroup", slots, size_of(self.phase.task_axes) // slots, instruction.dots[0][0].size // slots
        )
        groups = Let("auto", "group", call(kind, self._table(instruction.route), "task.item"))
        return [For(groups, call("group.next"), None, (*body, Barrier()))]

    def _table(self, route: Node) -> Prefix:
        return Prefix("*", self.symbols.experts(route, templated("DispatchTable", route.size)))

    def _turns(self, instructions: Sequence[Instruction], team: int, appends_only: bool = False) -> Statement:
        writer = self._writer(team)
        writer.appends_only = appends_only
        body = writer.instructions(instructions)
        if not team:
            turn = self._turn(writer, body)
            return For(Let("u32", "member", 0), _HAS_MEMBER, Prefix("++", "member"), turn, rolled=True)
        first, teams = call("first_lane", Binary(pushing_thread(self.phase), "/", team)), Binary("THREADS", "/", team)
        if not keeps_step(team, instructions, target := self.symbols.schedule.target):
            assert team == target.warp_lanes or not writer.symbols.has_buffers, "these teams can share no barrier"
            turn = *_team(team), *self._turn(writer, body)
            return For(Let("u32", "member", first), _HAS_MEMBER, Binary("member", "+=", teams), turn, rolled=True)
        # A team with no token reads the last one's values, passes the same barriers, and writes nothing.
        own = Let("const u32", "own", Binary("done", "+", first))
        member = Let("const u32", "member", call("min", "own", Binary("group.count", "-", 1)))
        turn = own, member, *_team(team), *self._turn(writer, _only_if(Binary("own", "==", "member"), body))
        return For(Let("u32", "done", 0), Binary("done", "<", "group.count"), Binary("done", "+=", teams), turn, True)

    def _writer(self, team: int = 0) -> InstructionWriter:
        """For a turn."""
        writer = InstructionWriter(self.symbols.for_turn())
        writer.team = team
        return writer

    def _turn(self, writer: InstructionWriter, body: Sequence[Statement]) -> Statements:
        """The next token takes over the buffers that have no copy for each."""
        return *self._begun(writer, call("group.token", "member")), *body, *[Barrier()] * writer.symbols.has_buffers

    def _begun(self, writer: InstructionWriter, token: Expression) -> Statements:
        """The start of a turn whose body has been written."""
        task = Element(self.partition, call("opaque_uniform", "t"))
        own = call("group.task", task, "member") if self.phase.sharing == "by expert" else task
        begun = Let("const u32", "token", call("b.begin_token", token))
        return begun, Let("const auto", "task", own), *writer.symbols.declarations


def _team(size: int) -> Statements:
    return Let("auto", "team", call(templated("Team", size), "b")), Let("auto&", "b", "team")


def _only_if(test: Expression, body: Sequence[Statement]) -> list[Statement]:
    """But for barriers, and for what later statements may name."""
    guarded = list[Statement]()
    for is_free, run in groupby(body, lambda each: isinstance(each, Let | Using | Barrier)):
        statements = tuple(run)
        guarded += statements if is_free else [If(test, statements)]
    return guarded


def _quotes(schedule: Schedule, program: Program, phase: Phase) -> list[str]:
    """The spec lines behind a phase's ops, in order."""
    pending: list[Node] = []
    for instruction in phase.instructions:
        if isinstance(instruction, Compute | Store | Attention):
            pending.append(instruction.node)
        elif isinstance(instruction, Epilogue):
            pending += instruction.chain
    own, nodes = set(pending), set(pending)
    while pending:
        for source in pending.pop().inputs:
            arrives = source in schedule.channels or source in program.resident
            if source not in nodes and source.inputs and (source in own or not arrives):
                nodes.add(source)
                pending.append(source)
    places = (node.where for node in sorted(nodes, key=lambda node: node.id))
    lines = dict.fromkeys(comment(f"{Path(where.file).name}:{where.line}: {where.text.strip()}") for where in places)
    return list(lines)[:_MOST_QUOTES]
