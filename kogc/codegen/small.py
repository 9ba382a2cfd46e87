"""The code of a phase's small maths: stored values, reductions, chains and states."""

from __future__ import annotations

from kogc.codegen.expressions import applied
from kogc.codegen.loops import Loops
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
    Statement,
    call,
    returning,
    templated,
    total,
)
from kogc.ir.graph import Node, reduced_axes
from kogc.ir.phases import LoadState, Store


class SmallInstructions(Loops):
    def _term(self, node: Node, **loops: Axes) -> Lambda:
        """A node's element, as a function of counters along these axes."""
        scope, at = self._enter(*(self._over(counter, axes) for counter, axes in loops.items()))
        value = scope.read(node, at, "float")
        return returning(", ".join(f"u32 {counter}" for counter in loops), scope.statements, value)

    def _fill_buffer(self, buffer: Expression, node: Node, axes: Axes) -> Statement:
        return self._loop(node, axes, lambda index, value: Assign(Element(buffer, index), value))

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
        axes, copies = self.phase.locals[state].axes, self.symbols.state(state, instruction.offset)
        own = total(copies, Binary(call("i64", "t"), "*", instruction.stride // 4))
        if isinstance(instruction, Store):
            return self._fill_buffer(own, instruction.node, axes)
        fill = literal(state.op_as(ops.State).fill, "float")
        function = templated("load_state", size_of(axes))
        return call(function, "b", self.symbols.local(state), own, fill, self.symbols.of_token("pos"))
