"""How a publisher quantised a matrix, whichever tool wrote it, and the format that holds that."""

from __future__ import annotations

from typing import Literal, NamedTuple

ALL = 0  # of a block's rows or columns


class Unsupported(Exception):
    """Its text names the scheme, or says what is inconsistent."""


class Scheme(NamedTuple):
    codes: Literal["fp8", "mxfp4", "nvfp4", "int4", "int8"]
    block: tuple[int, int]  # the rows and columns that share a scale
    is_symmetric: bool = True
    stores_zeros: bool = False  # even if it is symmetric
    zeros_lack_one: bool = False
    is_reordered: bool = False  # each group's columns are scattered

    def format(self, scale_type: str = "bf16") -> str:
        rows, columns = self.block
        if self.codes in ("mxfp4", "nvfp4"):
            if self.block != (1, 32 if self.codes == "mxfp4" else 16):
                raise Unsupported(f"FP4 with blocks of {rows} x {columns}")
            return self.codes
        if columns % 32:
            raise Unsupported(f"{self.codes.upper()} with groups of {columns} columns, which is no multiple of 32")
        if self.codes == "fp8":
            return "fp8_g32" if columns % 128 else "fp8_g128" if rows % 128 else "fp8"
        group = next(each for each in (128, 64, 32) if columns % each == 0)
        centred = {("int4", "bf16"): "int4", ("int4", "f16"): "q4_0", ("int8", "f16"): "q8_0"}
        if group == 32 and self.is_symmetric and not self.stores_zeros and (self.codes, scale_type) in centred:
            return centred[self.codes, scale_type]
        return f"zp{self.codes[-1]}_g{group}"
