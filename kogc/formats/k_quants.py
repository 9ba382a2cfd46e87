"""GGUF's whole numbers with two levels of scales. Each of its blocks of 256 columns is two here."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogc.formats.codes import Bytes, Codes
from kogc.formats.format import ByVendor, Floats
from kogc.formats.whole import Whole, WithMinimum


class WithFineMinimum(WithMinimum):
    """A quarter's two fine scales multiply the factor, and the offset, which is stored without its minus sign."""

    fine_bytes, fine_noise = 2, (0, 1)

    def factors(self, scales: NDArray[Any], fine: Bytes) -> Floats:
        return super().factors(scales, fine) * fine[..., :1]

    def offsets(self, scales: NDArray[Any], fine: Bytes) -> Floats:
        return -super().offsets(scales, fine) * fine[..., 1:]

    def random_scales(self, factors: Floats) -> NDArray[Any]:
        return np.asarray(super().random_scales(factors) ^ 1 << 31)


class WithFineFactors(Whole):
    """Each 16 columns have a signed byte."""

    fine_bytes, fine_noise = 2, (0, 1)

    def factors(self, scales: NDArray[Any], fine: Bytes) -> Floats:
        return super().factors(scales, fine) * fine.view(np.int8)


FORMATS = [
    WithFineMinimum("q4_k", Codes.whole(4, 0), np.uint32, (1, 128), ByVendor(0.15, 3.82, 6.85)),
    WithFineMinimum("q5_k", Codes.whole(5, 0), np.uint32, (1, 128), ByVendor(0.16, 4.31, 6.83)),
    WithFineFactors("q6_k", Codes.whole(6, 32), np.float16, (1, 128), ByVendor(0.15, 3.78, 6.15)),
]
