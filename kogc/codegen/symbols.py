"""Names, addresses and tables of the emitted file. All text from outside reaches the source through here."""

from __future__ import annotations

import functools
import math
import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kogc.ir import ops
from kogc.ir.code import Binary, Call, Element, Expression, Let, Prefix, call, templated, total
from kogc.ir.graph import DType, Node
from kogc.ir.phases import SPILLED, Key, Local, Partition, Phase
from kogc.ir.schedule import Schedule

C_TYPES = {"int": "int", "long": "i64", "f64": "double", "float": "float"}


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


class PartitionNames(NamedTuple):
    first: str
    tasks: str


class PartitionTable(NamedTuple):
    names: PartitionNames
    first: list[int]
    row_sets: int
    tasks: list[tuple[object, ...]]


class Tables:
    """The file's constant tables. Each is made once, and named after its first user."""

    def __init__(self, blocks: int) -> None:
        self._blocks, self._names = blocks, Names()
        self._constants: dict[object, str] = {}
        self._partitions: dict[Partition, PartitionNames] = {}
        self.constants: list[tuple[str, list[str]]] = []
        self.partitions: list[PartitionTable] = []

    def constant(self, hint: str, values: tuple[float, ...], exact: bool) -> str:
        if (values, exact) not in self._constants:
            name = self._constants[values, exact] = f"TABLE_{self._names.unique(hint).upper()}"
            special = {"inf": "__builtin_huge_val()", "-inf": "-__builtin_huge_val()", "nan": '__builtin_nan("")'}
            self.constants.append((name, [special.get(repr(v), repr(v if exact else _steady(v))) for v in values]))
        return self._constants[values, exact]

    def partition(self, phase: Phase) -> PartitionNames:
        if (partition := phase.partition) not in self._partitions:
            name = self._names.unique(phase.name).upper()
            self._partitions[partition] = PartitionNames(f"FIRST_TASK_{name}", f"TASKS_{name}")
            first = np.searchsorted([task.block for task in partition.tasks], np.arange(self._blocks + 1)).tolist()
            tasks: list[tuple[object, ...]] = [
                (task.item, task.rows) if task.rows else (task.item,) for task in partition.tasks
            ]
            self.partitions.append(
                PartitionTable(self._partitions[partition], first, max(len(partition.bounds), 1), tasks)
            )
        return self._partitions[partition]


class Addresses:
    """A phase's row: whatever differs from layer to layer."""

    def __init__(self) -> None:
        self._names = Names()
        self.values: dict[str, int] = {}

    def add(self, hint: str, value: int) -> Expression:
        self.values[name := f"{self._names.unique(hint)}_at"] = value
        return Element("address", name)


class Symbols:
    """One phase's variables."""

    def __init__(self, schedule: Schedule, phase: Phase, tables: Tables, addresses: Addresses) -> None:
        self.schedule, self.phase, self.tables, self.address = schedule, phase, tables, addresses.add
        self.declarations: list[Let] = []
        self.registers: dict[Node, str] = {}
        self._pointers: dict[tuple[str, object], str] = {}
        self._counts: Counter[str] = Counter()

    def scratch(self) -> Symbols:
        """For code that is only looked at."""
        other = Symbols(self.schedule, self.phase, self.tables, Addresses())
        other.registers = self.registers
        return other

    def fresh(self, hint: Key) -> str:
        """A lower-case name ending in a number, which no keyword, macro or name of the runtime does."""
        base = identifier(self._name(hint))
        self._counts[base] += 1
        return f"{base}_{self._counts[base] - 1}"

    def _name(self, key: Key) -> str:
        return key if isinstance(key, str) else self.schedule.graph.name(key)

    def _pointer(self, kind: str, key: Key, ctype: str, offset: int, make: Callable[[Expression], Expression]) -> str:
        """Declared on its first use. Only a local's offset is the same in every layer."""
        if (kind, key) not in self._pointers:
            hint = (
                self._name(key) if isinstance(key, str) or kind in ("local", "table") else f"{self._name(key)} {kind}"
            )
            name = self._pointers[kind, key] = self.fresh(hint)
            value = make(offset if kind == "local" else self.address(name, offset))
            self.declarations.append(Let(f"{ctype}*", name, value))
        return self._pointers[kind, key]

    def _copy(self, stride: str) -> Expression | None:
        """What is added to an address of which each token has a copy."""
        return None

    def _buffer(self, kind: str, key: Key, ctype: str, local: Local, copy: Expression | None = None) -> str:
        if not local.is_spilled:
            function = templated("b.local", ctype)
            return self._pointer(kind, key, ctype, local.offset, lambda at: call(function, total(at, copy)))
        spill = self.schedule.spill
        own, offset = Binary(call("i64", "b.index"), "*", spill.stride), spill.offset + local.offset - SPILLED
        return self._in("b.launch.state", f"{kind} spilled", key, ctype, offset, own)

    def _in(self, memory: str, kind: str, key: Key, ctype: str, offset: int, further: Expression | None = None) -> str:
        return self._pointer(kind, key, ctype, offset, lambda at: Prefix(f"({ctype}*)", total(memory, at, further)))

    def local(self, key: Key, ctype: str = "float") -> str:
        return self._buffer("local", key, ctype, self.phase.locals[key])

    def resident(self, node: Node) -> str:
        return self._buffer(
            "resident", node, C_TYPES[node.dtype], self.schedule.resident[node], self._copy("RESIDENT_BYTES")
        )

    def channel(self, node: Node) -> str:
        channel = self.schedule.channels[node]
        ctype, memory = ("const Packet", "peer_buffer") if channel.peer_buffer else ("u64", "channels")
        copy = self._copy("PEER_BUFFER_WORDS" if channel.peer_buffer else "CHANNEL_WORDS")
        return self._pointer("channel", node, ctype, channel.offset, lambda at: total(f"b.launch.{memory}", at, copy))

    def packets(self, node: Node) -> Expression:
        """The first word of an exchange, in every rank's peer buffer."""
        first = self.address(f"{self._name(node)} packets", self.schedule.channels[node].offset)
        return total(first, self._copy("PEER_BUFFER_WORDS"))

    def state(self, node: Node, offset: int) -> str:
        return self._in("b.launch.state", "copies", node, "float", offset)

    def table(self, node: Node) -> str:
        offset, stored = self.schedule.tables[node.op_as(ops.Weight).weight]
        return self._in("b.launch.tables", "table", node, f"const {stored}", offset)


class TokenSymbols(Symbols):
    """Those of one token of a wide step. The parts of its phase share a row of addresses."""

    def __init__(self, schedule: Schedule, phase: Phase, tables: Tables, addresses: Addresses, rows: int) -> None:
        super().__init__(schedule, phase, tables, addresses)
        self._rows = rows

    def _copy(self, stride: str) -> Expression:
        return Binary("token", "*", stride)

    def local(self, key: Key, ctype: str = "float") -> str:
        if key != "products" or not self._rows:
            return super().local(key, ctype)
        own, offset = Binary("member", "*", self._rows), self.phase.locals[key].offset
        return self._pointer("local", key, ctype, offset, lambda at: total(call("b.local<float>", at), own))
