"""Whole numbers, with one level of scales. Those whose names start with q are GGUF's."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kogc.formats.codes import Bytes, Codes
from kogc.formats.finite import all_finite
from kogc.formats.format import ByVendor, Floats, Scaled

GROUPS = 128, 64, 32


class Whole(Scaled):
    @property
    def typical_code(self) -> float:  # type: ignore[override]
        return float(2**self.bits / 4)


class WithMinimum(Whole):
    """A scale is two halves: the factor, and then the offset."""

    def factors(self, scales: NDArray[Any], fine: Bytes) -> Floats:
        return np.ascontiguousarray(scales).view(np.float16)[..., :1].astype(np.float32)

    def offsets(self, scales: NDArray[Any], fine: Bytes) -> Floats:
        return np.ascontiguousarray(scales).view(np.float16)[..., 1:].astype(np.float32)

    def is_finite(self, codes: Bytes, scales: NDArray[Any]) -> bool:
        return all_finite(scales.view(np.float16))

    def random_scales(self, factors: Floats) -> NDArray[Any]:
        return np.stack([factors, factors * (0.5 - 2**self.bits / 2)], axis=-1).astype(np.float16).view("<u4")[..., 0]


class WithZero(Whole):
    """A scale is an fp32 factor whose last byte gives way to the zero point. Any 16-bit factor is exact in it."""

    @staticmethod
    def scales_of(factors: Floats, zeros: Bytes | int) -> NDArray[np.uint32]:
        bits = factors.view(np.uint32)
        return np.asarray(np.where(np.isfinite(factors), bits + 0x80, bits) & 0xFFFFFF00 | zeros, np.uint32)

    def factors(self, scales: NDArray[Any], fine: Bytes) -> Floats:
        return np.asarray(scales & 0xFFFFFF00).view(np.float32)

    def offsets(self, scales: NDArray[Any], fine: Bytes) -> Floats:
        return np.asarray(-self.factors(scales, fine) * (scales & 0xFF).astype(np.float32))

    def is_finite(self, codes: Bytes, scales: NDArray[Any]) -> bool:
        return all_finite(scales.view(np.float32))

    def random_scales(self, factors: Floats) -> NDArray[Any]:
        return self.scales_of(factors, 2 ** (self.bits - 1))


FORMATS = [
    Whole("int4", Codes.whole(4, 8), ml_dtypes.bfloat16, (1, 32), ByVendor(0.14, 3.46, 3.89)),
    Whole("q4_0", Codes.whole(4, 8), np.float16, (1, 32), ByVendor(0.14, 3.27, 4.95)),
    Whole("q5_0", Codes.whole(5, 16), np.float16, (1, 32), ByVendor(0.15, 3.86, 5.28)),
    Whole("q8_0", Codes.whole(8, 128), np.float16, (1, 32), ByVendor(0.08, 1.69, 2.61)),
    WithMinimum("q4_1", Codes.whole(4, 0), np.uint32, (1, 32), ByVendor(0.16, 3.17, 5.08)),
    WithMinimum("q5_1", Codes.whole(5, 0), np.uint32, (1, 32), ByVendor(0.17, 3.73, 5.38)),
    *(WithZero("zp4", Codes.whole(4, 0), np.uint32, (1, n), ByVendor(0.15, 3.83, 6.62), f"_g{n}") for n in GROUPS),
    *(WithZero("zp8", Codes.whole(8, 0), np.uint32, (1, n), ByVendor(0.09, 1.93, 3.4), f"_g{n}") for n in GROUPS),
]
