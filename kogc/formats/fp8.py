"""E4M3 codes, with an fp32 scale."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kogc.formats.codes import Bytes, Codes
from kogc.formats.finite import all_below, all_finite
from kogc.formats.format import ByVendor, Scaled

E4M3 = Codes(8, np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32))
NAN = 0x7F


class Fp8(Scaled):
    typical_code, blank_is_zero = 1, True

    def is_finite(self, codes: Bytes, scales: NDArray[Any]) -> bool:
        return all_finite(scales) and all_below(codes, NAN, NAN)

    def random_codes(self, noise: Bytes) -> Bytes:
        noise &= 0xBF  # below 2, and never NaN
        noise[noise & 0x78 == 0] &= 0x80  # subnormals are rare in real weights, and slow Intel's processors down
        return noise


FORMATS = [
    Fp8("fp8", E4M3, np.float32, block, ByVendor(cpu=0.15, nvidia=1.31, amd=2.15), ending)
    for block, ending in (((128, 128), ""), ((1, 128), "_g128"), ((1, 32), "_g32"))
]
