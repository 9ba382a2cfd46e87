"""A phase's body: loops strided over a block's threads, and calls to the block's primitives, alike on every target."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from kogc.codegen.caches import CacheSteps
from kogc.codegen.expressions import bare
from kogc.codegen.index import Index, flatten, variable
from kogc.codegen.loops import braces, in_panels, indent, strided
from kogc.codegen.small import SmallSteps
from kogc.codegen.symbols import Symbols, Tables, comment
from kogc.ir import ops
from kogc.ir.axes import Axes, size_of
from kogc.ir.graph import Node
from kogc.ir.phases import (
    Announce,
    Append,
    Attention,
    Choose,
    Compute,
    Finish,
    Multiply,
    Phase,
    Pick,
    Recall,
    Receive,
    ReceiveNormed,
    ReceiveRows,
    Step,
    Store,
    is_long_reduction,
)
from kogc.ir.schedule import Schedule

_MOST_QUOTES = 16


@dataclass(frozen=True)
class Body:
    title: str
    quotes: list[str]
    code: str
    addresses: list[int]


def emit_phase(schedule: Schedule, phase: Phase, tables: Tables) -> Body:
    writer = PhaseWriter(Symbols(schedule, phase, tables))
    lines = writer.body()
    code = "\n".join(indent([*writer.symbols.declarations, *lines]))
    return Body(comment(phase.name), _quotes(schedule, phase), code, writer.symbols.addresses)


class PhaseWriter(SmallSteps, CacheSteps):
    def __init__(self, symbols: Symbols) -> None:
        super().__init__(symbols)
        self.multiply = self.phase.multiply  # whose products the epilogue reads
        self._rows: dict[Node, str] = {}
        self._early: dict[tuple[int, Node], str] = {}

    def body(self) -> list[str]:
        deal, steps = self.symbols.tables.deal(self.phase.deal), self.phase.steps
        if isinstance(steps[0], Choose):
            return self._choose(steps[0], deal)
        lines = [f"const auto task = {deal}[t];", *self.steps()]
        tasks = f"int t = {deal}_FIRST[b.index]; t < {deal}_FIRST[b.index + 1]"
        return braces(f"if ({tasks})" if self.one_task else f"for ({tasks}; ++t)", [*lines, "b.sync();"])

    def steps(self) -> list[str]:
        """The code of one task."""
        steps, lines = self.phase.steps, list[str]()
        for step in steps:
            lines += self._open_cache(step) if isinstance(step, Attention) else []
            lines += self._open_rows(step) if isinstance(step, ReceiveRows) else []
            lines += self._load_early(step) if isinstance(step, Finish) and step.early else []
        for step in steps:
            lines += self._step(step)
        return lines

    def _step(self, step: Step) -> list[str]:
        match step:
            case Receive():
                return self._receive(step.nodes)
            case ReceiveNormed():
                return self._receive_normed(step)
            case ReceiveRows():
                return [f"receive_rows(b, {self.symbols.local(step.node)}, {self._rows[step.node]});"]
            case Compute(node) if isinstance(node.op, ops.TopK):
                return self._top_k(node)
            case Compute(node) if isinstance(node.op, ops.Chain):
                return self._chain(node)
            case Recall() | Store():
                return self._state(step)
            case Append():
                return self._append(step.node)
            case Pick():
                return self._pick(step)
            case Announce():
                return [f"b.announce({self.symbols.address(step.number)});"]
            case Compute():
                return self._reduce(step.node) if is_long_reduction(step.node) else self._compute(step.node)
            case Multiply():
                return self._multiply(step)
            case Attention():
                return self._attend(step) if isinstance(step.node.op, ops.Attend) else self._search(step.node)
            case Finish():
                return self._finish(step)
        return ["b.sync();"]

    def _slice(self, node: Node, axes: Axes, skip: str) -> str:
        """The start of the task's slice of a mailbox, which is all of these axes."""
        _, at = self._enter((Index(), axes))
        first = flatten(self.schedule.mailboxes[node].axes, at)
        return " + ".join(filter(None, [self.symbols.mail(node), str(first) if first.terms else "", skip]))

    def _span(self, node: Node, axes: Axes, count: int, skip: str = "") -> str:
        return f"span<{count}>({self._slice(node, axes, skip)})"

    def _open_rows(self, step: ReceiveRows) -> list[str]:
        *terms, own = self.phase.locals[step.node].axes
        rows, each = f"task.rows[{step.row_set}]", size_of(step.axes)
        first = self._slice(step.node, (*terms, *step.axes), f"u32({rows}.begin) % {each}")
        name = self._rows[step.node] = self.symbols.fresh(f"{self.schedule.graph.name(step.node)}_rows")
        lines = [f"auto {name} = row_span<{size_of(terms)}, {each}, {own.size}>({first}, {rows}.count);"]
        return lines + [f"glance(b, {name});" for each in self.phase.steps if isinstance(each, Multiply)]

    def _receive(self, nodes: tuple[Node, ...]) -> list[str]:
        spans = [self._span(node, axes := self.phase.locals[node].axes, size_of(axes)) for node in nodes]
        return [f"receive(b, {self.symbols.local(nodes[0])}, {', '.join(spans)});"]

    def _receive_normed(self, step: ReceiveNormed) -> list[str]:
        (x, gain), axes = step.gained.inputs, self.phase.locals[step.gained].axes
        scope, at = self._enter(self._over("i", axes))
        element = f"return {bare(scope.read(gain, at, 'float'))};"
        areas = f"{self.symbols.local(step.gained)}, {self.symbols.local(step.squares)}"
        head = f"receive_normed(b, {areas}, {self._span(x, axes, size_of(axes))}, [&](u32 i)"
        return braces(head, [*scope.lines, element], "});")

    def _load_early(self, step: Finish) -> list[str]:
        """A thread has at most one row. Nothing waits for these loads until the task's matrices have streamed."""
        rows, lines = f"task.rows[{step.row_set}]", []
        scope, at = self._enter(self._over("row", step.axes))
        values = {node: bare(scope.read(node, at, "float")) for node in step.early}
        for node in step.early:
            self._early[step.row_set, node] = name = self.symbols.fresh(node)
            lines.append(f"float {name} = 0;")
        inside = [f"{self._early[step.row_set, node]} = {value};" for node, value in values.items()]
        return lines + braces(
            f"if (b.thread < u32({rows}.count))", [f"const Count row = {rows}.begin + b.thread;", *scope.lines, *inside]
        )

    def _multiply(self, step: Multiply) -> list[str]:
        fill, areas = self._fill(step), f"{self.symbols.local('operand')}, {self.symbols.local('products')}"
        head = (
            f"matvec<{layout_type(step)}>(b, {row_count(step.dots)}, {areas}, [&](u32 first, u32 count, auto operand)"
        )
        return braces(head, fill, "});")

    def _fill(self, step: Multiply) -> list[str]:
        """Puts `count` of the operand's columns, from `first` on."""
        layout, over = step.layout, step.dot.over
        if not step.direct:
            return self._loop(step.operand, over, "operand.put({}, {});", layout)
        span = self._span(step.operand, over, layout.panel * layout.group, "first" if in_panels(layout) else "")
        return [f"receive_operand(b, operand, {span}, count);"]

    def _finish(self, step: Finish) -> list[str]:
        rows, symbols = f"task.rows[{step.row_set}]", self.symbols
        scope, at = self._enter(self._over("row", step.axes))
        counted = self._own_axis(step)
        at[counted] = variable("r", counted.size)
        own = {node: f"{symbols.kept(node)}[{rows}.base + r]" for node in step.recalled}
        own |= {node: self._early[step.row_set, node] for node in step.early}
        dots = self.multiply.dots if self.multiply else ()
        for node in step.chain:
            if isinstance(node.op, ops.Published):
                own[node] = own[node.inputs[0]]
                continue
            if isinstance(node.op, ops.Dot):
                before = dots[: dots.index((node, step.row_set))]
                text = f"{symbols.local('products')}[{row_count(before) + ' + ' if before else ''}r]"
            else:
                arguments = [own.get(source) or scope.read(source, at, "float") for source in node.inputs]
                text = arguments[0] if isinstance(node.op, ops.Hop) else scope.apply(node, arguments)
            own[node] = scope.bind(node, text)
        lines = [f"const Count row = {rows}.begin + r;", *scope.lines]
        lines += [
            f"publish(b, {symbols.mail(n)} + row, {own[n]});" for n in step.sends if not isinstance(n.op, ops.Exchange)
        ]
        for node in (node for node in step.sends if isinstance(node.op, ops.Exchange)):
            first = f"{symbols.packets(node)} + b.launch.rank * {size_of(step.axes)}"
            lines.append(f"push(b, {first} + row, {own[node]});")
        lines += [f"{symbols.kept(node)}[{rows}.base + r] = {own[node]};" for node in step.keeps]
        return braces(strided("r", f"Count({rows}.count)"), lines)

    def _choose(self, step: Choose, deal: str) -> list[str]:
        words = ", ".join(f"b.launch.mail + {self.symbols.address(box.offset)}" for box in (step.select, step.vote))
        words += "".join(f", u32({self.symbols.address(box.offset)})" for box in step.across)
        logits, tally = self.symbols.kept(step.logits), self.symbols.local("tally", "u32")
        return [f"return Sampler{{b, {logits}, {deal}[b.index].rows[0], {tally}, {words}}}.choose();"]


def layout_type(step: Multiply) -> str:
    layout = step.layout
    sizes = [layout.columns, layout.padded, layout.panel, layout.step]
    sizes += [layout.scaled, layout.slots, layout.group] if step.route else [layout.scaled] if layout.scaled else []
    return f"Layout<{layout.format}, {', '.join(map(str, sizes))}>"


def row_count(dots: Iterable[tuple[Node, int]]) -> str:
    return " + ".join(f"task.rows[{row_set}].count" for _, row_set in dots)


def _quotes(schedule: Schedule, phase: Phase) -> list[str]:
    """The spec lines behind a phase's ops, in order."""
    pending: list[Node] = []
    for step in phase.steps:
        if isinstance(step, Compute | Store | Attention):
            pending.append(step.node)
        elif isinstance(step, Finish):
            pending += step.chain
    own, nodes = set(pending), set(pending)
    while pending:
        for source in pending.pop().inputs:
            arrives = source in schedule.mailboxes or source in schedule.kept
            if source not in nodes and source.inputs and (source in own or not arrives):
                nodes.add(source)
                pending.append(source)
    places = (node.where for node in sorted(nodes, key=lambda node: node.id))
    lines = dict.fromkeys(comment(f"{Path(where.file).name}:{where.line}: {where.text.strip()}") for where in places)
    return list(lines)[:_MOST_QUOTES]
