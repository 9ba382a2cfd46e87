"""What integer layouts share: fields in words, zero points, and groups whose columns are scattered."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogc.checkpoint.headers import Header
from kogc.formats.codes import Bytes, packed, unpacked
from kogc.formats.format import Scaled
from kogc.formats.scheme import Scheme, Unsupported
from kogc.formats.whole import WithZero


def require(header: Header, formats: tuple[str, ...], *shapes: tuple[int, ...]) -> None:
    if header.format not in formats or (shapes and header.shape not in shapes):
        wanted = formats[0].upper() + (f" {list(shapes[0])}" if shapes else "")
        raise Unsupported(f"`{header.name}` is {header.format.upper()} {list(header.shape)}, where {wanted} is due")


def require_groups(groups: Header | None, scheme: Scheme, columns: int) -> None:
    if groups:
        require(groups, ("i32",), (columns,))
    elif scheme.is_reordered:
        raise Unsupported("the config says that its groups are scattered, but it has no `g_idx`")


def fields(words: NDArray[Any], bits: int) -> Bytes:
    """Those of each 32-bit word, the lowest first, along the last axis."""
    found = np.ascontiguousarray(words).view(np.uint8)
    return found if bits == 8 else np.stack([found & 15, found >> 4], axis=-1).reshape(*found.shape[:-1], -1)


def scales_for(facts: Scaled, stored: NDArray[Any], zeros: Bytes | None, group: int, columns: int) -> NDArray[Any]:
    """From a scale for each stored group to one for each of the format's blocks, which may be shorter."""
    if isinstance(facts, WithZero):
        stored = facts.scales_of(stored.astype(np.float32), 2 ** (facts.bits - 1) if zeros is None else zeros)
    own = stored.astype(facts.scale_dtype, copy=False)
    if group == facts.block[1]:
        return np.ascontiguousarray(own)
    return np.ascontiguousarray(own[:, np.arange(0, columns, facts.block[1]) // (group or columns)])


def column_order(groups: Header | None, scheme: Scheme, columns: int) -> NDArray[np.intp] | None:
    """The columns, group by group; or None if they are stored so."""
    usual = np.arange(columns) // (scheme.block[1] or columns)
    if groups is None or np.array_equal(found := groups.array(), usual) or (found == -1).all():
        return None
    if not np.array_equal(found[order := np.argsort(found, kind="stable")], usual):
        raise groups.inconsistent(f"does not give each group {scheme.block[1] or columns} columns")
    if not scheme.is_reordered:
        raise groups.inconsistent("scatters the groups, but the config has no `desc_act` or `actorder` that says so")
    return order


def in_order(codes: Bytes, bits: int, order: NDArray[np.intp] | None) -> Bytes:
    if order is None:
        return codes
    numbers = codes if bits == 8 else unpacked(codes.reshape(len(codes), -1, 16), bits).reshape(len(codes), -1)
    numbers = numbers.take(order, axis=1)
    return numbers if bits == 8 else packed(numbers, bits).reshape(len(codes), -1)


def order_header(name: str, groups: Header, scheme: Scheme) -> Header:
    """A table that no file has, by which the kernel gathers the matrix's operand."""
    (columns,) = groups.shape

    def read(first: int, count: int) -> NDArray[Any]:
        return np.arange(columns) if (order := column_order(groups, scheme, columns)) is None else order

    return Header(name, groups.file, "i64", (columns,), (0, 0), read)
