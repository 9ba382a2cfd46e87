"""The recipe in a manifest of format 1, which kogc 0.1.0 wrote. It works on plain JSON, so no live class binds it."""

from __future__ import annotations

import hashlib
import json
from itertools import takewhile
from typing import Any

# Format 1 does not say which of its texts and values were shipped, so these are the hashes of those that were.
_SPECS = {
    "6004fb5289b0", "2784e706a3ab", "c55c5d6b553b", "53da601a574f", "015905242443", "54e7c642b269", "4ce6fc91b6d4",
    "095cb0c58f0f", "49ed358b1b8a", "cb8689c475af", "c5d92d1a9e08", "81dccb11bd3a", "7004de1f4027", "3e4b8a4cb526",
    "20fc2aff9873", "d84b278e57f8", "95e175fcab40", "b0f9dffca5f6", "0f8b92e81ac0", "756f9701ab8e", "8d81497451cb",
    "1e55d5510eac", "8fe51685634e", "87ec5d51cf7a", "9c73960f39de", "e1590e0d5db7",
}  # fmt: skip
_TARGETS = {"0e5016074813", "42adb87abd1f", "eb49ae7e8d65", "23c65135f1ff", "ca719732f0e3", "f1724010d6fc"}
_FORMATS = ("bf16", "f16", "f32", "fp8", "mxfp4", "int4")
# Format 1 says only how a tensor was packed. In f32 that is its own format if it is a look-up table, and else unknown.
PACKED_AS_F32 = "f32 if looked up"


def as_format_2(data: dict[str, Any]) -> dict[str, Any]:
    kept = ("spec", "config", "checkpoint", "tp", "context", "source", "binary", "files")
    return {name: data[name] for name in kept} | {
        "format": 2,
        "kogc": "0.1.0",
        "shipped": len(list(takewhile(lambda source: _hash(source["text"]) in _SPECS, data["spec"]))),
        "revision": None,
        "formats": _formats(data),
        "hardware": _hardware(data["target"]),
    }


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _hardware(target: dict[str, Any]) -> dict[str, Any]:
    values = {key: value for key, value in target.items() if key not in ("blocks", "ranks", "traced")}
    shipped = _hash(json.dumps(values, sort_keys=True)) in _TARGETS
    return {"kogc": 1, "blocks": target["blocks"], **({"extends": target["name"]} if shipped else values)}


def _formats(data: dict[str, Any]) -> dict[str, str]:
    """A tensor may be both a table and a matrix, and then the matrix has the last word."""
    tables = [(table["weight"], table["format"]) for table in data["tables"]]
    pieces = [(piece["weight"], each["layout"]["format"]) for each in data["products"] for piece in each["pieces"]]
    if unknown := [stored for _, stored in tables + pieces if stored not in _FORMATS]:
        raise ValueError(f"unknown format {unknown[0]!r}")
    packed = [(weight, PACKED_AS_F32 if stored == "f32" else stored) for weight, stored in tables] + pieces
    return {name.replace("{}", "0"): stored for weight, stored in packed for name in data["weights"][weight]["tensors"]}
