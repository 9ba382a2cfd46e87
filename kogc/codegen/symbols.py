"""Names, addresses and tables of the emitted file. All text from outside reaches the source through here."""

from __future__ import annotations

import contextlib
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kogc.ir import ops
from kogc.ir.graph import DType, Node
from kogc.ir.phases import SPILLED, Deal, Key, Local, Phase
from kogc.ir.schedule import Schedule

C_TYPES = {"int": "int", "long": "i64", "wide": "double", "float": "float"}


def comment(text: str) -> str:
    """Text that cannot leave a `//` comment: printable ASCII, with no backslash or trigraph to continue the line."""
    return re.sub(r"[^ -\[\]-~]", "_", text).replace("??/", "?? /")[:110].rstrip()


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


class DealTable(NamedTuple):
    first: list[int]
    row_sets: int
    tasks: list[tuple[object, ...]]


class Tables:
    """The file's constant tables, each made once."""

    def __init__(self, blocks: int) -> None:
        self._blocks = blocks
        self._names: dict[object, str] = {}
        self.constants: list[tuple[str, list[str]]] = []
        self.deals: list[tuple[str, DealTable]] = []

    def constant(self, values: tuple[float, ...], exact: bool = False) -> str:
        if (values, exact) not in self._names:
            name = self._names[values, exact] = f"CONSTANT_{len(self.constants)}"
            special = {"inf": "__builtin_huge_val()", "-inf": "-__builtin_huge_val()", "nan": '__builtin_nan("")'}
            self.constants.append((name, [special.get(repr(v), repr(v if exact else _steady(v))) for v in values]))
        return self._names[values, exact]

    def deal(self, deal: Deal) -> str:
        if deal not in self._names:
            self._names[deal] = f"DEAL_{len(self.deals)}"
            first = np.searchsorted([task.block for task in deal.tasks], np.arange(self._blocks + 1)).tolist()
            tasks: list[tuple[object, ...]] = [
                (task.item, task.rows) if task.rows else (task.item,) for task in deal.tasks
            ]
            self.deals.append((self._names[deal], DealTable(first, max(len(deal.bounds), 1), tasks)))
        return self._names[deal]


class Symbols:
    """One phase's variables. Whatever differs from layer to layer is read from the phase's row of addresses."""

    def __init__(self, schedule: Schedule, phase: Phase, tables: Tables) -> None:
        self.schedule, self.phase, self.tables = schedule, phase, tables
        self.declarations: list[str] = []
        self.addresses: list[int] = []
        self.registers: dict[Node, str] = {}
        self._pointers: dict[tuple[str, object], str] = {}
        self._counts: Counter[str] = Counter()

    def fresh(self, hint: Key) -> str:
        """A lower-case name ending in a number, which no keyword, macro or name of the runtime does."""
        text = hint if isinstance(hint, str) else self.schedule.graph.name(hint)
        base = re.sub(r"^[0-9_]+|^phase", "", re.sub(r"[^a-z0-9]+", "_", text.lower()))[:40].strip("_") or "value"
        self._counts[base] += 1
        return f"{base}_{self._counts[base] - 1}"

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """Code written inside leaves no trace."""
        saved, count = (self.declarations.copy(), self._pointers.copy(), self._counts.copy()), len(self.addresses)
        yield
        self.declarations, self._pointers, self._counts = saved
        del self.addresses[count:]

    def address(self, value: int) -> str:
        self.addresses.append(value)
        return f"address[{len(self.addresses) - 1}]"

    def _pointer(self, kind: str, key: Key, ctype: str, form: str, offset: int) -> str:
        if (kind, key) not in self._pointers:
            hint = (
                key if isinstance(key, str) or kind in ("local", "table") else f"{self.schedule.graph.name(key)}_{kind}"
            )
            name = self._pointers[kind, key] = self.fresh(hint)
            self.declarations.append(
                f"{ctype}* {name} = {form.format(offset if kind == 'local' else self.address(offset))};"
            )
        return self._pointers[kind, key]

    def _copy(self, stride: str) -> str:
        """What is added to an address of which each token has a copy."""
        return ""

    def _buffer(self, kind: str, key: Key, ctype: str, local: Local, copy: str = "") -> str:
        if not local.is_spilled:
            return self._pointer(kind, key, ctype, f"b.local<{ctype}>({{}}{copy})", local.offset)
        spill = self.schedule.spill
        form = f"({ctype}*)(b.launch.state + {{}} + i64(b.index) * {spill.stride})"
        return self._pointer(f"{kind}_spilled", key, ctype, form, spill.offset + local.offset - SPILLED)

    def local(self, key: Key, ctype: str = "float") -> str:
        return self._buffer("local", key, ctype, self.phase.locals[key])

    def kept(self, node: Node) -> str:
        return self._buffer("kept", node, C_TYPES[node.dtype], self.schedule.kept[node], self._copy("KEPT_BYTES"))

    def mail(self, node: Node) -> str:
        box = self.schedule.mailboxes[node]
        ctype, memory = ("const Packet", "inbox") if box.inbox else ("u64", "mail")
        form = f"b.launch.{memory} + {{}}{self._copy(f'{memory.upper()}_WORDS')}"
        return self._pointer("mail", node, ctype, form, box.offset)

    def packets(self, node: Node) -> str:
        """The first word of an exchange, in every rank's inbox."""
        return self.address(self.schedule.mailboxes[node].offset) + self._copy("INBOX_WORDS")

    def state(self, node: Node, offset: int) -> str:
        return self._pointer("copies", node, "float", "(float*)(b.launch.state + {})", offset)

    def table(self, node: Node) -> str:
        offset, stored = self.schedule.tables[node.op_as(ops.Weight).weight]
        return self._pointer("table", node, f"const {stored}", f"(const {stored}*)(b.launch.tables + {{}})", offset)


class TokenSymbols(Symbols):
    """Those of one token of a wide step. The parts of its phase share a row of addresses."""

    def __init__(self, schedule: Schedule, phase: Phase, tables: Tables, addresses: list[int], rows: int) -> None:
        super().__init__(schedule, phase, tables)
        self.addresses, self._rows = addresses, rows

    def _copy(self, stride: str) -> str:
        return f" + token * {stride}"

    def local(self, key: Key, ctype: str = "float") -> str:
        if key != "products" or not self._rows:
            return super().local(key, ctype)
        form = f"b.local<float>({{}}) + member * {self._rows}"
        return self._pointer("local", key, ctype, form, self.phase.locals[key].offset)
