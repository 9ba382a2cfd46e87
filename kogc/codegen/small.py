"""The code of a phase's small maths: stored values, reductions, chains and states."""

from __future__ import annotations

from kogc.codegen.expressions import applied
from kogc.codegen.loops import VECTOR, Loops, vector_index
from kogc.codegen.symbols import literal
from kogc.ir import ops
from kogc.ir.axes import Axes, size_of
from kogc.ir.code import (
    Assign,
    Binary,
    Element,
    Expression,
    If,
    Lambda,
    Let,
    Prefix,
    Statement,
    call,
    returning,
    templated,
    total,
)
from kogc.ir.graph import Node, reduced_axes
from kogc.ir.index import variable
from kogc.ir.phases import LoadState, Store


class SmallInstructions(Loops):
    def _term(self, node: Node, **loops: Axes) -> Lambda:
        """A node's element, as a function of counters along these axes."""
        scope, at = self._enter(*(self._over(counter, axes) for counter, axes in loops.items()))
        value = scope.read(node, at, "float")
        return returning(", ".join(f"Count {counter}" for counter in loops), scope.statements, value)

    def _element(self, node: Node, axes: Axes, run: int | None = None) -> Expression:
        """The same along a flat index, of which a loop takes `run` at a time."""
        if not self._in_vectors(node, axes, run or size_of(axes), True):
            return self._term(node, i=axes)
        return call(
            "in_eights", returning("auto i, auto j", *self._turn(node, vector_index(size_of(axes)), axes, True))
        )

    def _fill_buffer(self, buffer: Expression, node: Node, axes: Axes) -> Statement:
        if not self._in_vectors(node, axes, size_of(axes), False):
            before, value = self._turn(node, variable("i", size_of(axes)), axes, False)
            return self._strided("i", size_of(axes), [*before, Assign(Element(buffer, "i"), value)])
        before, value = self._turn(node, vector_index(size_of(axes)), axes, False)
        body = *before, Assign(Element(buffer, total(Binary("i", "*", VECTOR), "j")), value)
        return call(templated("each", VECTOR), "b", size_of(axes), Lambda("auto i, auto j", body))

    def _compute(self, node: Node) -> list[Statement]:
        if destination := self._destination(node):
            return [self._fill_buffer(destination[0], node, destination[1])]
        scope, at = self._enter()
        self.symbols.registers[node] = scope.bind(node, scope.compute(node, at))
        return scope.statements

    def _reduce(self, node: Node) -> Statement:
        kind, over = ops.name_of(node.op).title(), reduced_axes(node)
        if destination := self._destination(node):
            buffer, axes = destination
            function = templated("reduce_each", kind, size_of(axes), size_of(over))
            return call(function, "b", buffer, self._term(node.inputs[0], i=axes, j=over))
        term = self._term(node.inputs[0], j=over)
        name = self.symbols.registers[node] = self.symbols.fresh(node)
        return Let("const float", name, call(templated("reduce", kind), "b", size_of(over), term))

    def _combine(self, node: Node) -> Statement:
        (shares, masses, *other), over = node.inputs, reduced_axes(node)
        buffer, axes = self._destination(node) or ("", ())
        heads = tuple(axis for axis in axes if axis in masses.axes)
        if not set(masses.axes) <= {*heads, *over, *self.phase.task_axes}:  # a task's own rows are of several heads
            heads = axes
        columns = axes[len(heads) :]
        rest = self._term(other[0], h=heads) if other else returning("Count", [], Prefix("-", call("infinity")))
        terms = self._term(shares, h=heads, i=columns, j=over), self._term(masses, h=heads, j=over), rest
        return call(templated("combine", *map(size_of, (heads, columns, over))), "b", buffer, *terms)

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

    def _state(self, instruction: LoadState | Store) -> Statement:
        state = instruction.node if isinstance(instruction, LoadState) else instruction.node.inputs[0]
        axes = self.phase.locals[state].axes
        copies = self.symbols.in_state(f"{self.schedule.graph.name(state)} copies", instruction.offset)
        pos = total(self.symbols.of_token("pos"), 1 if isinstance(instruction, Store) else None)
        version = call("version_of", "b", copies, pos, len(self.phase.partition.tasks) * instruction.stride)
        own = Prefix("(float*)", total(version, Binary(call("i64", "task.number"), "*", instruction.stride)))
        if isinstance(instruction, Store):
            return self._fill_buffer(own, instruction.node, axes)
        fill = literal(state.op_as(ops.State).fill, "float")
        function = templated("load_state", size_of(axes))
        return call(function, "b", self.symbols.local(state), own, fill, self.symbols.of_token("pos"))
