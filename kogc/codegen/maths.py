"""Small maths as calls to primitives, whose arguments are a value's elements as functions of counters."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod

from kogc.codegen.expressions import Expressions, applied
from kogc.codegen.symbols import Variables
from kogc.ir import ops
from kogc.ir.axes import Axes, Axis, size_of
from kogc.ir.code import Binary, Element, Expression, If, Lambda, Let, Statement, call, parts_of, returning, templated
from kogc.ir.graph import Node, reduced_axes
from kogc.ir.index import Index, flatten, variable

VECTOR = 8


def vector_index(size: int) -> Index:
    """Counting in whole vectors `i`, and `j` within one, keeps divisions out of the inner index."""
    high, low = Axis("i", size // VECTOR), Axis("j", VECTOR)
    return flatten((high, low), {high: variable("i", high.size), low: variable("j", VECTOR)})


class Maths(ABC):
    symbols: Variables

    @abstractmethod
    def _enter(self, *loops: tuple[Index, Axes]) -> tuple[Expressions, dict[Axis, Index]]:
        """A new loop body, and its place: the task's own axes, overridden by the loops' own axes."""

    @abstractmethod
    def _destination(self, node: Node) -> tuple[str, Axes] | None:
        """Its buffer and that buffer's axes, if it has one."""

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
        trial = copy.copy(self)
        trial.symbols = self.symbols.scratch()
        before, value = trial._turn(node, variable("i", size_of(axes)), axes, as_float)
        return any(isinstance(part, Binary) and part.operator in "/%" for part in parts_of((*before, value)))

    def _term(self, node: Node, **loops: Axes) -> Lambda:
        """A node's element, as a function of counters along these axes."""
        scope, at = self._enter(*(self._over(counter, axes) for counter, axes in loops.items()))
        value = scope.read(node, at, "float")
        return returning(", ".join(f"Count {counter}" for counter in loops), scope.statements, value)

    def _element(self, node: Node, axes: Axes, run: int | None = None, as_float: bool = True) -> Expression:
        """The same along a flat index, of which a loop takes `run` at a time. Or else it is made from its inputs."""
        if (as_float or node.dtype == "float") and self._in_vectors(node, axes, run or size_of(axes), as_float):
            turn = self._turn(node, vector_index(size_of(axes)), axes, as_float)
            return call("in_eights", returning("auto i, auto j", *turn))
        return returning("Count i", *self._turn(node, *self._over("i", axes), as_float))

    def _reduce_each(self, node: Node, buffer: str, axes: Axes) -> Statement:
        over = reduced_axes(node)
        function = templated("reduce_each", ops.name_of(node.op).title(), size_of(axes), size_of(over))
        return call(function, "b", buffer, self._term(node.inputs[0], i=axes, j=over))

    def _top_k(self, node: Node) -> Statement:
        destination, top = self._destination(node), node.op_as(ops.TopK)
        assert destination is not None
        buffer, rows = destination[0], destination[1][:-1]
        function = templated("find_top_k", size_of(rows), top.along.size, top.best.size)
        return call(function, "b", buffer, self._term(node.inputs[0], i=rows, j=(top.along,)))

    def _chain(self, node: Node) -> Statement:
        (buffer, axes), values = self._destination(node) or ("", ()), list[Let]()

        def define(function: str, *arguments: Expression) -> None:
            values.append(Let("const auto", self.symbols.fresh("lanes"), call(function, *arguments)))

        by_lane = templated("by_lane", node.size)
        for source in node.inputs:
            define(by_lane, "b", self._term(source, i=axes))
        for name, operands, over in node.op_as(ops.Chain).formula:
            if over:
                bits = sum((axis.size - 1) * size_of(axes[i + 1 :]) for i, axis in enumerate(axes) if axis in over)
                define(templated("across", name.title(), bits), values[operands[0]].name)
            else:
                value = applied(name, [Element(values[i].name, "i") for i in operands])
                define(by_lane, "b", returning("u32 i", [], value))
        return If(Binary(call("b.warp"), "==", 0), (*values, call(f"{values[-1].name}.store", "b", buffer)))
