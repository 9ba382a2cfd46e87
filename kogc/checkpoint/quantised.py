"""Quantised matrices as stored."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogc.formats import SCALED


@dataclass(frozen=True)
class Quantised:
    format: str
    codes: NDArray[np.uint8]  # [row, byte]
    scales: NDArray[Any]  # [row, block of columns], repeated where rows share one

    @staticmethod
    def stacked(parts: Sequence[Quantised]) -> Quantised:
        codes, scales = (np.concatenate([getattr(part, name) for part in parts]) for name in ("codes", "scales"))
        return Quantised(parts[0].format, codes, scales)

    def values(self) -> NDArray[np.float32]:
        facts = SCALED[self.format]
        table = facts.code_values
        if facts.bits == 4:
            table = np.stack([np.tile(table, 16), table.repeat(16)], axis=1)
        values: NDArray[np.float32] = table.take(self.codes, axis=0).reshape(len(self.codes), -1)
        with np.errstate(all="ignore"):
            values *= facts.scale_values(self.scales).repeat(facts.block[1], axis=1)[:, : values.shape[1]]
        return values
