"""Quantised matrices as stored, and what their codes mean."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kogc.weights import FORMATS

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_CODES = {
    "fp8": np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32),
    "mxfp4": np.concatenate([_E2M1, -_E2M1]),
    "int4": np.arange(-8, 8, dtype=np.float32),
}
SCALE_TYPES: dict[str, Any] = {"fp8": np.float32, "mxfp4": np.uint8, "int4": ml_dtypes.bfloat16}


@dataclass(frozen=True)
class Quantised:
    """Where a byte holds two codes, the low half is the even column."""

    format: str
    codes: NDArray[np.uint8]  # [row, byte]
    scales: NDArray[Any]  # [row, block of columns], repeated where rows share one

    @staticmethod
    def stacked(parts: Sequence[Quantised]) -> Quantised:
        codes, scales = (np.concatenate([getattr(part, name) for part in parts]) for name in ("codes", "scales"))
        return Quantised(parts[0].format, codes, scales)

    def values(self) -> NDArray[np.float32]:
        table, facts = _CODES[self.format], FORMATS[self.format]
        if facts.bits == 4:
            table = np.stack([np.tile(table, 16), table.repeat(16)], axis=1)
        values: NDArray[np.float32] = table.take(self.codes, axis=0).reshape(len(self.codes), -1)
        scales = self.scales.view(ml_dtypes.float8_e8m0fnu) if self.format == "mxfp4" else self.scales
        with np.errstate(all="ignore"):
            values *= scales.astype(np.float32).repeat(facts.block[1], axis=1)[:, : values.shape[1]]
        return values
