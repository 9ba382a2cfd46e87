"""Loops strided over a block's threads, and the place along a value's axes that each turn has."""

from __future__ import annotations

from collections.abc import Iterable

from kogc.abi.layout import Layout
from kogc.codegen.expressions import Expressions, bare
from kogc.codegen.index import Index, flatten, variable
from kogc.codegen.symbols import C_TYPES, Symbols
from kogc.ir.axes import Axes, Axis, size_of, without
from kogc.ir.graph import Node
from kogc.ir.phases import Finish, own_axis

_VECTOR = 8


def indent(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def braces(head: str, lines: Iterable[str], tail: str = "}") -> list[str]:
    return [f"{head} {{", *indent(lines), tail]


def strided(counter: str, count: object) -> str:
    return f"for (Count {counter} = b.thread; {counter} < {count}; {counter} += THREADS)"


def in_panels(layout: Layout) -> bool:
    return layout.panel < layout.padded or layout.group < layout.slots


class Loops:
    def __init__(self, symbols: Symbols) -> None:
        self.symbols, self.schedule, self.phase = symbols, symbols.schedule, symbols.phase
        # Compilers lift what they can out of a loop over tasks, and then spill it, so there is one only where needed.
        self.one_task = self.phase.deal.is_single

    def _enter(self, *loops: tuple[Index, Axes]) -> tuple[Expressions, dict[Axis, Index]]:
        """A new loop body, and its place: the task's pins, overridden by the loops' own axes."""
        scope, at = Expressions(self.symbols), dict[Axis, Index]()
        for index, axes in ((variable("task.item", size_of(self.phase.pins)), self.phase.pins), *loops):
            at |= scope.place(index, axes)
        for step in self.phase.steps:  # a loop over the task's own rows is also somewhere along the rows' axes
            if isinstance(step, Finish) and (own := self._own_axis(step)) in at:
                rows, axes = f"task.rows[{step.row_set}]", without(step.axes, self.phase.pins)
                row = f"u32({rows}.begin) % {size_of(axes)} + min(int({at[own]}), max({rows}.count - 1, 0))"
                at |= scope.place(scope.index("row", row, size_of(axes)), axes)
        return scope, at

    def _own_axis(self, step: Finish) -> Axis:
        return own_axis(step.row_set, max(task.rows[step.row_set].length for task in self.phase.deal.tasks))

    def _over(self, counter: str, axes: Axes) -> tuple[Index, Axes]:
        return variable(counter, size_of(axes)), axes

    def _loop(self, node: Node, axes: Axes, store: str, layout: Layout | None = None) -> list[str]:
        """Each element of a node, or of an operand's panel, goes to `store`: a format for the index and the value."""
        size, operand = size_of(axes), layout is not None
        shifted, count = layout is not None and in_panels(layout), "count" if operand else size

        def body(index: Index, flat: str) -> list[str]:
            scope, at = self._enter((index, axes))
            value = scope.read(node, at, "float") if operand else scope.compute(node, at)
            return [*scope.lines, store.format(flat, bare(value))]

        with self.symbols.trial():
            divides = any(" / " in line or " % " in line for line in body(variable("i", size), "i"))
        if not divides or (layout.columns if layout else size) % _VECTOR or size == _VECTOR:
            return braces(strided("i", count), body(variable("(first + i)" if shifted else "i", size), "i"))
        # Counting in whole vectors keeps divisions out of the inner index.
        high, low = Axis("i", size // _VECTOR), Axis("j", _VECTOR)
        counters = {
            high: variable(f"(first / {_VECTOR} + i)" if shifted else "i", high.size),
            low: variable("j", _VECTOR),
        }
        lines = body(flatten((high, low), counters), f"i * {_VECTOR} + j")
        return braces(f"each<{_VECTOR}>(b, {count}, [&](auto i, auto j)", lines, "});")

    def _destination(self, node: Node) -> tuple[str, Axes] | None:
        if node in self.phase.locals:
            return self.symbols.local(node, C_TYPES[node.dtype]), self.phase.locals[node].axes
        kept = self.schedule.kept.get(node)
        return (self.symbols.kept(node), kept.axes) if kept and kept.axes else None
