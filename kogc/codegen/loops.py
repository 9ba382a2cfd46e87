"""Loops strided over a block's threads, and the place along a value's axes that each turn has."""

from __future__ import annotations

from collections.abc import Iterable

from kogc.codegen.expressions import Expressions
from kogc.codegen.symbols import C_TYPES, Symbols
from kogc.ir.axes import Axes, Axis, size_of, without
from kogc.ir.code import Binary, Expression, For, If, Let, Statement, call, parts_of, total
from kogc.ir.graph import Node
from kogc.ir.index import Index, flatten, variable
from kogc.ir.phases import Epilogue, own_axis

VECTOR = 8


def vector_index(size: int) -> Index:
    """Counting in whole vectors `i`, and `j` within one, keeps divisions out of the inner index."""
    high, low = Axis("i", size // VECTOR), Axis("j", VECTOR)
    return flatten((high, low), {high: variable("i", high.size), low: variable("j", VECTOR)})


def first_row(row_set: int) -> str:
    return f"task.rows[{row_set}].begin"


class Loops:
    in_team = False  # `b` is then only some of the block's threads

    def __init__(self, symbols: Symbols) -> None:
        self.symbols, self.schedule, self.phase = symbols, symbols.schedule, symbols.phase
        # Compilers lift what they can out of a loop over tasks, and then spill it, so there is one only where needed.
        self.one_task = self.phase.partition.is_single and not symbols.in_turn

    def _row_count(self, row_set: int) -> Expression:
        """Where all tasks have the same, a tile's addresses are constants."""
        return self.phase.partition.common[row_set] or f"task.rows[{row_set}].count"

    def _strided(self, counter: str, count: Expression, body: Iterable[Statement]) -> Statement:
        start, threads = Let("Count", counter, "b.thread"), "b.SIZE" if self.in_team else "THREADS"
        target = self.schedule.target
        size = self.phase.team if self.in_team else target.consumer_warps * target.warp_lanes
        if isinstance(count, int) and count <= size:  # compilers do not see that one turn is enough
            return If(Binary(counter, "<", count), tuple(body), start)
        return For(start, Binary(counter, "<", count), Binary(counter, "+=", threads), tuple(body))

    def _enter(self, *loops: tuple[Index, Axes]) -> tuple[Expressions, dict[Axis, Index]]:
        """A new loop body, and its place: the task's own axes, overridden by the loops' own axes."""
        scope, at = Expressions(self.symbols), dict[Axis, Index]()
        for index, axes in ((variable("task.item", size_of(self.phase.task_axes)), self.phase.task_axes), *loops):
            at |= scope.place(index, axes)
        # A loop over the task's own rows is also somewhere along the rows' axes.
        for instruction in self.phase.instructions:
            if isinstance(instruction, Epilogue) and (own := self._own_axis(instruction)) in at:
                axes = without(instruction.axes, self.phase.task_axes)
                first = Binary(call("u32", first_row(instruction.row_set)), "%", size_of(axes))
                last = call("max", Binary(self._row_count(instruction.row_set), "-", 1), 0)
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

    def _in_vectors(self, node: Node, axes: Axes, run: int, as_float: bool) -> bool:
        """Whether a flat loop would have to divide an index, and can count in vectors, so many elements at a time."""
        if run % VECTOR or size_of(axes) == VECTOR:
            return False
        before, value = Loops(self.symbols.scratch())._turn(node, variable("i", size_of(axes)), axes, as_float)
        return any(isinstance(part, Binary) and part.operator in "/%" for part in parts_of((*before, value)))

    def _destination(self, node: Node) -> tuple[str, Axes] | None:
        if node in self.phase.locals:
            return self.symbols.local(node, C_TYPES[node.dtype]), self.phase.locals[node].axes
        kept = self.symbols.program.resident.get(node)
        return (self.symbols.resident(node), kept.axes) if kept and kept.axes else None
