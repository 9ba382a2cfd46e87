"""Whether a stored tensor holds only numbers. It compares bits as integers, so it runs at the speed of memory."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

_CHUNK_BYTES = 1 << 19  # so that the second pass over a chunk finds it in the cache


def all_finite(array: NDArray[Any], may_mask: bool = False) -> bool:
    """With `may_mask`, minus infinity passes too: in a bias or a sink, it rules something out."""
    infinity = np.array(np.inf, array.dtype).view(f"i{array.itemsize}")
    return all_below(array, int(infinity), int(infinity) + may_mask)


def all_below(array: NDArray[Any], positive: int, negative: int) -> bool:
    """The largest positive float is the largest as a signed integer, and the largest negative one as an unsigned."""
    flat, size = array.reshape(-1), array.itemsize
    chunks = (flat[start : start + _CHUNK_BYTES // size] for start in range(0, flat.size, _CHUNK_BYTES // size))
    negative += 1 << 8 * size - 1
    return all(each.view(f"i{size}").max() < positive and each.view(f"u{size}").max() < negative for each in chunks)
