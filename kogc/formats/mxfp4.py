"""E2M1 codes, with a power of two (E8M0) for each 32 columns."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kogc.formats.format import Bytes, ByVendor, Naming, Scaled

_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_NAN_SCALE = 0xFF


class Mxfp4(Scaled):
    name, title = "mxfp4", "MXFP4"
    bits, block, scale_bytes, scale_dtype = 4, (1, 32), 1, np.uint8
    instructions = ByVendor(cpu=0.18, nvidia=3.9, amd=4.59)  # the GPUs' are counted
    code_values, typical_code = np.concatenate([_MAGNITUDES, -_MAGNITUDES]), 3
    namings = (
        Naming(".weight", ("i8", "u8"), ".scale", ("u8", "f8_e8m0"), per_element=2),
        Naming("_blocks", ("u8",), "_scales", ("u8", "f8_e8m0"), per_element=2, in_blocks=True),
    )

    def is_meant_by(self, config: dict[str, Any]) -> bool:
        return config.get("quant_method") == "mxfp4"

    def is_finite(self, codes: Bytes, scales: NDArray[Any]) -> bool:
        return bool(scales.max() < _NAN_SCALE)

    def scales_from(self, stored: NDArray[Any]) -> NDArray[Any]:
        return stored.view(np.uint8)

    def scale_values(self, scales: NDArray[Any]) -> NDArray[np.float32]:
        return super().scale_values(scales.view(ml_dtypes.float8_e8m0fnu))

    def random(self, noise: Bytes, exponents: NDArray[Any]) -> tuple[Bytes, NDArray[Any]]:
        return noise, exponents


MXFP4 = Mxfp4()
