"""The code of a phase's small maths: stored values, reductions and states."""

from __future__ import annotations

from kogc.codegen.loops import Loops
from kogc.codegen.maths import VECTOR, vector_index
from kogc.codegen.symbols import literal
from kogc.ir import ops
from kogc.ir.axes import Axes, size_of
from kogc.ir.code import (
    Assign,
    Binary,
    Element,
    Expression,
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
from kogc.ir.instructions import LoadState, Store


class SmallInstructions(Loops):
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
        if destination := self._destination(node):
            return self._reduce_each(node, *destination)
        kind, over = ops.name_of(node.op).title(), reduced_axes(node)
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
