"""Matrices whose codes lie row by row: those of compressed-tensors, ModelOpt, Quark, `fp8` and `mxfp4`."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogc.checkpoint.headers import Header
from kogc.checkpoint.layouts.groups import column_order, fields, in_order, require, require_groups, scales_for
from kogc.checkpoint.quantised import Quantised
from kogc.formats import SCALED
from kogc.formats.codes import LOW_BYTES, QUARTER, Bytes
from kogc.formats.format import Scaled
from kogc.formats.methods import Settings
from kogc.formats.scheme import ALL, Scheme, Unsupported

Parts = dict[str, Header]
_CODES, _SCALES = (".weight_packed", "_blocks", ".weight"), (".weight_scale_inv", ".weight_scale", "_scales", ".scale")
_FACTOR, _DIVISOR, _ZEROS, GROUPS = ".weight_scale_2", ".weight_global_scale", ".weight_zero_point", ".weight_g_idx"
_ON_INPUTS = {".pre_quant_scale": "ModelOpt's AWQ", **dict.fromkeys((".input_rotation", ".input_prescale"), "Quark")}
ENDINGS = *_CODES, *_SCALES, _FACTOR, _DIVISOR, _ZEROS, GROUPS, *_ON_INPUTS, ".weight_shape"
_FLOATS, _POWERS = ("f32", "bf16", "f16"), ("u8", "f8_e8m0")


def has_matrix(parts: Parts) -> bool:
    """`scale` may also be a model's own name for a weight."""
    if not (parts.keys() & _CODES and (scales := parts.keys() & _SCALES)):
        return False
    return scales != {".scale"} or codes_of(parts).format not in _FLOATS


def codes_of(parts: Parts) -> Header:
    return next(parts[each] for each in _CODES if each in parts)


def joined(parts: Parts, stated: Scheme | None, settings: Settings) -> Header:
    """The tensors' types and shapes decide. A config must agree, and says how many bits a packed word's fields have."""
    codes, scales = codes_of(parts), next(parts[each] for each in _SCALES if each in parts)
    if found := min(parts.keys() & _ON_INPUTS, default=None):
        raise Unsupported(f"{_ON_INPUTS[found]}, whose `{found[1:]}` multiplies the input")
    if len(parts.keys() & _CODES) > 1 or len(parts.keys() & _SCALES) > 1:
        raise Unsupported("it has two tensors of codes, or of scales")
    scheme = _scheme(codes, scales, stated)
    shape = codes.shape
    if "_blocks" in parts and shape[2:] and shape[-1] == LOW_BYTES:
        shape = *shape[:-2], shape[-2] * LOW_BYTES
    bits = 8 if scheme.codes.endswith("8") else 4
    shape = (*shape[:-1], shape[-1] * (32 if codes.format == "i32" else 8) // bits) if shape else ()
    if len(shape) < 2 or not all(shape) or (bits < 8 and shape[-1] % QUARTER):
        raise Unsupported(f"{scheme.codes.upper()} of the shape {list(shape)}, whose rows are not whole groups of 32")
    is_stated = scheme.codes.endswith("fp4") or (stated and stated.codes == scheme.codes)
    is_usual = scheme.codes == "fp8" and ".weight_scale" not in parts and scales.shape
    blocks = [scheme.block] if is_stated else [(128, 128)] if is_usual else _BLOCKS
    if not (block := next((each for each in blocks if _fits(each, shape, scales.shape)), None)):
        raise Unsupported(f"its shape is {list(shape)}, which its scales of {list(scales.shape)} do not fit")
    scheme = scheme._replace(block=block, stores_zeros=_ZEROS in parts and not scheme.is_symmetric)
    _check_others(parts, scheme, shape, scales)
    matrix = _Matrix(SCALED[scheme.format(scales.format)], scheme, shape, codes, scales, parts)
    return replace(codes, format=matrix.facts.name, shape=shape, reader=matrix.read)


_BLOCKS = [(ALL, ALL), (1, ALL), *((rows, size) for size in (32, 64, 128, 256, 512, 1024) for rows in (1, size))]


def _scheme(codes: Header, scales: Header, stated: Scheme | None) -> Scheme:
    if codes.format == "f8_e4m3" and scales.format in (*_FLOATS, *_POWERS):
        found = Scheme("fp8", (ALL, ALL))
    elif codes.format in ("u8", "i8") and scales.format in (*_POWERS, "f8_e4m3"):
        return Scheme("nvfp4", (1, 16)) if scales.format == "f8_e4m3" else Scheme("mxfp4", (1, 32))
    elif codes.format == "i8" and scales.format in _FLOATS:
        found = Scheme("int8", (ALL, ALL))
    elif codes.format == "i32" and codes.name.endswith("_packed") and scales.format in _FLOATS:
        found = Scheme("int8" if stated and stated.codes == "int8" else "int4", (ALL, ALL))
    else:
        raise Unsupported(f"{codes.format.upper()} with {scales.format.upper()} scales")
    return stated if stated and stated.codes == found.codes else found


def _grid(block: tuple[int, int], shape: tuple[int, ...]) -> tuple[int, ...]:
    return *shape[:-2], *(-(-size // (each or size)) for size, each in zip(shape[-2:], block, strict=True))


def _fits(block: tuple[int, int], shape: tuple[int, ...], scales: tuple[int, ...]) -> bool:
    """Tools differ in the dimensions of size 1 that they keep."""
    if len(scales) == len(shape):
        return scales == _grid(block, shape)
    return [each for each in _grid(block, shape) if each != 1] == [each for each in scales if each != 1]


def _check_others(parts: Parts, scheme: Scheme, shape: tuple[int, ...], scales: Header) -> None:
    wholes = [parts[each] for each in (_FACTOR, _DIVISOR) if each in parts]
    if len(wholes) != (scheme.codes == "nvfp4"):
        raise Unsupported(f"{scheme.codes.upper()} with {len(wholes)} scales for the whole tensor")
    for each in wholes:
        require(each, _FLOATS, shape[:-2], (), (1,))
    if GROUPS in parts and not scheme.codes.startswith("int"):
        raise Unsupported(f"{scheme.codes.upper()} with scattered groups")
    require_groups(parts.get(GROUPS), scheme, shape[-1])
    if not scheme.is_symmetric:
        if _ZEROS not in parts:
            raise Unsupported("the config says that it is asymmetric, but it has no `weight_zero_point`")
        if parts[_ZEROS].format == "i8":
            require(parts[_ZEROS], ("i8",), scales.shape)
        else:
            words = -(-shape[0] * int(scheme.codes[-1]) // 32)
            require(parts[_ZEROS], ("i32",), (words, _grid(scheme.block, shape)[-1]))


@dataclass(frozen=True, eq=False)
class _Matrix:
    facts: Scaled
    scheme: Scheme
    shape: tuple[int, ...]
    codes: Header
    scales: Header
    parts: Parts

    def read(self, first: int, count: int) -> Quantised:
        """So many rows, counted through all the matrices of a stack."""
        facts, (height, columns), grid = self.facts, self.shape[-2:], _grid(self.scheme.block, self.shape)
        member, row = np.divmod(np.arange(first, first + count), height)
        blocks = member * grid[-2] + row // (self.scheme.block[0] or height)
        codes: NDArray[Any] = self.codes.rows(first, count, math.prod(self.shape[:-1])).view(np.uint8)
        scales = self._by_row(self.scales, blocks, math.prod(grid[:-1]))
        zeros = self._zeros(blocks, math.prod(grid[:-1]))
        if self.scheme.codes == "mxfp4":
            return Quantised(facts.name, codes, scales.view(np.uint8))
        if self.scheme.codes == "nvfp4":
            fine = scales.view(np.uint8)
            codes.view(np.uint64)[fine >= 0x80] ^= 0x8888888888888888  # the codes take any minus signs
            planes = codes.reshape(count, -1, LOW_BYTES), (fine & 0x7F).reshape(count, -1, 2)
            whole = self._whole_scales()[member % self._whole_scales().size, None]
            codes = np.concatenate(planes, axis=2).reshape(count, -1)
            return Quantised(facts.name, codes, scales_for(facts, whole, None, ALL, columns))
        if self.scales.format == "u8":
            scales = scales.view(replace(self.scales, format="f8_e8m0").dtype)
        if self.codes.format == "i8":
            codes ^= 0x80
        codes = in_order(codes, facts.bits, column_order(self.parts.get(GROUPS), self.scheme, columns))
        return Quantised(facts.name, codes, scales_for(facts, scales, zeros, self.scheme.block[1], columns))

    @staticmethod
    def _by_row(stored: Header, blocks: NDArray[Any], total: int) -> NDArray[Any]:
        found = stored.rows(int(blocks[0]), int(blocks[-1] - blocks[0]) + 1, total)
        return found if len(found) == len(blocks) else found[blocks - blocks[0]]

    def _whole_scales(self) -> NDArray[np.float32]:
        stored = self.parts.get(_FACTOR) or self.parts[_DIVISOR]
        with np.errstate(all="ignore"):
            return np.asarray(stored.array().astype(np.float32).reshape(-1) ** (1 if _FACTOR in self.parts else -1))

    def _zeros(self, blocks: NDArray[Any], total: int) -> Bytes | None:
        if not (stored := self.parts.get(_ZEROS)):
            return None
        if self.scheme.is_symmetric:  # older tools saved zeros
            if stored.read().any():
                raise stored.inconsistent("is not all zeros, but no config says that the matrix is asymmetric")
            return None
        if stored.format == "i8":
            return np.asarray(self._by_row(stored, blocks, total).view(np.uint8) + np.uint8(2 ** (self.facts.bits - 1)))
        return np.asarray(fields(stored.array().T, self.facts.bits).T[blocks])
