"""The formats in which kernels read weights. Each of the many that checkpoints have becomes one of these at load.

A family of quantised formats is a module here, and a header of the same name in templates/formats/.
"""

from __future__ import annotations

from kogc.formats import fp4, fp8, k_quants, whole
from kogc.formats.format import Format, Plain, Scaled
from kogc.formats.plain import BF16, F16, F32

PLAIN: dict[str, Plain] = {each.name: each for each in (BF16, F16, F32)}
SCALED: dict[str, Scaled] = {each.name: each for family in (fp8, fp4, whole, k_quants) for each in family.FORMATS}
FORMATS: dict[str, Format] = {**PLAIN, **SCALED}
