"""What every step of the prompt program has: its pointers, its loop over tokens, and small maths."""

from __future__ import annotations

from collections.abc import Callable

from kogc.abi.structs import IN_PEER_BUFFER, LINE_BYTES
from kogc.codegen.expressions import Expressions
from kogc.codegen.maths import Maths
from kogc.codegen.symbols import C_TYPES, Tables, Variables
from kogc.ir import ops
from kogc.ir.axes import Axes, Axis, size_of
from kogc.ir.code import (
    Element,
    Expression,
    Lambda,
    Statement,
    call,
    templated,
)
from kogc.ir.graph import DType, Node
from kogc.ir.index import Index, Place, flatten
from kogc.ir.prompts import PromptModule, PromptProgram, Scan, Value, is_long


class StepSymbols(Variables):
    def __init__(self, module: PromptModule, scan: Scan | None, tables: Tables) -> None:
        super().__init__(module.decoding, module.graph, tables)
        self.module, self.scan = module, scan
        self.held: dict[Node, str] = {}

    def stored(self, node: Node, at: Place) -> Expression | None:
        if self.scan and node in self.scan.members:
            local = self.scan.locals.get(node)
            return Element(self.held[node], flatten(local.axes, at)) if local else None
        return Element(self.own(node), flatten(node.axes, at)) if Value(node) in self.module.buffers else None

    def either(self, test: Expression, yes: Expression, no: Expression, dtype: DType) -> Expression:
        """Both are read. Given the choice of two pointers, clang would put them in scratch."""
        return call(f"select<{C_TYPES[dtype]}>", test, yes, no)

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


class StepWriter(Maths):
    symbols: StepSymbols

    def __init__(self, program: PromptProgram, symbols: StepSymbols) -> None:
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

    def _for_tokens(self, write: Callable[[], list[Statement]], function: str = "each_token", *given: str) -> Statement:
        outer, self.symbols = self.symbols, self.symbols.for_turn()
        body = write()
        turn, self.symbols = Lambda("", (*self.symbols.declarations, *body)), outer
        return call(function, "b", *given, turn)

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
