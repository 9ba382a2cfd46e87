"""Seeded random weights, for timing and checking a model with no download."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kogc.checkpoint import Checkpoint, Tensor
from kogc.checkpoint.quantised import Quantised
from kogc.formats import PLAIN, SCALED
from kogc.weights import Weight

_CHUNK = 1 << 20


class RandomCheckpoint(Checkpoint):
    """Weights that depend only on their names, and keep activations near 1. Plain ones are exact in every format."""

    def __init__(self, stored_as: str = "bf16") -> None:
        self._stored_as = stored_as

    def formats(self) -> dict[str, str]:
        return {}

    def check(self, weights: Sequence[Weight], ignored: Sequence[str]) -> None:
        """Any spec fits."""

    def _tensor(self, weight: Weight, index: int | None) -> Tensor:
        # Each expert has a seed of its own, so that one can be made without the rest.
        if weight.inputs and len(weight.stored) - weight.inputs > 1:
            if index is not None:
                return self._made(weight.member(index), index + 1)
            parts = [self._made(weight.member(i), i + 1) for i in range(weight.stored[0])]
            if isinstance(parts[0], Quantised):
                return Quantised.stacked(parts)  # type: ignore[arg-type]
            return np.concatenate(parts, axis=int(weight.transposed))  # type: ignore[arg-type]
        assert index is None
        return self._made(weight, 0)

    def _made(self, weight: Weight, number: int) -> Tensor:
        random = np.random.SFC64([zlib.crc32(min(weight.tensors).encode(errors="replace")), number])
        size, name = math.prod(weight.stored), weight.format or self._stored_as
        if weight.indices:
            return (random.random_raw(weight.stored) % weight.indices).astype(np.float32)
        if name in SCALED:
            return _quantised(random, name, size // weight.columns, weight.columns)
        levels = np.arange(-127, 129) / 64 - 1 / 128
        if weight.inputs or (len(weight.tensors) > 2 and len(weight.stored) > 1):  # a matrix, or a table tied to one
            levels *= 2.0 ** -round(math.log2(math.prod(weight.stored[-(weight.inputs or 1) :])) / 2)
        elif weight.tensors[0].removesuffix(".weight").endswith("bias"):
            levels /= 128  # a router's, if it were large, would always pick the same experts
        elif len(weight.stored) == 1:
            levels = 1 + np.round(levels * 32) / 128
        table, array = levels.astype(PLAIN[name].dtype), np.empty(size, PLAIN[name].dtype)
        bits, table = array.view(f"u{array.itemsize}"), table.view(f"u{array.itemsize}")
        for start in range(0, size, _CHUNK):
            table.take(_bytes(random, min(_CHUNK, size - start)), out=bits[start : start + _CHUNK], mode="wrap")
        return array.reshape(weight.usual_shape)


def _bytes(random: np.random.BitGenerator, count: int) -> NDArray[np.uint8]:
    return np.asarray(random.random_raw(-(-count // 8))).view(np.uint8)[:count]


def _quantised(random: np.random.BitGenerator, name: str, rows: int, columns: int) -> Quantised:
    facts = SCALED[name]
    codes = _bytes(random, rows * facts.code_bytes(columns)).reshape(rows, -1)
    blocks = -(-rows // facts.block[0]), -(-columns // facts.block[1])
    doubled = (_bytes(random, math.prod(blocks)).reshape(blocks) & 1).repeat(facts.block[0], axis=0)[:rows]
    least = 0.75 * 2.0 ** -round(math.log2(facts.typical_code * math.sqrt(columns)))
    return Quantised(name, facts.random_codes(codes), facts.random_scales(np.float32(least) * (1 + doubled)))
