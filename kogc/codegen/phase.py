"""A phase's body: loops strided over a block's threads, and calls to the block's primitives, alike on every target."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from kogc.codegen.caches import CacheSteps
from kogc.codegen.loops import in_panels, rows_of, strided
from kogc.codegen.symbols import Addresses, PartitionNames, Symbols, Tables, comment, labelled
from kogc.ir import ops
from kogc.ir.axes import Axes, size_of
from kogc.ir.code import (
    Assign,
    Barrier,
    Binary,
    Call,
    Element,
    Expression,
    For,
    Function,
    If,
    Lambda,
    Leave,
    Let,
    Prefix,
    Statement,
    Using,
    call,
    templated,
    total,
)
from kogc.ir.graph import Node
from kogc.ir.index import Index, flatten, variable
from kogc.ir.phases import (
    Append,
    Attention,
    Choose,
    Compute,
    Epilogue,
    LoadState,
    Multiply,
    Phase,
    Receive,
    ReceiveNormed,
    ReceiveRows,
    SelectRows,
    SignalRoute,
    Step,
    Store,
    is_long_reduction,
)
from kogc.ir.schedule import Schedule

FILL = "u32 first, u32 count, auto operand"  # the parameters of what puts `count` of an operand's columns
_MOST_QUOTES = 16


@dataclass(frozen=True)
class Body:
    phase: Phase
    function: Function
    addresses: list[int]
    quotes: Callable[[], list[str]]


def emit_phase(schedule: Schedule, phase: Phase, tables: Tables) -> Body:
    addresses, result = Addresses(), "Choice" if isinstance(phase.steps[0], Choose) else "void"
    writer = PhaseWriter(Symbols(schedule, phase, tables, addresses))
    body = writer.body()
    function = Function(result, tuple(addresses.values), (*writer.symbols.declarations, *body))
    return Body(phase, function, [*addresses.values.values()], functools.partial(_quotes, schedule, phase))


def over_tasks(partition: PartitionNames, is_single: bool, body: Iterable[Statement]) -> Statement:
    """For each of the block's tasks, `t`."""
    first = Let("int", "t", Element(partition.first, "b.index"))
    test, body = Binary("t", "<", Element(partition.first, total("b.index", 1))), (*body, Barrier())
    return If(test, body, first) if is_single else For(first, test, Prefix("++", "t"), body)


class PhaseWriter(CacheSteps):
    def __init__(self, symbols: Symbols) -> None:
        super().__init__(symbols)
        self.multiply = self.phase.multiply  # whose products the epilogue reads
        self._rows: dict[Node, str] = {}
        self._early: dict[tuple[int, Node], str] = {}

    def body(self) -> list[Statement]:
        partition, steps = self.symbols.tables.partition(self.phase), self.phase.steps
        if isinstance(steps[0], Choose):
            return self._choose(steps[0], partition)
        return [
            over_tasks(
                partition, self.one_task, [Let("const auto", "task", Element(partition.tasks, "t")), *self.steps()]
            )
        ]

    def steps(self) -> list[Statement]:
        """The code of one task."""
        steps, body = self.phase.steps, list[Statement]()
        for step in steps:
            body += self._open_cache(step) if isinstance(step, Attention) else []
            body += self._open_rows(step) if isinstance(step, ReceiveRows) else []
            body += self._load_early(step) if isinstance(step, Epilogue) and step.early else []
        for step in steps:
            body += self._step(step)
        return body

    def _step(self, step: Step) -> list[Statement]:
        match step:
            case Receive():
                return [self._receive(step.nodes)]
            case ReceiveNormed():
                return [self._receive_normed(step)]
            case ReceiveRows():
                return [call("receive_rows", "b", self.symbols.local(step.node), self._rows[step.node])]
            case Compute(node) if isinstance(node.op, ops.TopK):
                return [self._top_k(node)]
            case Compute(node) if isinstance(node.op, ops.Chain):
                return [self._chain(node)]
            case LoadState() | Store():
                return [self._state(step)]
            case Append():
                return self._append(step.node)
            case SelectRows():
                return [self._pick(step)]
            case SignalRoute():
                return [call("b.signal_route", self.symbols.address("route number", step.number))]
            case Compute():
                return [self._reduce(step.node)] if is_long_reduction(step.node) else self._compute(step.node)
            case Multiply():
                return self._multiply(step)
            case Attention():
                return [self._attend(step)] if isinstance(step.node.op, ops.Attend) else self._search(step.node)
            case Epilogue():
                return [self._epilogue(step)]
        return [Barrier()]

    def _slice(self, node: Node, axes: Axes, skip: Expression | None) -> Expression:
        """The start of the task's slice of a channel, which is all of these axes."""
        _, at = self._enter((Index(), axes))
        first = flatten(self.schedule.channels[node].axes, at)
        return total(self.symbols.channel(node), first if first.terms else None, skip)

    def _span(self, node: Node, axes: Axes, count: int, skip: Expression | None = None) -> Expression:
        return call(templated("span", count), self._slice(node, axes, skip))

    def _open_rows(self, step: ReceiveRows) -> list[Statement]:
        *terms, own = self.phase.locals[step.node].axes
        each, begin = size_of(step.axes), call("u32", rows_of(step.row_set, "begin"))
        first = self._slice(step.node, (*terms, *step.axes), Binary(begin, "%", each))
        name = self._rows[step.node] = self.symbols.fresh(f"{self.schedule.graph.name(step.node)} rows")
        rows = call(templated("row_span", size_of(terms), each, own.size), first, rows_of(step.row_set, "count"))
        return [Let("auto", name, rows), *[call("poll_early", "b", name)] * bool(self.phase.multiply)]

    def _receive(self, nodes: tuple[Node, ...]) -> Statement:
        spans = [self._span(node, axes := self.phase.locals[node].axes, size_of(axes)) for node in nodes]
        return call("receive", "b", self.symbols.local(nodes[0]), *spans)

    def _receive_normed(self, step: ReceiveNormed) -> Statement:
        (x, gain), axes = step.gained.inputs, self.phase.locals[step.gained].axes
        term = self._term(gain, i=axes)
        areas = self.symbols.local(step.gained), self.symbols.local(step.squares)
        return call("receive_normed", "b", *areas, self._span(x, axes, size_of(axes)), term)

    def _load_early(self, step: Epilogue) -> list[Statement]:
        """A thread has at most one row. Nothing waits for these loads until the task's matrices have streamed."""
        scope, at = self._enter(self._over("row", step.axes))
        values = {node: scope.read(node, at, "float") for node in step.early}
        names = {node: self.symbols.fresh(node) for node in step.early}
        self._early |= {(step.row_set, node): name for node, name in names.items()}
        row = Let("const Count", "row", total(rows_of(step.row_set, "begin"), "b.thread"))
        loads = row, *scope.statements, *(Assign(names[node], value) for node, value in values.items())
        has_row = Binary("b.thread", "<", call("u32", rows_of(step.row_set, "count")))
        return [*(Let("float", name, 0) for name in names.values()), If(has_row, loads)]

    def _multiply(self, step: Multiply) -> list[Statement]:
        fill = Lambda(FILL, (self._fill(step),))
        areas = self.symbols.local("operand"), self.symbols.local("products")
        return [weights_type(step), call("matvec<Weights>", "b", row_count(step.dots), *areas, fill)]

    def _fill(self, step: Multiply) -> Statement:
        layout, over = step.layout, step.dot.over
        if not step.direct:
            return self._loop(step.operand, over, functools.partial(call, "operand.put"), layout)
        span = self._span(step.operand, over, layout.panel * layout.group, "first" if in_panels(layout) else None)
        return call("receive_operand", "b", "operand", span, "count")

    def _epilogue(self, step: Epilogue) -> Statement:
        symbols, in_block = self.symbols, total(rows_of(step.row_set, "base"), "r")
        scope, at = self._enter(self._over("row", step.axes))
        counted = self._own_axis(step)
        at[counted] = variable("r", counted.size)
        own: dict[Node, Expression] = {node: Element(symbols.resident(node), in_block) for node in step.reused}
        own |= {node: self._early[step.row_set, node] for node in step.early}
        dots = self.multiply.dots if self.multiply else ()
        for node in step.chain:
            if isinstance(node.op, ops.Published):
                own[node] = own[node.inputs[0]]
            elif isinstance(node.op, ops.Dot):
                before = dots[: dots.index((node, step.row_set))]
                index = total(row_count(before), "r") if before else "r"
                own[node] = scope.bind(node, Element(symbols.local("products"), index))
            else:
                arguments = [own[each] if each in own else scope.read(each, at, "float") for each in node.inputs]
                value = arguments[0] if isinstance(node.op, ops.Relay) else scope.apply(node, arguments)
                own[node] = scope.bind(node, value)
        body = [Let("const Count", "row", total(rows_of(step.row_set, "begin"), "r")), *scope.statements]
        exchanged = [node for node in step.sends if isinstance(node.op, ops.Exchange)]
        body += [
            call("publish", "b", total(symbols.channel(n), "row"), own[n]) for n in step.sends if n not in exchanged
        ]
        from_here = Binary("b.launch.rank", "*", size_of(step.axes))
        body += [call("push", "b", total(symbols.packets(node), from_here, "row"), own[node]) for node in exchanged]
        body += [Assign(Element(symbols.resident(node), in_block), own[node]) for node in step.keeps]
        return strided("r", call("Count", rows_of(step.row_set, "count")), body)

    def _choose(self, step: Choose, partition: PartitionNames) -> list[Statement]:
        address, names = self.symbols.address, ("select", "vote")
        own, across = zip(names, (step.select, step.vote), strict=True), zip(names, step.across, strict=False)
        words = [total("b.launch.channels", address(name, channel.offset)) for name, channel in own]
        words += [call("u32", address(f"ranks {name}", channel.offset)) for name, channel in across]
        logits, tally = self.symbols.resident(step.logits), self.symbols.local("tally", "u32")
        sampler = Call("Sampler", ("b", logits, f"{partition.tasks}[b.index].rows[0]", tally, *words), "{}")
        return [Let("auto", "sampler", sampler), Leave("return", call("sampler.choose"))]


def weights_type(step: Multiply) -> Statement:
    layout = step.layout
    sizes = {"columns": layout.columns, "padded": layout.padded, "panel": layout.panel, "step": layout.step}
    sizes |= {"scaled": layout.scaled} if layout.scaled or step.route else {}
    sizes |= {"slots": layout.slots, "group": layout.group} if step.route else {}
    return Using("Weights", labelled("Layout", layout.format, **sizes))


def row_count(dots: Iterable[tuple[Node, int]]) -> Expression:
    return total(*(rows_of(row_set, "count") for _, row_set in dots))


def _quotes(schedule: Schedule, phase: Phase) -> list[str]:
    """The spec lines behind a phase's ops, in order."""
    pending: list[Node] = []
    for step in phase.steps:
        if isinstance(step, Compute | Store | Attention):
            pending.append(step.node)
        elif isinstance(step, Epilogue):
            pending += step.chain
    own, nodes = set(pending), set(pending)
    while pending:
        for source in pending.pop().inputs:
            arrives = source in schedule.channels or source in schedule.resident
            if source not in nodes and source.inputs and (source in own or not arrives):
                nodes.add(source)
                pending.append(source)
    places = (node.where for node in sorted(nodes, key=lambda node: node.id))
    lines = dict.fromkeys(comment(f"{Path(where.file).name}:{where.line}: {where.text.strip()}") for where in places)
    return list(lines)[:_MOST_QUOTES]
