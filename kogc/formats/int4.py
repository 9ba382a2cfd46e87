"""Whole numbers from -8 to 7, with a bf16 scale for each 32 columns, as compressed-tensors packs them."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kogc.formats.finite import all_finite
from kogc.formats.format import Bytes, ByVendor, Naming, Scaled

_SCHEME = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}


class Int4(Scaled):
    name, title = "int4", "symmetric INT4 with BF16 scales for groups of 32"
    bits, block, scale_bytes, scale_dtype = 4, (1, 32), 2, ml_dtypes.bfloat16
    instructions = ByVendor(cpu=0.18, nvidia=3.46, amd=3.89)  # the GPUs' are counted
    code_values, typical_code = np.arange(-8, 8, dtype=np.float32), 4
    namings = (Naming(".weight_packed", ("i32",), ".weight_scale", ("bf16",), per_element=8),)

    def is_meant_by(self, config: dict[str, Any]) -> bool:
        if (config.get("quant_method"), config.get("format")) != ("compressed-tensors", "pack-quantized"):
            return False
        groups = config.get("config_groups")
        listed = groups.values() if isinstance(groups, dict) else ()
        schemes = [group.get("weights") for group in listed if isinstance(group, dict)]
        return bool(schemes) and all(isinstance(each, dict) and _SCHEME.items() <= each.items() for each in schemes)

    def is_finite(self, codes: Bytes, scales: NDArray[Any]) -> bool:
        return all_finite(scales)


INT4 = Int4()
