"""Floats of 16 and 32 bits."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from kogc.formats.format import ByVendor, Plain


class Bf16(Plain):
    name, bits, dtype = "bf16", 16, ml_dtypes.bfloat16
    instructions = ByVendor(cpu=0.06, nvidia=0.28, amd=0.75)  # the GPUs' are counted


class Fp16(Bf16):
    name, dtype = "f16", np.float16

    @property
    def cost_key(self) -> str:
        return BF16.cost_key


class Fp32(Plain):
    name, bits, dtype = "f32", 32, np.float32
    instructions = ByVendor(cpu=0.04, nvidia=0.6, amd=0.6)  # estimated


BF16, F16, F32 = Bf16(), Fp16(), Fp32()
