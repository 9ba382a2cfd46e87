"""Loops strided over a block's threads, and the place along a value's axes that each turn has."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from kogc.abi.layout import Layout
from kogc.codegen.expressions import Expressions
from kogc.codegen.symbols import C_TYPES, Symbols
from kogc.ir.axes import Axes, Axis, size_of, without
from kogc.ir.code import Binary, Expression, For, Lambda, Let, Statement, call, parts_of, templated, total
from kogc.ir.graph import Node
from kogc.ir.index import Index, flatten, variable
from kogc.ir.phases import Epilogue, own_axis

_VECTOR = 8
Put = Callable[[Expression, Expression], Statement]  # stores a value, given its flat index


def strided(counter: str, count: Expression, body: Iterable[Statement]) -> For:
    start = Let("Count", counter, "b.thread")
    return For(start, Binary(counter, "<", count), Binary(counter, "+=", "THREADS"), tuple(body))


def in_panels(layout: Layout) -> bool:
    return layout.held_columns < layout.slots * layout.padded


def rows_of(row_set: int, member: str) -> str:
    return f"task.rows[{row_set}].{member}"


class Loops:
    def __init__(self, symbols: Symbols) -> None:
        self.symbols, self.schedule, self.phase = symbols, symbols.schedule, symbols.phase
        # Compilers lift what they can out of a loop over tasks, and then spill it, so there is one only where needed.
        self.one_task = self.phase.partition.is_single and not symbols.in_turn

    def _enter(self, *loops: tuple[Index, Axes]) -> tuple[Expressions, dict[Axis, Index]]:
        """A new loop body, and its place: the task's own axes, overridden by the loops' own axes."""
        scope, at = Expressions(self.symbols), dict[Axis, Index]()
        for index, axes in ((variable("task.item", size_of(self.phase.task_axes)), self.phase.task_axes), *loops):
            at |= scope.place(index, axes)
        for (
            instruction
        ) in self.phase.instructions:  # a loop over the task's own rows is also somewhere along the rows' axes
            if isinstance(instruction, Epilogue) and (own := self._own_axis(instruction)) in at:
                axes = without(instruction.axes, self.phase.task_axes)
                first = Binary(call("u32", rows_of(instruction.row_set, "begin")), "%", size_of(axes))
                last = call("max", Binary(rows_of(instruction.row_set, "count"), "-", 1), 0)
                row = total(first, call("min", call("int", at[own]), last))
                at |= scope.place(scope.index("row", row, size_of(axes)), axes)
        return scope, at

    def _own_axis(self, instruction: Epilogue) -> Axis:
        return own_axis(instruction.row_set, self.phase.partition.longest[instruction.row_set])

    def _over(self, counter: str, axes: Axes) -> tuple[Index, Axes]:
        return variable(counter, size_of(axes)), axes

    def _turn(self, node: Node, index: Index, axes: Axes, as_float: bool) -> tuple[list[Statement], Expression]:
        """One element of a node, and the statements that must come before it."""
        scope, at = self._enter((index, axes))
        return scope.statements, scope.read(node, at, "float") if as_float else scope.compute(node, at)

    def _loop(self, node: Node, axes: Axes, put: Put, layout: Layout | None = None) -> Statement:
        """Puts each element of a node or, with a layout, of an operand's panel."""
        size, shifted = size_of(axes), layout is not None and in_panels(layout)
        count, columns = ("count", layout.columns) if layout else (size, size)
        if columns % _VECTOR or size == _VECTOR or not self._divides(node, axes, bool(layout)):
            before, value = self._turn(node, variable("(first + i)" if shifted else "i", size), axes, bool(layout))
            return strided("i", count, [*before, put("i", value)])
        # Counting in whole vectors keeps divisions out of the inner index.
        high, low = Axis("i", size // _VECTOR), Axis("j", _VECTOR)
        counters = {
            high: variable(f"(first / {_VECTOR} + i)" if shifted else "i", high.size),
            low: variable("j", _VECTOR),
        }
        before, value = self._turn(node, flatten((high, low), counters), axes, bool(layout))
        body = *before, put(total(Binary("i", "*", _VECTOR), "j"), value)
        return call(templated("each", _VECTOR), "b", count, Lambda("auto i, auto j", body))

    def _divides(self, node: Node, axes: Axes, as_float: bool) -> bool:
        """Whether a flat loop over a node's elements would have to divide an index."""
        before, value = Loops(self.symbols.scratch())._turn(node, variable("i", size_of(axes)), axes, as_float)
        return any(isinstance(part, Binary) and part.operator in "/%" for part in parts_of((*before, value)))

    def _destination(self, node: Node) -> tuple[str, Axes] | None:
        if node in self.phase.locals:
            return self.symbols.local(node, C_TYPES[node.dtype]), self.phase.locals[node].axes
        kept = self.symbols.program.resident.get(node)
        return (self.symbols.resident(node), kept.axes) if kept and kept.axes else None
