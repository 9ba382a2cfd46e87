"""A quantised matrix in one of the kernels' formats, before it is cut into tiles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogc.formats import SCALED
from kogc.formats.codes import QUARTER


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
        return SCALED[self.format].values(self.codes, self.scales)

    def as_table(self) -> NDArray[np.uint8]:
        """Each quarter, and then its scale."""
        facts = SCALED[self.format]
        quarters = self.codes.reshape(len(self.codes), -1, facts.code_bytes(QUARTER))
        scales = self.scales.repeat(facts.block[1] // QUARTER, axis=1)[:, : quarters.shape[1], None]
        return np.concatenate([quarters, scales.view(np.uint8)], axis=2).reshape(-1)
