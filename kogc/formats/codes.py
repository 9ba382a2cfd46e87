"""A quantised matrix's codes, which are kept in *quarters* of 32 columns.

Codes of 8 bits are bytes. Of shorter ones, the low four bits come first, two to a byte, with the even column in the low
half. Any further bits follow, a word for each, where `high_bit` in templates/layout.h finds them.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
QUARTER = 32
LOW_BYTES = QUARTER // 2


class Codes(NamedTuple):
    bits: int
    values: NDArray[np.float32]

    @staticmethod
    def whole(bits: int, zero: int) -> Codes:
        return Codes(bits, np.arange(-zero, 2**bits - zero, dtype=np.float32))


def packed(numbers: Bytes, bits: int) -> Bytes:
    """From [..., column] to [..., quarter, byte]."""
    numbers = np.ascontiguousarray(numbers).reshape(*numbers.shape[:-1], -1, QUARTER)
    if bits == 8:
        return numbers
    pairs = numbers.view("<u2")
    planes = [(pairs & 0x0F | pairs >> 4 & 0xF0).astype(np.uint8)]
    high = [pairs >> 4 & 0x01 | pairs >> 8 & 0x10] if bits == 5 else [pairs >> 4 & 3, pairs >> 12] if bits == 6 else []
    for fields in high:
        words = fields.astype(np.uint8).view("<u4")
        word = words[..., 0] | words[..., 1] << bits - 4 | (words[..., 2] | words[..., 3] << bits - 4) << 2 * (bits - 4)
        planes.append(word[..., None].view(np.uint8))
    return np.concatenate(planes, axis=-1) if high else planes[0]


def unpacked(quarters: Bytes, bits: int) -> Bytes:
    """From [..., quarter, byte] to [..., quarter, column]."""
    if bits == 8:
        return quarters
    pairs = quarters[..., :LOW_BYTES].astype("<u2")
    pairs = (pairs | pairs << 4) & 0x0F0F
    if high := bits - 4:
        shifts = np.arange(0, 4 * high, high, dtype=np.uint8)[:, None]
        for odd in (0, 1):
            word = quarters[..., None, LOW_BYTES + 4 * odd * (high - 1) :][..., :4]
            fields = word >> shifts + 4 * odd * (2 - high) & 2**high - 1
            pairs |= fields.reshape(pairs.shape).astype("<u2") << 4 + 8 * odd
    return np.asarray(pairs).view(np.uint8)
