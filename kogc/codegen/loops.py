"""Loops strided over a block's threads, and the place along a value's axes that each turn has."""

from __future__ import annotations

from collections.abc import Iterable

from kogc.codegen.expressions import Expressions
from kogc.codegen.maths import Maths
from kogc.codegen.symbols import C_TYPES, Symbols
from kogc.ir.axes import Axes, Axis, size_of, without
from kogc.ir.code import Binary, Expression, For, If, Let, Statement, call, total
from kogc.ir.graph import Node
from kogc.ir.index import Index, flatten, variable
from kogc.ir.instructions import Epilogue
from kogc.ir.places import own_axis


def first_row(row_set: int) -> str:
    return f"task.rows[{row_set}].begin"


class Loops(Maths):
    symbols: Symbols
    team = 0  # if any, `b` is only so many of the block's threads

    def __init__(self, symbols: Symbols) -> None:
        self.symbols, self.schedule, self.phase = symbols, symbols.schedule, symbols.phase
        # Compilers lift what they can out of a loop over tasks, and then spill it, so there is one only where needed.
        self.one_task = self.phase.partition.is_single and not symbols.in_turn

    def _row_count(self, row_set: int) -> Expression:
        """Where all tasks have the same, a tile's addresses are constants."""
        return self.phase.partition.common[row_set] or f"task.rows[{row_set}].count"

    @property
    def _threads(self) -> int:
        target = self.schedule.target
        return self.team or target.consumer_warps * target.warp_lanes

    def _strided(self, counter: str, count: Expression, body: Iterable[Statement]) -> Statement:
        start, threads = Let("Count", counter, "b.thread"), "b.SIZE" if self.team else "THREADS"
        if isinstance(count, int) and count <= self._threads:  # compilers do not see that one turn is enough
            return If(Binary(counter, "<", count), tuple(body), start)
        return For(start, Binary(counter, "<", count), Binary(counter, "+=", threads), tuple(body))

    def _enter(self, *loops: tuple[Index, Axes]) -> tuple[Expressions, dict[Axis, Index]]:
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

    def slice_of(self, state: Node) -> tuple[list[Statement], Index, list[Expression]]:
        """Where in a whole state element `i` of the task's copy is, and the counts that are 0 if it has none."""
        axes = self.phase.locals[state].axes
        scope, at = self._enter(self._over("i", axes))
        epilogues = (each for each in self.phase.instructions if isinstance(each, Epilogue))
        counts = [self._row_count(each.row_set) for each in epilogues if self._own_axis(each) in axes]
        return scope.statements, flatten(state.axes, at), counts

    def _own_axis(self, instruction: Epilogue) -> Axis:
        return own_axis(instruction.row_set, self.phase.partition.longest[instruction.row_set])

    def _destination(self, node: Node) -> tuple[str, Axes] | None:
        if node in self.phase.locals:
            return self.symbols.local(node, C_TYPES[node.dtype]), self.phase.locals[node].axes
        kept = self.symbols.program.resident.get(node)
        return (self.symbols.resident(node), kept.axes) if kept and kept.axes else None
