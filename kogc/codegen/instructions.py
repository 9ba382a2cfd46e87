"""A task's instructions for one token: loops strided over a block's threads, and calls to its primitives."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from kogc.codegen.caches import CacheInstructions
from kogc.codegen.loops import in_panels, rows_of, strided
from kogc.codegen.symbols import PartitionNames, Symbols, labelled
from kogc.ir import ops
from kogc.ir.axes import Axes, size_of
from kogc.ir.code import (
    Assign,
    Barrier,
    Binary,
    Call,
    Element,
    Expression,
    If,
    Lambda,
    Leave,
    Let,
    Statement,
    Statements,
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
    Compute,
    Epilogue,
    Instruction,
    LoadState,
    MatMul,
    Receive,
    ReceiveNormed,
    ReceiveRows,
    Sample,
    SelectRows,
    SignalRoute,
    Store,
    is_long_reduction,
)


class InstructionWriter(CacheInstructions):
    def __init__(self, symbols: Symbols) -> None:
        super().__init__(symbols)
        self._rows: dict[Node, str] = {}
        self._early: dict[tuple[int, Node], str] = {}

    def instructions(self, instructions: Sequence[Instruction]) -> list[Statement]:
        body, streams = list[Statement](), any(isinstance(instruction, MatMul) for instruction in instructions)
        for instruction in instructions:
            body += self._open_cache(instruction) if isinstance(instruction, Attention) else []
            body += self._open_rows(instruction, streams) if isinstance(instruction, ReceiveRows) else []
            body += self._load_early(instruction) if isinstance(instruction, Epilogue) and instruction.early else []
        for instruction in instructions:
            body += self._instruction(instruction)
        return body

    def _instruction(self, instruction: Instruction) -> list[Statement]:
        match instruction:
            case Receive():
                return [self._receive(instruction.nodes)]
            case ReceiveNormed():
                return [self._receive_normed(instruction)]
            case ReceiveRows():
                return [call("receive_rows", "b", self.symbols.local(instruction.node), self._rows[instruction.node])]
            case Compute(node) if isinstance(node.op, ops.TopK):
                return [self._top_k(node)]
            case Compute(node) if isinstance(node.op, ops.Chain):
                return [self._chain(node)]
            case LoadState() | Store():
                return [self._state(instruction)]
            case Append():
                return self._append(instruction.node)
            case SelectRows():
                return [self._pick(instruction)]
            case SignalRoute():
                return [call("b.signal_route", self.symbols.address("route number", instruction.number))]
            case Compute():
                return (
                    [self._reduce(instruction.node)]
                    if is_long_reduction(instruction.node)
                    else self._compute(instruction.node)
                )
            case MatMul():
                return self.matmul(instruction, self.tokens(instruction, 1), (self.fill(instruction),))
            case Attention():
                return (
                    [self._attend(instruction)]
                    if isinstance(instruction.node.op, ops.Attend)
                    else self._search(instruction.node)
                )
            case Epilogue():
                return [self._epilogue(instruction)]
        return [Barrier()]

    def _slice(self, node: Node, axes: Axes, skip: Expression | None) -> Expression:
        """The start of the task's slice of a channel, which is all of these axes."""
        _, at = self._enter((Index(), axes))
        first = flatten(self.schedule.channels[node].axes, at)
        return total(self.symbols.channel(node), first if first.terms else None, skip)

    def _span(self, node: Node, axes: Axes, count: int, skip: Expression | None = None) -> Expression:
        return call(templated("span", count), self._slice(node, axes, skip))

    def _open_rows(self, instruction: ReceiveRows, streams: bool) -> list[Statement]:
        *terms, own = self.phase.locals[instruction.node].axes
        each, begin = size_of(instruction.axes), call("u32", rows_of(instruction.row_set, "begin"))
        first = self._slice(instruction.node, (*terms, *instruction.axes), Binary(begin, "%", each))
        name = self._rows[instruction.node] = self.symbols.fresh(f"{self.schedule.graph.name(instruction.node)} rows")
        rows = call(templated("row_span", size_of(terms), each, own.size), first, rows_of(instruction.row_set, "count"))
        return [Let("auto", name, rows), *[call("poll_early", "b", name)] * streams]

    def _receive(self, nodes: tuple[Node, ...]) -> Statement:
        spans = [self._span(node, axes := self.phase.locals[node].axes, size_of(axes)) for node in nodes]
        return call("receive", "b", self.symbols.local(nodes[0]), *spans)

    def _receive_normed(self, instruction: ReceiveNormed) -> Statement:
        (x, gain), axes = instruction.gained.inputs, self.phase.locals[instruction.gained].axes
        term = self._term(gain, i=axes)
        areas = self.symbols.local(instruction.gained), self.symbols.local(instruction.squares)
        return call("receive_normed", "b", *areas, self._span(x, axes, size_of(axes)), term)

    def _load_early(self, instruction: Epilogue) -> list[Statement]:
        """A thread has at most one row. Nothing waits for these loads until the task's matrices have streamed."""
        scope, at = self._enter(self._over("row", instruction.axes))
        values = {node: scope.read(node, at, "float") for node in instruction.early}
        names = {node: self.symbols.fresh(node) for node in instruction.early}
        self._early |= {(instruction.row_set, node): name for node, name in names.items()}
        row = Let("const Count", "row", total(rows_of(instruction.row_set, "begin"), "b.thread"))
        loads = row, *scope.statements, *(Assign(names[node], value) for node, value in values.items())
        has_row = Binary("b.thread", "<", call("u32", rows_of(instruction.row_set, "count")))
        return [*(Let("float", name, 0) for name in names.values()), If(has_row, loads)]

    def tokens(self, instruction: MatMul, most: int) -> Expression:
        """The group of all the step's tokens, or with 1, of the one whose turn it is."""
        if not instruction.route:
            return call(templated("Tokens", most), "b")
        slots = instruction.route.size
        slot = (
            None
            if instruction.layout.slots == slots
            else Binary("task.item", "/", size_of(self.phase.task_axes) // slots)
        )
        first = total(
            self.symbols.experts(instruction.route), Binary("token", "*", slots) if self.symbols.in_turn else None
        )
        return call(templated("RoutedTokens", most, slots), "b", total(first, slot))

    def matmul(self, instruction: MatMul, group: Expression, fill: Statements) -> list[Statement]:
        areas = map(self.symbols.local, ("operand", "products", "sums"))
        member = "" if self.phase.sharing == "apart" else " member"
        function = templated("matmul", "Weights", self.phase.most_rows)
        filling = Lambda(f"u32{member}, u32 first, u32 count, auto operand", fill)
        return [_weights_type(instruction), call(function, "b", group, _row_count(instruction.dots), *areas, filling)]

    def fill(self, instruction: MatMul) -> Statement:
        """Puts `count` of an operand's columns, from `first` on."""
        layout, over = instruction.layout, instruction.dot.over
        if not instruction.direct:
            return self._loop(instruction.operand, over, functools.partial(call, "operand.put"), layout)
        span = self._span(instruction.operand, over, layout.held_columns, "first" if in_panels(layout) else None)
        return call("receive_operand", "b", "operand", span, "count")

    def _epilogue(self, instruction: Epilogue) -> Statement:
        symbols, in_block = self.symbols, total(rows_of(instruction.row_set, "base"), "r")
        scope, at = self._enter(self._over("row", instruction.axes))
        counted = self._own_axis(instruction)
        at[counted] = variable("r", counted.size)
        own: dict[Node, Expression] = {node: Element(symbols.resident(node), in_block) for node in instruction.reused}
        own |= {node: self._early[instruction.row_set, node] for node in instruction.early}
        dots = self.phase.matmul.dots if self.phase.matmul else ()
        for node in instruction.chain:
            if isinstance(node.op, ops.Published):
                own[node] = own[node.inputs[0]]
            elif isinstance(node.op, ops.Dot):
                before = dots[: dots.index((node, instruction.row_set))]
                index = total(_row_count(before), "r") if before else "r"
                own[node] = scope.bind(node, Element(symbols.local("products"), index))
            else:
                arguments = [own[each] if each in own else scope.read(each, at, "float") for each in node.inputs]
                value = arguments[0] if isinstance(node.op, ops.Relay) else scope.apply(node, arguments)
                own[node] = scope.bind(node, value)
        body = [Let("const Count", "row", total(rows_of(instruction.row_set, "begin"), "r")), *scope.statements]
        exchanged = [node for node in instruction.sends if isinstance(node.op, ops.Exchange)]
        body += [
            call("publish", "b", total(symbols.channel(n), "row"), own[n])
            for n in instruction.sends
            if n not in exchanged
        ]
        from_here = Binary("b.launch.rank", "*", size_of(instruction.axes))
        for node in exchanged:
            word = total(symbols.packets(node, self.schedule.channels[node]), from_here, "row")
            body.append(call("push", "b", word, own[node]))
        body += [Assign(Element(symbols.resident(node), in_block), own[node]) for node in instruction.keeps]
        return strided("r", call("Count", rows_of(instruction.row_set, "count")), body)

    def sample(self, instruction: Sample, partition: PartitionNames) -> list[Statement]:
        symbols, names, staged = self.symbols, ("select", "arrivals"), "logits" in self.phase.locals
        words: list[Expression] = list(map(symbols.words, names, (instruction.select, instruction.arrivals)))
        words += [
            call("u32", symbols.packets(name, each)) for name, each in zip(names, instruction.across, strict=False)
        ]
        rows, logits = f"{partition.tasks}[b.index].rows[0]", symbols.resident(instruction.logits)
        source = call("staged", "b", symbols.local("logits"), logits, f"{rows}.count") if staged else logits
        return [Leave("return", Call("Logits", (source, rows, symbols.local("tally", "u32"), *words), "{}"))]


def _weights_type(instruction: MatMul) -> Statement:
    layout = instruction.layout
    sizes = {"columns": layout.columns, "padded": layout.padded, "panel": layout.panel, "k_tile": layout.k_tile}
    sizes |= {"scaled": layout.scaled} if layout.scaled or instruction.route else {}
    sizes |= {"slots": layout.slots, "group": layout.group} if instruction.route else {}
    return Using("Weights", labelled("Layout", layout.format, **sizes))


def _row_count(dots: Iterable[tuple[Node, int]]) -> Expression:
    return total(*(rows_of(row_set, "count") for _, row_set in dots))
