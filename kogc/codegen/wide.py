"""The body of a wide step's phase: the narrow one's code in loops over tokens, around one pass over its matrices."""

from __future__ import annotations

from kogc.codegen.loops import braces, indent
from kogc.codegen.phase import Body, PhaseWriter, layout_type, row_count
from kogc.codegen.symbols import Symbols, Tables, TokenSymbols, comment
from kogc.ir.axes import size_of
from kogc.ir.phases import Choose, Multiply, Phase
from kogc.ir.schedule import Schedule
from kogc.ir.wide import WidePhase


def emit_wide_phase(schedule: Schedule, phase: WidePhase, tables: Tables) -> Body:
    writer = _WideWriter(schedule, phase, tables)
    return Body(comment(phase.first.name), [], "\n".join(indent(writer.body())), writer.addresses)


def emit_wide_vote(phase: Phase) -> str:
    """An expression: whether the step's barrier says to stop."""
    (step,) = phase.steps
    assert isinstance(step, Choose)
    words = [f"b.launch.mail + {box.offset}" for box in (step.select, step.vote)] + [
        str(box.offset) for box in step.across
    ]
    return (
        f"Sampler{{b, nullptr, {{}}, b.local<u32>({phase.locals['tally'].offset}), {', '.join(words)}}}.settle(0).stop"
    )


class _PartWriter(PhaseWriter):
    """What one token does of a phase."""

    def __init__(self, symbols: Symbols, phase: WidePhase) -> None:
        super().__init__(symbols)
        self.one_task, self.multiply, self._shares_matrices = False, phase.first.multiply, phase.rest is not None

    def _multiply(self, step: Multiply) -> list[str]:
        if not self._shares_matrices:
            return super()._multiply(step)
        return braces("supply([&](u32 first, u32 count, auto operand)", self._fill(step), "});")


class _WideWriter:
    def __init__(self, schedule: Schedule, phase: WidePhase, tables: Tables) -> None:
        self.schedule, self.phase, self.tables, self.addresses = schedule, phase, tables, list[int]()
        self.deal, self.multiply = tables.deal(phase.first.deal), phase.first.multiply

    def body(self) -> list[str]:
        first, deal = self.phase.first, self.deal
        if self.phase.rest and self.multiply:
            lines = self._shared(self.multiply, self.phase.rest)
        else:
            lines = ["const Together turn(b);", *self._each(first), *self._make_plan()]
        tasks = f"int t = {deal}_FIRST[b.index]; t < {deal}_FIRST[b.index + 1]"
        return braces(f"if ({tasks})" if first.deal.is_single else f"for ({tasks}; ++t)", [*lines, "b.sync();"])

    def _address(self, value: int) -> str:
        self.addresses.append(value)
        return f"address[{len(self.addresses) - 1}]"

    def _plan(self) -> str:
        assert self.phase.plan
        return f"b.local<Plan<{self.phase.plan.route.size}>>({self._address(self.phase.plan.local.offset)})"

    def _make_plan(self) -> list[str]:
        if not (plan := self.phase.plan) or self.multiply:
            return []
        route = f"b.local<char>({self._address(self.schedule.kept[plan.route].offset)})"
        return [f"make_plan(b, *{self._plan()}, {route}, {self._address(plan.number)});"]

    def _shared(self, step: Multiply, rest: Phase) -> list[str]:
        first, partials = self.phase.first, self.phase.partials
        assert partials
        offsets = first.locals["operand"].offset, first.locals["products"].offset, partials.offset
        areas = ", ".join(f"b.local<float>({offset})" for offset in offsets)
        head = f"wide_matvec<{layout_type(step)}, {first.most_rows}>(b, turn, {row_count(step.dots)}, {areas}, "
        lines = [*braces(f"{head}[&](u32 member, auto supply)", self._part(first), "});"), *self._each(rest)]
        task = f"const auto task = {self.deal}[t];"
        if not step.route:
            return [task, "const Together turn(b);", *lines]
        slots = step.route.size
        items, rows = size_of(first.pins) // slots, step.dots[0][0].size // slots
        if self.phase.sharing == "union":
            turns = f"for (Union<{slots}, {items}, {rows}> turn(*{self._plan()}, task.item); turn.next();)"
            return [task, *braces(turns, [*lines, "b.sync();"]), "b.pass_experts();"]
        slot = "0" if step.layout.slots == slots else f"task.item / {items}"
        return [task, f"const Routed<{slots}> turn(b, *{self._plan()}, {slot});", *lines, "b.pass_experts();"]

    def _each(self, part: Phase) -> list[str]:
        return braces("KOG_ROLLED for (u32 member = 0; member < turn.count; ++member)", self._part(part))

    def _part(self, part: Phase) -> list[str]:
        shared = self.phase.rest is not None
        symbols = TokenSymbols(self.schedule, part, self.tables, self.addresses, self.phase.first.most_rows * shared)
        lines = _PartWriter(symbols, self.phase).steps()
        head = ["const u32 token = begin_token(b, turn.token(member));"]
        head += [f"const auto task = turn.task({self.deal}[opaque_uniform(t)], member);"]
        # The next token takes over its buffers.
        has_buffers = bool(part.locals.keys() - ({"operand", "products"} if shared else set()))
        return [*head, *symbols.declarations, *lines, *["b.sync();"] * has_buffers]
