"""Reads the structs and constants that a device header shares with the host, so that each is written only there."""

from __future__ import annotations

import ctypes
import re
from typing import Any

from kogc.base.files import DATA

_TYPES = {
    "int": ctypes.c_int32,
    "u32": ctypes.c_uint32,
    "i64": ctypes.c_int64,
    "u64": ctypes.c_uint64,
    "float": ctypes.c_float,
}
_MEMBERS = re.compile(r"^  (?:const )?(\w+)(\*?) ([\w\[\], ]+);", re.MULTILINE)


class Declarations:
    def __init__(self, header: str) -> None:
        self._text = re.sub(r"//.*", "", (DATA / header).read_text(encoding="utf-8"))

    def fields(self, struct: str) -> list[tuple[str, Any]]:
        """For ctypes. A pointer is a whole number, since it may be a device's."""
        found: list[tuple[str, Any]] = []
        for name, star, members in _MEMBERS.findall(self._one(rf"(?ms)^struct {struct} \{{(.*?)^\}};")):
            kind: Any = ctypes.c_uint64 if star else _TYPES[name]
            for member, length in re.findall(r"(\w+)(?:\[(\d+)\])?", members):
                found.append((member, kind * int(length) if length else kind))
        return found

    def constant(self, name: str) -> int:
        return int(self._one(rf"\b{name} = (\w+)[,; ]"), 0)

    def enumerators(self, name: str) -> list[str]:
        return re.findall(r"\w+", self._one(rf"enum class {name} \{{([^}}]*)\}}"))

    def _one(self, pattern: str) -> str:
        (found,) = re.findall(pattern, self._text)
        return str(found)
