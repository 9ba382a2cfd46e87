"""A phase's function: the loops over a block's tasks and a step's tokens, alike on every target."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from kogc.codegen.caches import sees_ahead
from kogc.codegen.instructions import InstructionWriter, pushing_thread
from kogc.codegen.symbols import Symbols, Tables, comment
from kogc.ir.axes import size_of
from kogc.ir.code import (
    Barrier,
    Binary,
    Element,
    For,
    Function,
    If,
    Let,
    Prefix,
    Statement,
    Statements,
    call,
    templated,
)
from kogc.ir.graph import Node
from kogc.ir.phases import Attention, Compute, Epilogue, Instruction, MatMul, Phase, Sample, SignalRoute, Store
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
        """A block has at most one token's turn, at the task of the block that many places before it."""
        start = Let("const u32", "t", Binary(Binary(Binary("b.index", "+", "BLOCKS"), "-", "member"), "%", "BLOCKS"))
        has_task = Binary(call("first_lane", f"{self.partition}[t].item"), "!=", "NO_TASK")
        turn = self._turn(self.phase.instructions, None)
        body = If(has_task, turn if Barrier() in turn[-1:] else (*turn, Barrier()), start)
        group = Let("const auto", "group", call(templated("Tokens", self.tokens), "b"))
        members = For(Let("u32", "member", 0), _HAS_MEMBER, Prefix("++", "member"), (body,), rolled=True)
        return If("group.count", (members,), group)

    def _apart(self) -> list[Statement]:
        instructions, group = (
            self.phase.instructions,
            Let("const auto", "group", call(templated("Tokens", self.tokens), "b")),
        )
        if self.tokens == 1:
            return self.writer.instructions(instructions)
        if any(map(sees_ahead, instructions)):
            return [group, self._turns(instructions, appends_only=True), self._turns(instructions)]
        if not isinstance(signal := instructions[-1], SignalRoute):
            return [group, self._turns(instructions)]
        routes, number = self.symbols.resident(signal.route), self.symbols.address("route number", signal.number)
        return [group, self._turns(instructions[:-1]), call("dispatch", "b", self._table(signal.route), routes, number)]

    def _shared(self, instruction: MatMul) -> list[Statement]:
        instructions, at = self.phase.instructions, self.phase.instructions.index(instruction)
        body = (
            *self.writer.matmul(instruction, "group", self._turn(instructions[:at], instruction)),
            self._turns(instructions[at + 1 :]),
        )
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

    def _turns(self, instructions: Sequence[Instruction], appends_only: bool = False) -> Statement:
        turn = self._turn(instructions, None, appends_only)
        if not (size := self.phase.team):
            return For(Let("u32", "member", 0), _HAS_MEMBER, Prefix("++", "member"), turn, rolled=True)
        first = call("first_lane", Binary(pushing_thread(self.phase), "/", size))
        team = Let("auto", "team", call(templated("Team", size), "b")), Let("auto&", "b", "team")
        further = Binary("member", "+=", Binary("THREADS", "/", size))
        return For(Let("u32", "member", first), _HAS_MEMBER, further, (*team, *turn), rolled=True)

    def _turn(
        self, instructions: Sequence[Instruction], fills: MatMul | None, appends_only: bool = False
    ) -> Statements:
        writer = InstructionWriter(symbols := self.symbols.for_turn())
        writer.appends_only, writer.in_team = appends_only, bool(self.phase.team) and not fills
        body = [*writer.instructions(instructions), *([writer.fill(fills)] if fills else [])]
        token = Let("const u32", "token", call("b.begin_token", call("group.token", "member")))
        task = Element(self.partition, call("opaque_uniform", "t"))
        own = call("group.task", task, "member") if self.phase.sharing == "by expert" else task
        # The next token takes over the buffers that have no token axis.
        return token, Let("const auto", "task", own), *symbols.declarations, *body, *[Barrier()] * symbols.has_buffers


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
