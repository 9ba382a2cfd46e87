"""Names, addresses and tables of the emitted file. All text from outside reaches the source through here."""

from __future__ import annotations

import copy
import functools
import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Literal, NamedTuple, Self

import numpy as np

from kogc.abi.structs import DRAFTER_SHIFT, LINE_BYTES, SAMPLED_SHIFT
from kogc.formats import SCALED
from kogc.ir import ops
from kogc.ir.code import Binary, Call, Conditional, Element, Expression, Let, Prefix, Using, call, templated, total
from kogc.ir.graph import DType, Graph, Node
from kogc.ir.index import Place, flatten
from kogc.ir.phases import Phase, dealing_order
from kogc.ir.places import SPILLED, Key, Local, Partition, warp_axis
from kogc.ir.schedule import Program, Schedule

C_TYPES = {"int": "int", "long": "i64", "f64": "double", "float": "float"}
OfToken = Literal["pos", "id", "state", "guess", "carry", "kept", "kept_on"]
_OF_TOKEN: dict[OfToken, tuple[str, str]] = {
    "pos": ("const int", "position"),
    "id": ("const int", "token_id"),
    "state": ("char*", "state_of"),
    "guess": ("const float", "guess_of"),
    "carry": ("u32*", "carry_in"),
    "kept": ("u32*", "model_carry_out"),
    "kept_on": ("u32*", "drafter_carry_out"),
}
_SPELT_OUT = "resident", "resident spilled", "local spilled", "channel"  # kinds of pointer, in their names


def comment(text: str) -> str:
    """Text that cannot leave a `//` comment: printable ASCII, with no backslash or trigraph to continue the line."""
    return re.sub(r"[^ -\[\]-~]", "_", text).replace("??/", "?? /")[:110].rstrip()


@functools.lru_cache(maxsize=4096)
def identifier(text: str) -> str:
    """A part of a name. It is safe only with a prefix or a suffix that no keyword, macro or name of the runtime has."""
    return re.sub(r"^[0-9_]+", "", re.sub(r"[^a-z0-9]+", "_", text.lower()))[:32].strip("_") or "value"


def labelled(template: str, *first: str, **sizes: int) -> Call:
    return Call(template, (*first, *(f"/*{name}=*/{size}" for name, size in sizes.items())), "<>")


def _steady(value: float) -> float:
    """Without the last digits, in which machines' maths libraries differ, so that all emit the same text."""
    return value if abs(value) % 1 == 0 else float(f"{value:.13g}")


def literal(value: float, dtype: DType, exact: bool = False) -> str:
    if dtype in ("int", "long"):
        return str(int(value)) + "ll" * (dtype == "long")
    if dtype == "float":
        with np.errstate(over="ignore"):
            value = float(str(np.float32(value)))
    value = value if exact else _steady(value)
    if math.isfinite(value):
        return repr(float(value)) + "f" * (dtype == "float")
    special = "(infinity() * 0)" if math.isnan(value) else "infinity()" if value > 0 else "-infinity()"
    return special if dtype == "float" else f"double({special})"


class Names:
    def __init__(self) -> None:
        self._taken: set[str] = set()

    def unique(self, hint: str) -> str:
        name, number = (base := identifier(hint)), 1
        while name in self._taken:
            name = f"{base}_{(number := number + 1)}"
        self._taken.add(name)
        return name


class PartitionTable(NamedTuple):
    name: str
    row_sets: int
    tasks: Sequence[tuple[object, ...]]


class Tables:
    """The file's constant tables. Each is made once, and named after its first user."""

    def __init__(self, blocks: int) -> None:
        self._blocks, self._names = blocks, Names()
        self._constants: dict[object, str] = {}
        self._partitions: dict[object, str] = {}
        self.constants: list[tuple[str, list[str]]] = []
        self.partitions: list[PartitionTable] = []

    def constant(self, hint: str, values: tuple[float, ...], exact: bool) -> str:
        if (values, exact) not in self._constants:
            name = self._constants[values, exact] = f"TABLE_{self._names.unique(hint).upper()}"
            special = {"inf": "__builtin_huge_val()", "-inf": "-__builtin_huge_val()", "nan": '__builtin_nan("")'}
            self.constants.append((name, [special.get(repr(v), repr(v if exact else _steady(v))) for v in values]))
        return self._constants[values, exact]

    def partition(self, phase: Phase) -> str:
        partition, order = phase.taken, tuple(dealing_order(phase)) if phase.spread else ()
        if (key := order or partition) not in self._partitions:
            name = self._partitions[key] = f"{'DEALT' if order else 'TASKS'}_{self._names.unique(phase.name).upper()}"
            rows = [(task.item, task.rows) for task in order] or _task_rows(partition, self._blocks)
            self.partitions.append(PartitionTable(name, max(len(partition.bounds), 1), rows))
        return self._partitions[key]


def _task_rows(partition: Partition, blocks: int) -> list[tuple[object, ...]]:
    """Each block's first task, and then the others."""
    rows: list[tuple[object, ...]] = [("NO_TASK",)] * blocks
    for number, (task, following) in enumerate(zip_longest(partition.tasks, partition.tasks[1:])):
        is_first = number == 0 or partition.tasks[number - 1].block != task.block
        place, goes_on = task.block if is_first else len(rows), following and following.block == task.block
        rows[place : place + 1] = [(task.item, task.rows, number, len(rows) + (not is_first) if goes_on else "NO_TASK")]
    return rows


class Addresses:
    """A phase's row: whatever differs from layer to layer."""

    def __init__(self) -> None:
        self._names = Names()
        self.values: dict[str, int] = {}

    def add(self, hint: str, value: int) -> Expression:
        self.values[name := f"{self._names.unique(hint)}_at"] = value
        return Element("address", name)


class Variables(ABC):
    """A function's names and pointers. Each pointer is declared on its first use."""

    def __init__(self, schedule: Schedule, graph: Graph, tables: Tables) -> None:
        self.schedule, self.graph, self.tables, self.addresses = schedule, graph, tables, Addresses()
        self.declarations: list[Let | Using] = []
        self._pointers: dict[tuple[str, object], str] = {}
        self._counts: Counter[str] = Counter()

    @abstractmethod
    def stored(self, node: Node, at: Place) -> Expression | None:
        """A node's element, unless it is to be worked out in place."""

    def for_turn(self) -> Self:
        """For one of several tokens, which has its own pointers."""
        other = copy.copy(self)
        other.declarations, other._pointers = [], {}
        return other

    def scratch(self) -> Self:
        """For code that is only looked at."""
        other = Variables.for_turn(self)
        other.addresses, other._counts = Addresses(), Counter()
        return other

    def address(self, hint: str, value: int) -> Expression:
        return self.addresses.add(hint, value)

    def of_token(self, name: OfToken) -> str:
        if ("token", name) not in self._pointers:
            self._pointers["token", name] = name
            self.declarations.append(Let(_OF_TOKEN[name][0], name, call(_OF_TOKEN[name][1], "b")))
        return name

    def fresh(self, hint: Key) -> str:
        """A lower-case name ending in a number, which no keyword, macro or name of the runtime does."""
        base = identifier(self._name(hint))
        self._counts[base] += 1
        return f"{base}_{self._counts[base] - 1}"

    def _name(self, key: Key) -> str:
        return key if isinstance(key, str) else self.graph.name(key)

    def _pointer(self, kind: str, key: Key, ctype: str, offset: int, make: Callable[[Expression], Expression]) -> str:
        """Only a local's offset is the same in every layer."""
        if (kind, key) not in self._pointers:
            hint = f"{self._name(key)} {kind}" if isinstance(key, Node) and kind in _SPELT_OUT else self._name(key)
            name = self._pointers[kind, key] = self.fresh(hint)
            value = make(offset if kind == "local" else self.address(name, offset))
            self.declarations.append(Let(f"{ctype}*" if ctype else "const auto", name, value))
        return self._pointers[kind, key]

    def in_state(self, hint: str, offset: int) -> Expression:
        lines = call("i64", self.address(hint, offset // LINE_BYTES))
        return total(self.of_token("state"), Binary(lines, "*", "LINE_BYTES"))

    def table(self, node: Node) -> str:
        offset, stored = self.schedule.tables[node.op_as(ops.Weight).weight]
        line, function = offset // LINE_BYTES, templated("b.table", "u8" if stored in SCALED else stored)
        if stored in SCALED:
            decoded = templated("QuantisedTable", SCALED[stored].in_kernel)
            return self._pointer("table", node, "", line, lambda at: call(decoded, call(function, at)))
        return self._pointer("table", node, f"const {stored}", line, lambda at: call(function, at))

    def either(self, test: Expression, yes: Expression, no: Expression, dtype: DType) -> Expression:
        return Conditional(test, yes, no)


class Symbols(Variables):
    """The variables of one phase, or of a token's turn within it."""

    def __init__(self, schedule: Schedule, program: Program, phase: Phase, tables: Tables) -> None:
        super().__init__(schedule, schedule.graph, tables)
        self.program, self.phase, self.in_turn = program, phase, False
        self.has_buffers = False  # that are the phase's own, and have no copy for each token
        self.registers: dict[Node, str] = {}

    def for_turn(self) -> Self:
        """`token` then counts the step's tokens, and `member` those of the matmul's group."""
        other = super().for_turn()
        other.in_turn, other.registers, other.has_buffers = True, {}, False
        return other

    def stored(self, node: Node, at: Place) -> Expression | None:
        if node in self.registers:
            return self.registers[node]
        if (local := self.phase.locals.get(node)) and local.axes == (warp_axis(self.schedule.target),):
            return call("sum_of_warps", self.local(node))
        if local:
            return Element(self.local(node, C_TYPES[node.dtype]), flatten(local.axes, at))
        kept = self.program.resident.get(node)
        return Element(self.resident(node), flatten(node.axes, at)) if kept and kept.axes else None

    def _buffer(self, kind: str, key: Key, ctype: str, local: Local, counter: str) -> str:
        copy = counter if local.copies == self.program.tokens else Binary(counter, "%", local.copies)
        own = Binary(copy, "*", local.bytes) if local.copies > 1 and self.in_turn else None
        if not local.is_spilled:
            function = templated("b.local", ctype)
            return self._pointer(kind, key, ctype, local.offset, lambda at: call(function, total(at, own)))
        area = total(Binary(call("i64", "b.index"), "*", self.schedule.spill_bytes), own)
        return self._pointer(
            f"{kind} spilled",
            key,
            ctype,
            local.offset - SPILLED,
            lambda at: Prefix(f"({ctype}*)", total("b.launch.spill", at, area)),
        )

    def local(self, key: Key, ctype: str = "float") -> str:
        self.has_buffers |= self.phase.locals[key].copies < self.program.tokens
        return self._buffer("local", key, ctype, self.phase.locals[key], "member")

    def resident(self, node: Node) -> str:
        return self._buffer("resident", node, C_TYPES[node.dtype], self.program.resident[node], "token")

    def experts(self, route: Node, ctype: str = "int") -> str:
        """Where a route's matmuls find their experts."""
        return self._buffer(f"experts {ctype}", "experts", ctype, self.program.experts[route], "token")

    def channel(self, node: Node) -> str:
        channel = self.schedule.channels[node]
        function = "wide_" * channel.wide + "peer_" * channel.peer_buffer + "channel"
        address = channel.offset + SAMPLED_SHIFT * (node in self.program.sampled) + DRAFTER_SHIFT * self.program.drafts
        return self._pointer("channel", node, "", address, lambda at: call(function, "b", at))
