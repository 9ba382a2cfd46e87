"""The formats in which weights may be stored.

A quantised format is a module here, and a header of the same name in templates/formats/ that decodes it on each device.
"""

from __future__ import annotations

from kogc.formats.format import Format, Plain, Scaled
from kogc.formats.fp8 import FP8
from kogc.formats.int4 import INT4
from kogc.formats.mxfp4 import MXFP4
from kogc.formats.plain import BF16, F16, F32

PLAIN: dict[str, Plain] = {each.name: each for each in (BF16, F16, F32)}
SCALED: dict[str, Scaled] = {each.name: each for each in (FP8, MXFP4, INT4)}
FORMATS: dict[str, Format] = {**PLAIN, **SCALED}
