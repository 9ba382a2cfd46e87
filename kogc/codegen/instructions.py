"""A task's instructions for one token: loops strided over a block's threads, and calls to its primitives."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from kogc.abi.layout import Layout
from kogc.codegen.caches import CacheInstructions
from kogc.codegen.config import type_name
from kogc.codegen.loops import first_row
from kogc.codegen.symbols import Symbols, labelled
from kogc.formats import FORMATS
from kogc.ir import ops
from kogc.ir.axes import Axes, size_of, without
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
    returning,
    templated,
    total,
)
from kogc.ir.graph import Node
from kogc.ir.index import Index, flatten, variable
from kogc.ir.instructions import (
    Append,
    Attention,
    Compute,
    Epilogue,
    FreshRow,
    Instruction,
    LoadState,
    MatMul,
    Receive,
    ReceiveRows,
    Sample,
    SelectRows,
    SignalRoute,
    Store,
    Sync,
    is_long_reduction,
    polled_for,
    polls_with,
    published,
)
from kogc.ir.phases import Phase
from kogc.ir.places import has_thread_for_each_row

_ENDS = "b.thread", "b.from_last()"


class InstructionWriter(CacheInstructions):
    def __init__(self, symbols: Symbols) -> None:
        super().__init__(symbols)
        self._rows: dict[Node, str] = {}
        self._tables: dict[Node, str] = {}
        self._early: dict[tuple[int, Node], Expression] = {}

    def instructions(self, instructions: Sequence[Instruction]) -> list[Statement]:
        return [*self.openings(instructions), *self.work(instructions)]

    def openings(self, instructions: Sequence[Instruction]) -> list[Statement]:
        """What they ask for before the first wait."""
        body, streams = list[Statement](), any(isinstance(instruction, MatMul) for instruction in instructions)
        for instruction in instructions:
            body += self._open_cache(instruction) if isinstance(instruction, Attention) else []
            body += self._open_rows(instruction, streams) if isinstance(instruction, ReceiveRows) else []
            body += self._load_early(instruction) if isinstance(instruction, Epilogue) and instruction.early else []
            if isinstance(instruction, Compute) and instruction.is_table:
                body.append(self._load_table(instruction.node))
        return body

    def work(self, instructions: Sequence[Instruction]) -> list[Statement]:
        runs = list[list[Instruction]]()
        for instruction in instructions:
            if not runs or not polls_with(instruction, runs[-1][-1]):
                runs.append([])
            runs[-1].append(instruction)
        return [statement for run in runs for statement in self._instruction(*run)]

    def _instruction(self, instruction: Instruction, *with_it: Instruction) -> list[Statement]:
        match instruction:
            case ReceiveRows(total=Node() as sum_):
                name = self.symbols.registers[sum_] = self.symbols.fresh(sum_)
                terms, rows = self._rows[instruction.node], self._row_count(instruction.row_set)
                return [Let("const float", name, call("total_of", "b", terms, rows))]
            case Receive() | ReceiveRows():
                return [call("receive", "b", *(span for each in (instruction, *with_it) for span in self._spans(each)))]
            case Compute(node) if isinstance(node.op, ops.TopK):
                return [self._top_k(node)]
            case Compute(node) if isinstance(node.op, ops.Chain):
                return [self._chain(node)]
            case Compute(node) if isinstance(node.op, ops.Combine):
                return [self._combine(node)]
            case Compute(node, is_table=True):
                return [call(f"{self._tables[node]}.store", "b", self.symbols.local(node))]
            case Sync(in_warp=True):
                return [call("sync_warp")]
            case LoadState() | Store():
                return [self._state(instruction)]
            case Append():
                return self._append(instruction.node)
            case FreshRow():
                return [self._put_fresh_row(instruction.node)]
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

    def _slice(self, node: Node, axes: Axes, skip: Expression | None = None) -> Expression:
        """The start of the task's slice of a channel, which is all of these axes."""
        _, at = self._enter((Index(), axes))
        first = flatten(self.schedule.channels[node].axes, at)
        return total(self.symbols.channel(node), first if first.terms else None, skip)

    def _open_rows(self, instruction: ReceiveRows, streams: bool) -> list[Statement]:
        node, most = instruction.node, self.phase.partition.longest[instruction.row_set]
        terms = self.schedule.channels[node].axes[:1] if instruction.total else self.phase.locals[node].axes[:-1]
        each, begin = size_of(instruction.axes), call("u32", first_row(instruction.row_set))
        first = self._slice(
            node, (*terms, *instruction.axes), Binary(begin, "%", each) if self.phase.task_axes else begin
        )
        name = self._rows[node] = self.symbols.fresh(f"{self.schedule.graph.name(node)} rows")
        rows = call(templated("row_span", size_of(terms), each, most), first, self._row_count(instruction.row_set))
        if instruction.total:
            return [Let("auto", name, call("start_total", "b", rows))]
        return [Let("auto", name, rows), *[call("prefetch_rows", "b", name)] * streams]

    def _spans(self, instruction: Instruction) -> Iterator[Expression]:
        if isinstance(instruction, ReceiveRows):
            yield call("span", self.symbols.local(instruction.node), self._rows[instruction.node])
        for node in instruction.nodes if isinstance(instruction, Receive) else ():
            axes, terms = self.phase.locals[node].axes, without((polled := polled_for(node)).axes, node.axes)
            function = templated("span", size_of(axes), *(axis.size for axis in terms))
            yield call(function, self.symbols.local(node), self._slice(polled, terms + axes))

    def _row_thread(self, row_set: int) -> str:
        """Two sets of rows are taken from opposite ends of the block, and so side by side."""
        if self.team:
            return "b.thread"
        return _ENDS[_ENDS.index(pushing_thread(self.phase)) ^ row_set % 2]

    def _load_early(self, instruction: Epilogue) -> list[Statement]:
        """A thread has at most one row. One with none loads some other's, since a branch would wait for its loads."""
        row, most = self.symbols.fresh("row"), self.phase.partition.longest[instruction.row_set]
        within = call("min", self._row_thread(instruction.row_set), call("u32", most - 1))
        own = total(first_row(instruction.row_set), within)
        scope, at = self._enter(self._over(row, instruction.axes))
        scope.unfilled = [key for key in self.phase.locals if isinstance(key, Node)]
        for node in instruction.early:
            value, name = scope.compute(node, at), self.symbols.fresh(node)
            scope.statements.append(Let("const auto", name, _as_stored(value)))
            self._early[instruction.row_set, node] = call("to_float", name)
        last = call("u32", size_of(instruction.axes) - 1)
        return [Let("const Count", row, call("min", own, last)), *scope.statements]

    def _load_table(self, node: Node) -> Statement:
        axes, name = self.phase.locals[node].axes, self._tables.setdefault(node, self.symbols.fresh(node))
        scope, at = self._enter(self._over("i", axes))
        element = returning("Count i", scope.statements, _as_stored(scope.compute(node, at)))
        return Let("const auto", name, call(templated("load_table", size_of(axes)), "b", element))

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

    def _rows_of(self, dots: Iterable[tuple[Node, int]]) -> Expression:
        return total(*(self._row_count(row_set) for _, row_set in dots))

    def matmul(self, instruction: MatMul, group: Expression, fill: Statements) -> list[Statement]:
        norm, member = instruction.norm, "" if self.phase.sharing == "apart" else " member"
        areas = [*map(self.symbols.local, instruction.areas), *["nullptr"] * (not norm)]
        by_task = set(instruction.source.axes) & set(self.phase.task_axes)
        source = "ANY" if not self.phase.polls_ahead else "CHANNEL" if by_task else "TOKEN_CHANNEL"
        flags: list[Expression] = [f"/*normed=*/{str(bool(norm)).lower()}", f"Source::{source}"]
        if instruction.terms:
            flags.append(templated("RankTerms", *_terms_of(instruction)))
        elif source == "ANY":  # the defaults are left out
            del flags[bool(norm) :]
        function = templated("matmul", type_name(self.symbols.program), "Weights", self.phase.most_rows, *flags)
        filling = Lambda(f"u32{member}, auto operand", fill)
        return [
            Using("Weights", layout_type(instruction.layout, bool(instruction.route))),
            call(function, "b", group, self._rows_of(instruction.dots), *areas, filling),
        ]

    def fill(self, instruction: MatMul) -> Statement:
        source, over, norm = instruction.source, instruction.dot.over, instruction.norm
        suffix, gain = ("_normed", [self._term(norm.gain, i=over)]) if norm else ("", [])
        if terms := instruction.terms:
            first = total(self.symbols.channel(terms), Binary("task.item", "*", size_of(over)))
            ranks = call(templated("terms_of", *_terms_of(instruction)), first)
            return call(f"operand.receive{suffix}", "b", ranks, *gain)
        if instruction.direct:
            return call(f"operand.receive{suffix}", "b", self._slice(source, over), *gain)
        return call(f"operand.fill{suffix}", "b", self._element(source, over, instruction.layout.columns), *gain)

    def _epilogue(self, instruction: Epilogue) -> Statement:
        symbols, in_block = self.symbols, total(f"task.rows[{instruction.row_set}].base", "r")
        scope, at = self._enter(self._over("row", instruction.axes))
        counted = self._own_axis(instruction)
        at[counted] = variable("r", counted.size)
        own: dict[Node, Expression] = {node: Element(symbols.resident(node), in_block) for node in instruction.reused}
        own |= {node: self._early[instruction.row_set, node] for node in instruction.early}
        dots, picks = (matmul.dots, matmul.layout.kept_apart) if (matmul := self.phase.matmul) else ((), 1)
        for node in instruction.chain:
            if isinstance(node.op, ops.Published):
                own[node] = own[node.inputs[0]]
            elif isinstance(node.op, ops.Dot):
                before = dots[: dots.index((node, instruction.row_set))]
                index = total(self._rows_of(before), "r") if before else "r"
                reader = templated("product", self.phase.most_rows, *[picks] * (picks > 1))
                value: Expression = call(reader, "b", symbols.local("products"), index)
                scale = instruction.scale
                own[node] = scope.bind(node, Binary(value, "*", scope.read(scale, at, "float")) if scale else value)
            else:
                arguments = [own[each] if each in own else scope.read(each, at, "float") for each in node.inputs]
                value = arguments[0] if isinstance(node.op, ops.Relay) else scope.apply(node, arguments)
                own[node] = scope.bind(node, value)
        body = [Let("const Count", "row", total(first_row(instruction.row_set), "r")), *scope.statements]
        from_here = Binary("b.launch.rank", "*", size_of(instruction.axes))
        for node in sorted(instruction.sends, key=lambda node: isinstance(node.op, ops.Exchange)):
            word = total(from_here, "row") if isinstance(node.op, ops.Exchange) else "row"
            body.append(call("publish", "b", total(symbols.channel(node), word), own[node]))
        for node in (each for each in instruction.chain if isinstance(each.op, ops.Keep)):
            row = symbols.of_token("kept_on" if symbols.program.drafts else "kept")
            body.append(call("store_carry", total(row, flatten(node.axes, at)), own[node]))
        body += [Assign(Element(symbols.resident(node), in_block), own[node]) for node in instruction.keeps]
        count = call("Count", self._row_count(instruction.row_set))
        if has_thread_for_each_row(self.schedule.target, self.phase.partition, instruction.row_set):
            return If(
                Binary("r", "<", count), tuple(body), Let("const Count", "r", self._row_thread(instruction.row_set))
            )
        return self._strided("r", count, body)

    def sample(self, instruction: Sample, tasks: str) -> list[Statement]:
        symbols, staged = self.symbols, "logits" in self.phase.locals
        names = "select", "arrivals", "ranks select", "ranks arrivals"
        channels = zip(names, (instruction.select, instruction.arrivals, *instruction.across), strict=False)
        words = [symbols.address(name, channel.offset) for name, channel in channels]
        rows, logits = f"{tasks}[b.index].rows[0]", symbols.resident(instruction.logits)
        source = call("staged", "b", symbols.local("logits"), logits, f"{rows}.count") if staged else logits
        return [Leave("return", Call("Logits", (source, rows, symbols.local("tally", "u32"), *words), "{}"))]


def _as_stored(element: Expression) -> Expression:
    """Widening an element has to wait for its load, so it is left to where the element is used."""
    return element.arguments[0] if isinstance(element, Call) and element.function == "to_float" else element


def _terms_of(instruction: MatMul) -> tuple[int, int]:
    """How many an operand is the sum of, and the words between them."""
    assert instruction.terms
    return instruction.terms.axes[0].size, instruction.source.size


def pushing_thread(phase: Phase) -> str:
    """On CDNA a wave's polls wait for its earlier stores. So the last waves push, and the first poll totals."""
    pushes = any(isinstance(node.op, ops.Exchange) for each in phase.instructions for node in published(each))
    polls = any(isinstance(each, ReceiveRows) and each.total for each in phase.instructions)
    return _ENDS[pushes and not polls]


def layout_type(layout: Layout, is_routed: bool) -> Expression:
    sizes = {"columns": layout.columns, "padded": layout.padded, "panel": layout.panel, "k_tile": layout.k_tile}
    sizes |= {"scaled": layout.scaled} if layout.scaled or is_routed else {}
    sizes |= {"slots": layout.slots, "group": layout.group} if is_routed else {}
    return labelled("Layout", FORMATS[layout.format].in_kernel, **sizes)
