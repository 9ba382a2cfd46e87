"""Whether a stored tensor holds only numbers. It compares bits as integers, so it runs at the speed of memory."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogc.checkpoint import Tensor
from kogc.checkpoint.quantised import Quantised

_FP8_NAN, _E8M0_NAN = 0x7F, 0xFF
_CHUNK_BYTES = 1 << 19  # so that the second pass over a chunk finds it in the cache


def is_finite(tensor: Tensor, may_mask: bool = False) -> bool:
    """With `may_mask`, minus infinity passes too: in a bias or a sink, it rules something out."""
    if not isinstance(tensor, Quantised):
        infinity = np.array(np.inf, tensor.dtype).view(f"i{tensor.itemsize}")
        return _below(tensor, int(infinity), int(infinity) + may_mask)
    if tensor.format == "mxfp4":
        return bool(tensor.scales.max() < _E8M0_NAN)
    return is_finite(tensor.scales) and (tensor.format != "fp8" or _below(tensor.codes, _FP8_NAN, _FP8_NAN))


def _below(array: NDArray[Any], positive: int, negative: int) -> bool:
    """The largest positive float is the largest as a signed integer, and the largest negative one as an unsigned."""
    flat, size = array.reshape(-1), array.itemsize
    chunks = (flat[start : start + _CHUNK_BYTES // size] for start in range(0, flat.size, _CHUNK_BYTES // size))
    negative += 1 << 8 * size - 1
    return all(each.view(f"i{size}").max() < positive and each.view(f"u{size}").max() < negative for each in chunks)
