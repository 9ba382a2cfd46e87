"""The function of each step of the prompt program, alike on every target."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from kogc.abi.structs import IN_PEER_BUFFER, LINE_BYTES
from kogc.codegen.caches import cache_type, formula_term
from kogc.codegen.expressions import Expressions
from kogc.codegen.instructions import layout_type
from kogc.codegen.loops import Loops
from kogc.codegen.maths import Maths
from kogc.codegen.symbols import C_TYPES, Symbols, Tables, Variables, labelled, literal
from kogc.ir import ops
from kogc.ir.axes import Axes, Axis, size_of
from kogc.ir.code import (
    Assign,
    Binary,
    Call,
    Conditional,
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
from kogc.ir.index import Index, Place, flatten
from kogc.ir.prompts import PromptModule, PromptProgram, Scan, StateCopy, Value, Work, is_long
from kogc.ir.tiles import flash_tile, longer_window, query_terms

_SYNC = call("sync_warp")


class StepBody(NamedTuple):
    name: str
    function: Function
    addresses: list[int]


def emit_step(program: PromptProgram, module: PromptModule, work: Work, tables: Tables) -> StepBody:
    symbols = _StepSymbols(module, work if isinstance(work, Scan) else None, tables)
    writer, name = _StepWriter(program, symbols), module.graph.name
    if isinstance(work, Scan):
        title, body = f"scan {', '.join(map(name, work.states))}", writer.scan(work)
    elif isinstance(work, StateCopy):
        title, body = f"{'load' if work.loads else 'store'} {name(work.state)}", writer.copy(work)
    else:
        title, body = name(work), writer.node(work)
    addresses = symbols.addresses.values
    return StepBody(title, Function("void", tuple(addresses), (*symbols.declarations, *body)), [*addresses.values()])


class _StepSymbols(Variables):
    def __init__(self, module: PromptModule, scan: Scan | None, tables: Tables) -> None:
        super().__init__(module.decoding, module.graph, tables)
        self.module, self.scan = module, scan
        self.held: dict[Node, str] = {}

    def stored(self, node: Node, at: Place) -> Expression | None:
        if self.scan and node in self.scan.members:
            local = self.scan.locals.get(node)
            return Element(self.held[node], flatten(local.axes, at)) if local else None
        return Element(self.own(node), flatten(node.axes, at)) if Value(node) in self.module.buffers else None

    def own(self, node: Node, ctype: str | None = None) -> str:
        """Of the token whose turn it is."""
        return self._buffer(Value(node), ctype or C_TYPES[node.dtype], "b.own<{0}, {1}>", True)

    def by_token(self, node: Node, ctype: str = "float") -> str:
        return self._buffer(Value(node), ctype, "b.by_token<{0}, {1}>", False)

    def whole(self, node: Node, ctype: str) -> str:
        return self._buffer(Value(node, "whole"), ctype, "b.whole<{0}>", True)

    def area(self, node: Node) -> str:
        return self._buffer(Value(node, "areas"), "float", "b.of_worker<{1}>", True)

    def _buffer(self, value: Value, ctype: str, function: str, is_pointer: bool) -> str:
        buffer = self.module.buffers[value]
        address = buffer.offset // LINE_BYTES + IN_PEER_BUFFER * buffer.peer_buffer
        assert isinstance(value.of, Node)
        return self._pointer(
            function, value.of, ctype * is_pointer, address, lambda at: call(function.format(ctype, buffer.each), at)
        )


class _StepWriter(Maths):
    symbols: _StepSymbols

    def __init__(self, program: PromptProgram, symbols: _StepSymbols) -> None:
        self.program, self.symbols, self.module, self.target = program, symbols, symbols.module, symbols.schedule.target

    def _enter(self, *loops: tuple[Index, Axes]) -> tuple[Expressions, dict[Axis, Index]]:
        scope, at, scan = Expressions(self.symbols), dict[Axis, Index](), self.symbols.scan
        for index, axes in (*([self._over("task", scan.task_axes)] if scan else []), *loops):
            at |= scope.place(index, axes)
        for axis, outer, own in scan.slices if scan else ():
            at[axis] = flatten((outer, own), at)
        return scope, at

    def _destination(self, node: Node) -> tuple[str, Axes]:
        scan = self.symbols.scan
        return (self.symbols.held[node], scan.locals[node].axes) if scan else (self.symbols.own(node), node.axes)

    def _for_tokens(self, write: Callable[[], list[Statement]], function: str = "each_token") -> Statement:
        outer, self.symbols = self.symbols, self.symbols.for_turn()
        body = write()
        turn, self.symbols = Lambda("", (*self.symbols.declarations, *body)), outer
        return call(function, "b", turn)

    def _small(self, node: Node) -> Statement:
        if isinstance(node.op, ops.TopK):
            return self._top_k(node)
        if isinstance(node.op, ops.Chain):
            return self._chain(node)
        buffer, axes = self._destination(node)
        if is_long(node):
            return self._reduce_each(node, buffer, axes)
        is_copy = isinstance(node.op, ops.Keep)
        element = self._element(node.inputs[0] if is_copy else node, axes, as_float=is_copy)
        return call(templated("evaluate", size_of(axes)), "b", buffer, element)

    def node(self, node: Node) -> list[Statement]:
        symbols = self.symbols
        match node.op:
            case ops.Product():
                return self._product(node, node.op)
            case ops.Sorted(experts):
                function = templated("sort_picks", experts, node.inputs[0].size)
                return [call(function, "b", symbols.by_token(node.inputs[0], "int"), symbols.whole(node, "u32"))]
            case ops.Flash(phase):
                return self._flash(node, self.module.attention(phase).node.op_as(ops.Attend))
            case ops.Append() | ops.Window():
                return self._append(node, node.op.phase)
            case ops.Picks(phase):
                return [*self._rows("rows", node.inputs[1]), self._for_tokens(lambda: self._picks(node, phase))]
        return [self._for_tokens(lambda: [self._by_token(node)])]

    def _by_token(self, node: Node) -> Statement:
        symbols, source = self.symbols, node.inputs[0]
        match node.op:
            case ops.Operand(layout):
                function = templated("make_operands", "Weights", node.size // layout.columns)
                made = call(function, "b", symbols.own(node, "char"), self._element(source, node.axes))
                symbols.declarations.append(Using("Weights", layout_type(layout, False)))
                return made
            case ops.Queries(key, terms, in_base_2):
                function, factor = templated("make_queries", node.size // key, key, terms), "LOG2_E" if in_base_2 else 1
                return call(function, "b", symbols.own(node, "char"), factor, self._element(source, node.axes))
            case ops.Terms():
                return call(
                    templated("send_term", node.size), "b", symbols.by_token(node), self._element(source, node.axes)
                )
            case ops.Total():
                return call(templated("send_total", node.size), "b", symbols.by_token(source), symbols.own(node))
            case ops.Exchange():
                size = size_of(node.axes[1:])
                own = total(symbols.own(node), Binary("b.launch.rank", "*", size))
                return call(templated("send_to_all", size), "b", own, self._element(source, node.axes[1:]))
        return self._small(node)

    def _product(self, node: Node, op: ops.Product) -> list[Statement]:
        symbols, module = self.symbols, self.program.modules.index(self.module)
        extent, sizes = symbols.schedule.streams.extents[op.number], {"rows": op.rows, "pitch": node.axes[-1].size}
        sizes |= {"items": op.items}
        sizes |= {"experts": op.experts, "slots": op.slots, "operand_slots": op.operand_slots} if op.experts else {}
        places = [
            symbols.address("weights", extent.offset // LINE_BYTES),
            extent.bytes // LINE_BYTES if op.experts else 0,
            symbols.address("rows", self.program.first_rows[module, op.number]),
            *(symbols.whole(each, "u32") for each in node.inputs[1:]),
        ]
        return [
            Using("Weights", layout_type(op.layout, False)),
            Using("Shape", labelled("Product", "Weights", **sizes)),
            call(
                "multiply_all",
                "b",
                call("Shape", "b", *places),
                symbols.by_token(node.inputs[0], "char"),
                symbols.by_token(node),
            ),
        ]

    def _rows(self, name: str, node: Node, in_state: bool = False) -> list[Statement]:
        """The rows that an append adds to, or a longer window's; or else that window's own."""
        assert isinstance(node.op, ops.Append | ops.Window)
        phase, attention = self.symbols.schedule.decode.phases[node.op.phase], self.module.attention(node.op.phase)
        cache, shape = self.module.cache(node.op.phase), f"{name.title()}Shape"
        picked = str(isinstance(cache, ops.Attend) and cache.picks > 0).lower()
        if in_state or isinstance(node.op, ops.Append):
            kind, start = cache_type(phase, attention), self.symbols.in_state("cache", attention.cache)
        else:
            assert isinstance(cache, ops.Attend)
            longer = longer_window(self.target, cache, self.program.tokens)
            kind = cache_type(phase, attention, window=longer, splits=1, tasks=size_of(cache.batch))
            start = self.symbols.whole(node, "char")
        rows = Call(templated("CacheRows", shape, f"/*picked=*/{picked}", f"/*seen=*/{cache.window}"), (start,), "{}")
        return [Using(shape, kind), Let("const auto", name, rows)]

    def _append(self, node: Node, phase: int) -> list[Statement]:
        cache, body = self.module.cache(phase), self._rows("rows", node)
        if isinstance(node.op, ops.Window):
            body += [*self._rows("window", node, in_state=True), call("copy_window", "b", "rows", "window")]

        def append() -> list[Statement]:
            if isinstance(cache, ops.Attend):
                axes = [cache.batch + cache.key, cache.batch + cache.value][: 2 - cache.inside]
            else:
                axes = [cache.key]
            return [call("append_rows", "b", "rows", *map(self._element, node.inputs, axes))]

        return [*body, self._for_tokens(append)]

    def _flash(self, node: Node, attend: ops.Attend) -> list[Statement]:
        (queries, rows, *picks), symbols, tile = node.inputs, self.symbols, flash_tile(self.target, attend)
        assert tile
        sizes = {"terms": query_terms(attend), "parts": tile.parts, "rows": tile.rows}
        function = templated("attend_all", *(f"/*{name}=*/{size}" for name, size in sizes.items()))
        buffers = (
            symbols.by_token(queries, "char"),
            symbols.by_token(node),
            *(symbols.by_token(n, "u32") for n in picks),
        )
        return [*self._rows("rows", rows), call(function, "b", "rows", *buffers)]

    def _picks(self, node: Node, phase: int) -> list[Statement]:
        (queries, _, *others), search = node.inputs, self.module.attention(phase).node.op_as(ops.Search)
        term = formula_term(node, search, others, *self._enter(self._over("i", search.query)))
        scores, live = (
            self.symbols.area(node),
            Let("const u32", "live", call("rows.end_at", self.symbols.of_token("pos"))),
        )
        function = templated("score_rows", query_terms(search))
        score = call(function, "b", "rows", "live", self.symbols.own(queries, "char"), scores, term)
        marks = self.symbols.own(node, "u32")
        return [live, call(templated("mark_best", search.picks), "b", "live", scores, marks, Lambda("", (score,)))]

    def _each_element(self, count: int, body: list[Statement]) -> Statement:
        return For(Let("Count", "i", "b.thread"), Binary("i", "<", count), Binary("i", "+=", "b.SIZE"), tuple(body))

    def _in_slice(self, node: Node, assign: Callable[[Expressions, Place, Index], Assign]) -> Statement:
        """For each element of the task's slice of a node, given where that is in the whole."""
        assert self.symbols.scan
        scope, at = self._enter(self._over("i", axes := self.symbols.scan.own_axes(node)))
        last = assign(scope, at, flatten(node.axes, at))
        return self._each_element(size_of(axes), [*scope.statements, last])

    def scan(self, scan: Scan) -> list[Statement]:
        symbols, stores = self.symbols, self.module.graph.stores
        area = call(templated("b.own_area", scan.area)) if scan.in_shared else symbols.area(scan.members[0])
        symbols.held = {node: symbols.fresh(node) for node in scan.locals}
        body: list[Statement] = [
            Let(
                f"{C_TYPES[node.dtype]}*",
                name,
                Prefix(f"({C_TYPES[node.dtype]}*)", total(area, scan.locals[node].offset // 4)),
            )
            for node, name in symbols.held.items()
        ]

        def moved(state: Node, loads: bool) -> Statement:
            def assign(_: Expressions, __: Place, index: Index) -> Assign:
                own, whole = Element(symbols.held[state], "i"), Element(symbols.whole(state, "float"), index)
                return Assign(own, whole) if loads else Assign(whole, own)

            return self._in_slice(state, assign)

        def leaving(node: Node) -> Statement:
            buffer = self.symbols.own(node)
            return self._in_slice(
                node, lambda scope, at, index: Assign(Element(buffer, index), scope.read(node, at, "float"))
            )

        def turn() -> list[Statement]:
            steps = [each for node in scan.locals if node not in stores for each in (self._small(node), _SYNC)]
            swaps = [call("exchange_buffers", symbols.held[each], symbols.held[stores[each]]) for each in scan.states]
            return [*steps, *map(leaving, scan.exits), _SYNC, *swaps]

        body += [*(moved(state, True) for state in scan.states), _SYNC, self._for_tokens(turn, "tokens_in_order")]
        body += [moved(state, False) for state in scan.states]
        each = call("each_of", "b", size_of(scan.task_axes), Lambda("u32 task", tuple(body)))
        return [each, *[call("b.sync")] * scan.in_shared]

    def copy(self, copy: StateCopy) -> list[Statement]:
        """Before a sequence's first token, a state is its fill."""
        symbols, (state, number, kept, loads) = self.symbols, copy
        phase = symbols.schedule.decode.phases[number]
        own = Symbols(symbols.schedule, symbols.schedule.decode, phase, symbols.tables)
        before, index, counts = Loops(own).slice_of(kept.node)
        pos = total("b.launch.chunk_first", None if loads else "b.launch.chunk_tokens")
        copies = symbols.in_state("copies", kept.offset)
        version = call("version_of", "b", copies, pos, len(phase.partition.tasks) * kept.stride)
        start = Prefix("(float*)", total(version, Binary(call("i64", "task.number"), "*", kept.stride)))
        whole, fill = Element(symbols.whole(state, "float"), index), literal(state.op_as(ops.State).fill, "float")
        move = Assign(whole, Conditional(pos, "own[i]", fill)) if loads else Assign("own[i]", whole)
        absent: Expression = Binary("task.item", "==", "NO_TASK")
        for count in counts if loads else ():
            absent = Binary(absent, "||", Binary(count, "==", 0))
        table = symbols.tables.partition(phase)
        body = (
            Let("const auto", "task", Element(table, "t")),
            If(absent, (Leave("return"),)),
            Let("float*", "own", start),
            self._each_element(size_of(phase.locals[kept.node].axes), [*before, move]),
        )
        return [call("each_of", "b", f"sizeof {table} / sizeof *{table}", Lambda("u32 t", body))]
