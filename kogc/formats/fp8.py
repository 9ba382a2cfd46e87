"""E4M3 codes, with a scale for each block of 128 x 128."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kogc.formats.finite import all_below, all_finite
from kogc.formats.format import Bytes, ByVendor, Naming, Scaled

_NAN = 0x7F
_SCALE_TYPES = "f32", "bf16", "f16", "f8_e8m0"


class Fp8(Scaled):
    name, title = "fp8", "E4M3 FP8 with scales for 128 x 128 blocks"
    bits, block, scale_bytes, scale_dtype = 8, (128, 128), 4, np.float32
    instructions = ByVendor(cpu=0.3, nvidia=1.31, amd=2.15)  # the GPUs' are counted
    code_values, typical_code = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32), 1
    namings = (
        Naming(".weight", ("f8_e4m3",), ".weight_scale_inv", _SCALE_TYPES),
        Naming(".weight", ("f8_e4m3",), ".scale", _SCALE_TYPES),
    )
    stacked_scales = "_scale_inv"

    def is_meant_by(self, config: dict[str, Any]) -> bool:
        found = config.get("quant_method"), config.get("weight_block_size"), config.get("fmt", "e4m3")
        return found == ("fp8", list(self.block), "e4m3")

    def is_finite(self, codes: Bytes, scales: NDArray[Any]) -> bool:
        return all_finite(scales) and all_below(codes, _NAN, _NAN)

    def random(self, noise: Bytes, exponents: NDArray[Any]) -> tuple[Bytes, NDArray[Any]]:
        noise &= 0xBF  # below 2, and never NaN
        return super().random(noise, exponents)


FP8 = Fp8()
