"""Rounds a matrix to fewer bits, for `--quantize`. It needs no calibration text."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kogc.formats.codes import Bytes, packed
from kogc.formats.format import Floats, Scaled
from kogc.formats.whole import WithZero

ROUNDED_TO = {"int8": "zp8_g128", "int4": "q4_0", "fp8": "fp8_g128"}
_VALUES_AT_ONCE = 1 << 17  # so that the steps stay in the cache
_LARGEST_FP8, _LEAST = 448, np.float32(1e-30)


def rounded(matrix: NDArray[Any], facts: Scaled) -> tuple[Bytes, NDArray[Any]]:
    """Codes and scales. The columns are whole quarters."""
    (rows, columns), group = matrix.shape, facts.block[1]
    codes = np.empty((rows, facts.code_bytes(columns)), np.uint8)
    scales = np.empty((rows, -(-columns // group)), facts.scale_dtype)
    method = _fp8 if facts.kind == "fp8" else _with_zero if isinstance(facts, WithZero) else _centred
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
    most, low, high = (
        2**facts.bits - 1,
        groups.min(1, keepdims=True, initial=0),
        groups.max(1, keepdims=True, initial=0),
    )
    factors = np.maximum(high - low, _LEAST) / most
    zeros = np.rint(-low / factors)
    numbers = np.clip(np.rint(groups / factors) + zeros, 0, most).astype(np.uint8)
    return numbers, WithZero.scales_of(factors, zeros.astype(np.uint8))


def _centred(groups: Floats, facts: Scaled) -> tuple[Bytes, NDArray[Any]]:
    raise NotImplementedError
