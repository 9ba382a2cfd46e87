"""The body of a wide step's phase: the narrow one's code in loops over tokens, around one pass over its matrices."""

from __future__ import annotations

from kogc.codegen.phase import FILL, Body, PhaseWriter, over_tasks, row_count, weights_type
from kogc.codegen.symbols import Addresses, Tables, TokenSymbols
from kogc.ir.axes import size_of
from kogc.ir.code import (
    Barrier,
    Binary,
    Call,
    Element,
    Expression,
    For,
    Function,
    Lambda,
    Leave,
    Let,
    Prefix,
    Statement,
    Statements,
    call,
    templated,
    total,
)
from kogc.ir.phases import Choose, Multiply, Phase
from kogc.ir.schedule import Schedule
from kogc.ir.wide import WidePhase

_TOGETHER = Let("const auto", "turn", call("Together", "b"))


def emit_wide_phase(schedule: Schedule, phase: WidePhase, tables: Tables) -> Body:
    writer = _WideWriter(schedule, phase, tables)
    body, addresses = writer.body(), writer.addresses.values
    return Body(phase.first, Function("void", tuple(addresses), (body,)), [*addresses.values()], list)


def emit_wide_vote(phase: Phase) -> list[Statement]:
    """They return whether the step's barrier says to stop."""
    (step,) = phase.steps
    assert isinstance(step, Choose)
    words = [total("b.launch.channels", channel.offset) for channel in (step.select, step.vote)]
    tally = call("b.local<u32>", phase.locals["tally"].offset)
    sampler = Call("Sampler", ("b", "nullptr", "{}", tally, *words, *(channel.offset for channel in step.across)), "{}")
    choice = Let("const Choice", "choice", call("sampler.settle", 0))
    return [Let("auto", "sampler", sampler), choice, Leave("return", "choice.stop")]


class _PartWriter(PhaseWriter):
    """What one token does of a phase."""

    def __init__(self, symbols: TokenSymbols, phase: WidePhase) -> None:
        super().__init__(symbols)
        self.one_task, self.multiply, self._shares_matrices = False, phase.first.multiply, phase.rest is not None

    def _multiply(self, step: Multiply) -> list[Statement]:
        if not self._shares_matrices:
            return super()._multiply(step)
        return [call("supply", Lambda(FILL, (self._fill(step),)))]


class _WideWriter:
    def __init__(self, schedule: Schedule, phase: WidePhase, tables: Tables) -> None:
        self.schedule, self.phase, self.tables, self.addresses = schedule, phase, tables, Addresses()
        self.partition, self.multiply = tables.partition(phase.first), phase.first.multiply

    def body(self) -> Statement:
        first = self.phase.first
        if self.phase.rest and self.multiply:
            return over_tasks(self.partition, first.partition.is_single, self._shared(self.multiply, self.phase.rest))
        return over_tasks(self.partition, first.partition.is_single, [_TOGETHER, self._each(first), *self._make_plan()])

    def _plan(self) -> Expression:
        plan = self.phase.plan
        assert plan
        local = templated("b.local", templated("Plan", plan.route.size))
        return Prefix("*", call(local, self.addresses.add("plan", plan.local.offset)))

    def _make_plan(self) -> list[Statement]:
        if not (plan := self.phase.plan) or self.multiply:
            return []
        route = call("b.local<char>", self.addresses.add("route", self.schedule.resident[plan.route].offset))
        return [call("make_plan", "b", self._plan(), route, self.addresses.add("route number", plan.number))]

    def _shared(self, step: Multiply, rest: Phase) -> list[Statement]:
        first, partials = self.phase.first, self.phase.partials
        assert partials
        offsets = first.locals["operand"].offset, first.locals["products"].offset, partials.offset
        areas = (call("b.local<float>", offset) for offset in offsets)
        prepare = Lambda("u32 member, auto supply", self._part(first))
        function = templated("wide_matvec", "Weights", first.most_rows)
        body = weights_type(step), call(function, "b", "turn", row_count(step.dots), *areas, prepare), self._each(rest)
        task = Let("const auto", "task", Element(self.partition.tasks, "t"))
        if not step.route:
            return [task, _TOGETHER, *body]
        slots = step.route.size
        items, rows = size_of(first.task_axes) // slots, step.dots[0][0].size // slots
        if self.phase.sharing == "union":
            turn = Let("auto", "turn", call(templated("Union", slots, items, rows), self._plan(), "task.item"))
            return [task, For(turn, call("turn.next"), None, (*body, Barrier())), call("b.pass_experts")]
        slot = 0 if step.layout.slots == slots else Binary("task.item", "/", items)
        turn = Let("const auto", "turn", call(templated("Routed", slots), "b", self._plan(), slot))
        return [task, turn, *body, call("b.pass_experts")]

    def _each(self, part: Phase) -> Statement:
        test = Binary("member", "<", "turn.count")
        return For(Let("u32", "member", 0), test, Prefix("++", "member"), self._part(part), rolled=True)

    def _part(self, part: Phase) -> Statements:
        shared = self.phase.rest is not None
        symbols = TokenSymbols(self.schedule, part, self.tables, self.addresses, self.phase.first.most_rows * shared)
        body = _PartWriter(symbols, self.phase).steps()
        token = Let("const u32", "token", call("begin_token", "b", call("turn.token", "member")))
        task = Let(
            "const auto",
            "task",
            call("turn.task", Element(self.partition.tasks, call("opaque_uniform", "t")), "member"),
        )
        # The next token takes over its buffers.
        has_buffers = bool(part.locals.keys() - ({"operand", "products"} if shared else set()))
        return token, task, *symbols.declarations, *body, *[Barrier()] * has_buffers
