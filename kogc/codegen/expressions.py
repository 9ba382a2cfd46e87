"""One element of a value as an expression, through every op that is not stored."""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence

from kogc.codegen.symbols import C_TYPES, Variables, literal
from kogc.ir import ops
from kogc.ir.axes import Axes, size_of
from kogc.ir.code import Binary, Element, Expression, Let, Statement, call, total
from kogc.ir.graph import DType, Graph, Node
from kogc.ir.index import Index, Place, flatten, split, variable
from kogc.ir.scalars import SCALARS, working_type

_STEPS = ("floor", "ceil", "floordiv", "mod", "select")


def applied(name: str, arguments: Sequence[Expression], dtype: DType = "float") -> Expression:
    scalar = SCALARS[name]
    if not scalar.infix:
        return call(name, *arguments)
    value = Binary(arguments[0], scalar.infix, arguments[1])
    return call(C_TYPES[dtype], value) if scalar.test else value


def _decides(graph: Graph, constant: Node) -> bool:
    """Whether a constant is compared or rounded in fp64, as in `floor(pos * (1 / 3))`. Its last digit counts then."""
    seen, pending = set[Node](), [constant]
    while pending:
        for user in graph.digraph[pending.pop()]:
            steps = isinstance(user.op, ops.Map) and (user.op.function in _STEPS or SCALARS[user.op.function].test)
            if steps and working_type(user) == "f64":
                return True
            if user.dtype == "f64" and user not in seen:
                seen.add(user)
                pending.append(user)
    return False


def _is_a_layer_s_part(graph: Graph, view: Node) -> bool:
    """Whether each of several layers takes another part of one value."""
    views = (user for user in graph.digraph[view.inputs[0]] if isinstance(user.op, ops.View))
    parts = {(user.layer, user.op_as(ops.View).offset) for user in views if user.axes == view.axes}
    return min(len(set(each)) for each in zip(*parts, strict=True)) > 2


class Expressions:
    """The inside of one loop. `statements` gathers the temporaries that must come before its expressions."""

    def __init__(self, symbols: Variables) -> None:
        self.symbols, self.schedule, self.graph = symbols, symbols.schedule, symbols.graph
        self.statements: list[Statement] = []
        self.unfilled: Container[Node] = ()  # these are worked out in place, though they have buffers
        self._seen: dict[tuple[Node, tuple[Index, ...]], Expression] = {}

    def bind(self, node: Node, value: Expression) -> str:
        name = self.symbols.fresh(node)
        self.statements.append(Let(f"const {C_TYPES[node.dtype]}", name, value))
        return name

    def place(self, index: Index, axes: Axes) -> Place:
        at = split(index, axes)
        return self.place(self.index("flat", index, size_of(axes)), axes) if at is None else at

    def index(self, hint: str, value: Expression, extent: int) -> Index:
        name = self.symbols.fresh(hint)
        self.statements.append(Let("const u32", name, value))
        return variable(name, extent)

    def read(self, node: Node, at: Place, dtype: DType) -> Expression:
        """The node's element at a place, in the given type."""
        if isinstance(node.op, ops.Const) and not node.axes:
            return literal(node.op.values[0], dtype, dtype == "f64" and _decides(self.graph, node))
        if node in self.unfilled or (value := self.symbols.stored(node, at)) is None:
            key = node, tuple(at[axis] for axis in node.axes)
            if key not in self._seen:
                value, graph = self.compute(node, at), self.graph
                users = graph.digraph[node]
                reused = sum(user.inputs.count(node) for user in users) > 1
                worth_naming = isinstance(node.op, ops.Map | ops.Reduce | ops.Concat | ops.Gather) and (
                    reused or node in graph.names
                )
                self._seen[key] = self.bind(node, value) if worth_naming else value
            value = self._seen[key]
        return value if node.dtype == dtype else call(C_TYPES[dtype], value)

    def compute(self, node: Node, at: Place) -> Expression:
        """The node's element from its inputs, whether or not it is stored."""
        match node.op:
            case ops.Token():
                return self.symbols.of_token("id")
            case ops.Pos():
                return self.symbols.of_token("pos")
            case ops.Guess():
                return self.symbols.of_token("guess")
            case ops.Carry():
                return call("load_carry", total(self.symbols.of_token("carry"), flatten(node.axes, at)))
            case ops.Rank():
                return "b.launch.rank"
            case ops.Const(values):
                graph = self.graph
                table = self.symbols.tables.constant(graph.name(node), values, _decides(graph, node))
                number: Expression = Element(table, flatten(node.axes, at))
                return call("int", number) if node.dtype == "int" else number
            case ops.Index():
                return call("int", at[node.axes[0]])
            case ops.Weight(weight):
                element: Expression = Element(self.symbols.table(node), flatten(node.axes, at))
                element = call("int", element) if node.dtype == "int" else element
                return element if self.schedule.tables[weight][1] == "f32" else call("to_float", element)
            case ops.Relay():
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
                return functools.reduce(lambda a, b: applied("add" if kind == "sum" else kind, (a, b)), terms)
            case ops.View(old, new, offset):
                flat = flatten(new, at, offset)
                if _is_a_layer_s_part(self.graph, node):  # as an address, so that the layers share their code
                    start = self.symbols.address("part", offset)
                    flat = self.index("flat", total(start, flatten(new, at) if new else None), size_of(old))
                inner = self.place(flat, old)
                return self.read(node.inputs[0], {**at, **inner}, node.dtype)
            case ops.Gather(axis):
                chosen, index = self.read(node.inputs[1], at, "int"), node.inputs[1].op
                if not isinstance(index, ops.TopK) or index.along.size > axis.size:  # a pick is always in range
                    chosen = call("min", call("max", chosen, 0), axis.size - 1)
                return self.read(node.inputs[0], {**at, axis: self.index(axis.name, chosen, axis.size)}, node.dtype)
            case ops.Concat(first, second, joined):
                # Each side has a clamped index, so that both may be read, with no branch.
                along, edge = call("int", at[joined]), first.size
                sides = (first, call("min", along, edge - 1)), (second, call("max", Binary(along, "-", edge), 0))
                low, high = (
                    self.read(source, {**at, axis: self.index(axis.name, index, axis.size)}, node.dtype)
                    for source, (axis, index) in zip(node.inputs, sides, strict=True)
                )
                return self.symbols.either(Binary(along, "<", edge), low, high, node.dtype)
        raise AssertionError(f"`{node.op}` must be stored before it is read")

    @staticmethod
    def apply(node: Node, arguments: Sequence[Expression]) -> Expression:
        function = node.op_as(ops.Map).function
        value = applied(function, arguments, node.dtype)
        converted = working_type(node) != node.dtype and function not in ("sin", "cos") and not SCALARS[function].test
        return call(C_TYPES[node.dtype], value) if converted else value
