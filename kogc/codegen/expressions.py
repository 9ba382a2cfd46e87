"""One element of a value as a C expression, through every op that is not stored."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from kogc.codegen.index import Index, Place, flatten, split, variable
from kogc.codegen.symbols import C_TYPES, Symbols, literal
from kogc.ir import ops
from kogc.ir.axes import Axes, Axis, size_of
from kogc.ir.graph import DType, Graph, Node
from kogc.ir.phases import warp_axis
from kogc.ir.scalars import SCALARS, working_type

_STEPS = ("floor", "ceil", "floordiv", "mod", "select")


def bare(text: str) -> str:
    """An expression without its outermost parentheses."""
    depth = 0
    for position, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if depth == 0:
            return text[1:-1] if position == len(text) - 1 > 0 else text
    return text


def applied(name: str, arguments: Sequence[str], dtype: DType = "float") -> str:
    scalar = SCALARS[name]
    if not scalar.infix:
        return f"{name}({', '.join(map(bare, arguments))})"
    text = f"({arguments[0]} {scalar.infix} {arguments[1]})"
    return C_TYPES[dtype] + text if scalar.test else text


def _decides(graph: Graph, constant: Node) -> bool:
    """Whether a constant is compared or rounded in fp64, as in `floor(pos * (1 / 3))`. Its last digit counts then."""
    seen, pending = set[Node](), [constant]
    while pending:
        for user in graph.digraph[pending.pop()]:
            steps = isinstance(user.op, ops.Map) and (user.op.function in _STEPS or SCALARS[user.op.function].test)
            if steps and working_type(user) == "wide":
                return True
            if user.dtype == "wide" and user not in seen:
                seen.add(user)
                pending.append(user)
    return False


class Expressions:
    """The inside of one loop. `lines` gathers the temporaries that must come before the expressions given out."""

    def __init__(self, symbols: Symbols) -> None:
        self.symbols, self.schedule = symbols, symbols.schedule
        self.lines: list[str] = []
        self._seen: dict[tuple[Node, tuple[Index, ...]], str] = {}

    def bind(self, node: Node, text: str, dtype: DType | None = None) -> str:
        name = self.symbols.fresh(node)
        self.lines.append(f"const {C_TYPES[dtype or node.dtype]} {name} = {bare(text)};")
        return name

    def place(self, index: Index, axes: Axes) -> dict[Axis, Index]:
        at = split(index, axes)
        return self.place(self.index("flat", str(index), size_of(axes)), axes) if at is None else at

    def index(self, hint: str, text: str, extent: int) -> Index:
        name = self.symbols.fresh(hint)
        self.lines.append(f"const u32 {name} = {text};")
        return variable(name, extent)

    def read(self, node: Node, at: Place, dtype: DType) -> str:
        """The node's element at a place, in the given type."""
        if isinstance(node.op, ops.Const) and not node.axes:
            return literal(node.op.values[0], dtype, dtype == "wide" and _decides(self.schedule.graph, node))
        symbols, actual = self.symbols, node.dtype
        if node in symbols.registers:
            text = symbols.registers[node]
        elif node in symbols.phase.locals and symbols.phase.locals[node].axes == (warp_axis(self.schedule.target),):
            text = f"sum_of_warps({symbols.local(node)})"
        elif node in symbols.phase.locals:
            text = f"{symbols.local(node, C_TYPES[actual])}[{flatten(symbols.phase.locals[node].axes, at)}]"
        elif node in self.schedule.kept and self.schedule.kept[node].axes:
            text = f"{symbols.kept(node)}[{flatten(node.axes, at)}]"
        else:
            key = node, tuple(at[axis] for axis in node.axes)
            if key not in self._seen:
                text, graph = self.compute(node, at), self.schedule.graph
                users = graph.digraph[node]
                reused = sum(user.inputs.count(node) for user in users) > 1
                worth_naming = isinstance(node.op, ops.Map | ops.Reduce | ops.Concat | ops.Gather) and (
                    reused or node in graph.names
                )
                self._seen[key] = self.bind(node, text) if worth_naming else text
            text = self._seen[key]
        return text if actual == dtype else f"{C_TYPES[dtype]}({bare(text)})"

    def compute(self, node: Node, at: Place) -> str:
        """The node's element from its inputs, whether or not it is stored."""
        match node.op:
            case ops.Token():
                return "b.token"
            case ops.Pos():
                return "b.pos"
            case ops.Rank():
                return "b.launch.rank"
            case ops.Const(values):
                table = self.symbols.tables.constant(values, _decides(self.schedule.graph, node))
                return f"{table}[{flatten(node.axes, at)}]"
            case ops.Index():
                return f"int({at[node.axes[0]]})"
            case ops.Weight(weight):
                element = f"{self.symbols.table(node)}[{flatten(node.axes, at)}]"
                element = f"int({element})" if node.dtype == "int" else element
                return element if self.schedule.tables[weight][1] == "f32" else f"widen({element})"
            case ops.Copy() | ops.Hop():
                return self.read(node.inputs[0], at, node.dtype)
            case ops.Gain():
                return applied("mul", [self.read(source, at, "float") for source in node.inputs])
            case ops.Store():
                return self.read(node.inputs[1], at, "float")
            case ops.Map():
                return self.apply(node, [self.read(source, at, working_type(node)) for source in node.inputs])
            case ops.Reduce(kind, over):  # only short ones are not stored
                places = [{**at, **self.place(Index((), i), over)} for i in range(size_of(over))]
                terms = [self.read(node.inputs[0], place, "float") for place in places]
                return functools.reduce(("({} + {})" if kind == "sum" else "max({}, {})").format, terms)
            case ops.View(old, new, offset):
                inner = self.place(flatten(new, at, offset), old)
                return self.read(node.inputs[0], {**at, **inner}, node.dtype)
            case ops.Gather(axis):
                chosen = f"min(max({bare(self.read(node.inputs[1], at, 'int'))}, 0), {axis.size - 1})"
                return self.read(node.inputs[0], {**at, axis: self.index(axis.name, chosen, axis.size)}, node.dtype)
            case ops.Concat(first, second, joined):
                # Both sides are read, each at a clamped index, so that there is no branch.
                along, edge = f"int({at[joined]})", first.size
                sides = (first, f"min({along}, {edge - 1})"), (second, f"max({along} - {edge}, 0)")
                low, high = (
                    self.read(source, {**at, axis: self.index(axis.name, index, axis.size)}, node.dtype)
                    for source, (axis, index) in zip(node.inputs, sides, strict=True)
                )
                return f"({along} < {edge} ? {low} : {high})"
        raise AssertionError(f"`{node.op}` must be stored before it is read")

    @staticmethod
    def apply(node: Node, arguments: Sequence[str]) -> str:
        function = node.op_as(ops.Map).function
        text = applied(function, arguments, node.dtype)
        converted = working_type(node) != node.dtype and function not in ("sin", "cos") and not SCALARS[function].test
        return f"{C_TYPES[node.dtype]}({bare(text)})" if converted else text
