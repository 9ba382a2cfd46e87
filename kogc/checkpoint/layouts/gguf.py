"""GGUF's blocks. Only their bits move: each value stays what llama.cpp makes of it."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogc.checkpoint.headers import Header
from kogc.checkpoint.quantised import Quantised
from kogc.formats import PLAIN, SCALED
from kogc.formats.codes import QUARTER, Bytes, packed
from kogc.hub.gguf_file import GgufFile

# From [block, byte] to the codes as [block, column], any fine scales as [block, byte], and the bytes of the scale.
Parts = tuple[NDArray[Any], NDArray[Any] | None, Bytes]
_COLUMNS_AT_ONCE = 1 << 19  # so that the steps stay in the cache


def _nibbles(stored: Bytes, run: int) -> NDArray[Any]:
    """So many bytes' low halves, and then their high ones."""
    runs = stored.reshape(len(stored), -1, 1, run)
    return np.concatenate([runs & 15, runs >> 4], axis=2).reshape(len(stored), -1)


def _short(scale: int, bits: int, blocks: Bytes) -> Parts:
    codes = blocks[:, scale:] ^ 0x80 if bits == 8 else _nibbles(blocks[:, -16:], 16)
    if bits == 5:
        codes |= np.unpackbits(blocks[:, scale:-16], axis=1, bitorder="little") << 4
    return codes, None, blocks[:, :scale]


def _with_fine_minimum(bits: int, blocks: Bytes) -> Parts:
    codes, early, late = _nibbles(blocks[:, -128:], QUARTER), blocks[:, 4:12].reshape(-1, 2, 4), blocks[:, 12:16]
    if bits == 5:
        codes |= (blocks[:, None, 16:48] >> np.arange(8, dtype=np.uint8)[:, None] & 1).reshape(codes.shape) << 4
    fine = np.concatenate([early & 63, _nibbles(late, 4).reshape(-1, 2, 4) | early >> 6 << 4], axis=2)
    return codes, fine.swapaxes(1, 2), blocks[:, :4]


def _six_bits(blocks: Bytes) -> Parts:
    high = blocks[:, 128:192].reshape(-1, 2, 1, QUARTER) >> np.arange(0, 8, 2, dtype=np.uint8)[:, None] & 3
    return _nibbles(blocks[:, :128], 64) | high.reshape(len(blocks), -1) << 4, blocks[:, 192:208], blocks[:, 208:]


# Each type's columns in a block.
_TYPES: dict[str, tuple[int, Callable[[Bytes], Parts]]] = {
    "q8_0": (32, partial(_short, 2, 8)),
    "q5_0": (32, partial(_short, 2, 5)),
    "q5_1": (32, partial(_short, 4, 5)),
    "q4_0": (32, partial(_short, 2, 4)),
    "q4_1": (32, partial(_short, 4, 4)),
    "mxfp4": (32, partial(_short, 1, 4)),
    "q4_k": (256, partial(_with_fine_minimum, 4)),
    "q5_k": (256, partial(_with_fine_minimum, 5)),
    "q6_k": (256, _six_bits),
}


def gguf_headers(file: GgufFile) -> dict[str, Header]:
    headers = {}
    for name, (path, kind, shape, span, _) in file.tensors.items():
        stored = Header(name, path, kind, shape, span)
        if kind in _TYPES:
            stored = Header(name, path, kind, shape, span, partial(_read, stored))
        elif kind not in PLAIN:
            known = ", ".join(each.upper() for each in (*PLAIN, *_TYPES))
            stored = Header(name, path, kind, shape, span, problem=f"GGUF's {kind.upper()}; kogc reads {known}")
        headers[name] = stored
    return headers


def _read(stored: Header, first: int, count: int) -> Quantised:
    facts, (columns, split) = SCALED[stored.format], _TYPES[stored.format]
    blocks = stored.read(first, math.prod(stored.shape[:-1]), count).reshape(count * stored.shape[-1] // columns, -1)
    codes = np.empty((len(blocks), columns // QUARTER, facts.code_bytes(QUARTER)), np.uint8)
    scales: NDArray[Any] = np.empty((len(blocks), columns // facts.block[1], facts.scale_bytes), np.uint8)
    for start in range(0, len(blocks), each := _COLUMNS_AT_ONCE // columns):
        numbers, fine, scale = split(blocks[own := slice(start, start + each)])
        codes[own, :, : 4 * facts.bits], scales[own] = packed(numbers, facts.bits), scale[:, None]
        if fine is not None:
            codes[own, :, 4 * facts.bits :] = fine.reshape(len(fine), -1, 2)
    return Quantised(facts.name, codes.reshape(count, -1), scales.view(facts.scale_dtype).reshape(count, -1))
