"""The code of a phase's small maths: stored values, reductions, chains and states."""

from __future__ import annotations

from collections.abc import Iterable

from kogc.codegen.expressions import applied, bare
from kogc.codegen.loops import Loops, braces
from kogc.codegen.symbols import literal
from kogc.ir import ops
from kogc.ir.axes import size_of
from kogc.ir.graph import Node, reduced_axes
from kogc.ir.phases import Recall, Store


class SmallSteps(Loops):
    def _compute(self, node: Node) -> list[str]:
        if destination := self._destination(node):
            buffer, axes = destination
            return self._loop(node, axes, buffer + "[{}] = {};")
        scope, at = self._enter()
        self.symbols.registers[node] = scope.bind(node, scope.compute(node, at))
        return scope.lines

    def _reduce(self, node: Node) -> list[str]:
        kind, over = ops.name_of(node.op).title(), reduced_axes(node)
        buffer, axes = self._destination(node) or ("", ())
        scope, at = self._enter(self._over("i", axes), self._over("j", over))
        term = f"return {bare(scope.read(node.inputs[0], at, 'float'))};"
        if buffer:
            head = f"reduce_each<{kind}, {size_of(axes)}, {size_of(over)}>(b, {buffer}, [&](u32 i, u32 j)"
        else:
            name = self.symbols.registers[node] = self.symbols.fresh(node)
            head = f"const float {name} = reduce<{kind}>(b, {size_of(over)}, [&](u32 j)"
        return braces(head, [*scope.lines, term], "});")

    def _top_k(self, node: Node) -> list[str]:
        destination, top = self._destination(node), node.op_as(ops.TopK)
        assert destination is not None
        buffer, rows = destination[0], destination[1][:-1]
        scope, at = self._enter(self._over("i", rows), self._over("j", (top.along,)))
        term = f"return {bare(scope.read(node.inputs[0], at, 'float'))};"
        head = f"top_k<{size_of(rows)}, {top.along.size}, {top.best.size}>(b, {buffer}, [&](u32 i, u32 j)"
        return braces(head, [*scope.lines, term], "});")

    def _chain(self, node: Node) -> list[str]:
        (buffer, axes), lines, names = self._destination(node) or ("", ()), list[str](), list[str]()

        def define(value: str, inside: Iterable[str] = ()) -> None:
            names.append(self.symbols.fresh("lanes"))
            head, body = (
                f"const auto {names[-1]} = by_lane<{node.size}>(b, [&](u32 i)",
                [*inside, f"return {bare(value)};"],
            )
            lines.extend(braces(head, body, "});") if body[1:] else [f"{head} {{ {body[0]} }});"])

        for source in node.inputs:
            scope, at = self._enter(self._over("i", axes))
            define(scope.read(source, at, "float"), scope.lines)
        for name, operands, over in node.op_as(ops.Chain).formula:
            if not over:
                define(applied(name, [f"{names[i]}[i]" for i in operands]))
                continue
            bits = sum((axis.size - 1) * size_of(axes[i + 1 :]) for i, axis in enumerate(axes) if axis in over)
            names.append(self.symbols.fresh("lanes"))
            lines.append(f"const auto {names[-1]} = across<{name.title()}, {bits}>({names[operands[0]]});")
        return braces("if (b.warp() == 0)", [*lines, f"{names[-1]}.store(b, {buffer});"])

    def _state(self, step: Recall | Store) -> list[str]:
        state = step.node if isinstance(step, Recall) else step.node.inputs[0]
        axes, copies = self.phase.locals[state].axes, self.symbols.state(state, step.offset)
        own = f"({copies} + i64(t) * {step.stride // 4})"
        if isinstance(step, Store):
            return self._loop(step.node, axes, own + "[{}] = {};")
        fill = literal(state.op_as(ops.State).fill, "float")
        return [f"recall<{size_of(axes)}>(b, {self.symbols.local(state)}, {bare(own)}, {fill});"]
