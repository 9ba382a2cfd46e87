"""Rounds a matrix to fewer bits, for `--quantize`. It needs no calibration text."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kogc.formats.codes import Bytes, packed
from kogc.formats.format import Floats, Scaled
from kogc.formats.whole import WithZero

# The formats of most matrices, and of the head, whose errors reach the logits directly.
ROUNDED_TO = {"int8": ("zp8_g128", "zp8_g128"), "int4": ("zp4_g64", "zp8_g128"), "fp8": ("fp8_g128", "fp8_g128")}
_CLIPPED = 0, 0.8, 1.6  # steps by which a 4-bit group's range may be cut
_VALUES_AT_ONCE = 1 << 17  # so that the steps stay in the cache
_LARGEST_FP8, _LEAST = 448, np.float32(1e-30)


def rounded(matrix: NDArray[Any], facts: Scaled) -> tuple[Bytes, NDArray[Any]]:
    """Codes and scales. The columns are whole quarters."""
    (rows, columns), group = matrix.shape, facts.block[1]
    codes = np.empty((rows, facts.code_bytes(columns)), np.uint8)
    scales = np.empty((rows, -(-columns // group)), facts.scale_dtype)
    method = _with_zero if isinstance(facts, WithZero) else _fp8
    for start in range(0, rows, each := max(_VALUES_AT_ONCE // columns, 1)):
        values = np.zeros((len(own := matrix[start : start + each]), scales.shape[1] * group), np.float32)
        values[:, :columns] = own
        numbers, found = method(values.reshape(-1, group), facts)
        codes[start : start + each] = packed(numbers.reshape(len(own), -1)[:, :columns], facts.bits).reshape(
            len(own), -1
        )
        scales[start : start + each] = found.reshape(len(own), -1)
    return codes, scales


def _fp8(groups: Floats, facts: Scaled) -> tuple[Bytes, NDArray[Any]]:
    factors = np.maximum(np.abs(groups).max(1, keepdims=True), _LEAST) / _LARGEST_FP8
    return (groups / factors).astype(ml_dtypes.float8_e4m3fn).view(np.uint8), factors


def _with_zero(groups: Floats, facts: Scaled) -> tuple[Bytes, NDArray[Any]]:
    """It tries a few ranges, fits each one's factor by least squares, and keeps that with the least error."""
    columns = np.ascontiguousarray(groups.T)  # NumPy is quicker along the longer axis
    most, low, high = 2**facts.bits - 1, columns.min(0, initial=0), columns.max(0, initial=0)
    best = None
    for clipped in _CLIPPED if facts.bits == 4 else _CLIPPED[:1]:
        step = np.maximum(high - low, _LEAST) / np.float32(most + clipped)
        zeros = np.clip(np.rint(-low / step - clipped / 2), 0, most)
        numbers = columns * (1 / step)
        np.maximum(np.minimum(np.rint(numbers, out=numbers), most - zeros, out=numbers), -zeros, out=numbers)
        along = np.einsum("ij,ij->j", numbers, columns)
        factors = along / np.maximum(np.einsum("ij,ij->j", numbers, numbers), 1)
        found = along * factors, step, zeros, factors
        best = tuple(np.where(found[0] > best[0], *pair) for pair in zip(found, best, strict=True)) if best else found
    assert best
    _, step, zeros, factors = (each[:, None] for each in best)
    numbers = np.clip(np.rint(groups * (1 / step)) + zeros, 0, most).astype(np.uint8)
    return numbers, WithZero.scales_of(factors, zeros.astype(np.uint8))
