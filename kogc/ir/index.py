"""Index arithmetic, kept symbolic so that a flat index which is split over axes and joined again stays one variable."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

from kogc.ir.axes import Axes, Axis, size_of


class Digit(NamedTuple):
    """`variable / divisor % size`, where the variable is below `extent`."""

    variable: str
    extent: int
    divisor: int
    size: int


class Index(NamedTuple):
    """A sum of digits, each times a stride, plus an offset."""

    terms: tuple[tuple[Digit, int], ...] = ()
    offset: int = 0


Place = Mapping[Axis, Index]


def variable(name: str, extent: int) -> Index:
    return Index(((Digit(name, extent, 1, extent), 1),)) if extent > 1 else Index()


def flatten(axes: Axes, at: Place, offset: int = 0) -> Index:
    terms: list[tuple[Digit, int]] = []
    for position, axis in enumerate(axes):
        scale = size_of(axes[position + 1 :])
        offset += at[axis].offset * scale
        for digit, stride in ((digit, stride * scale) for digit, stride in at[axis].terms):
            high, high_stride = terms[-1] if terms else (None, 0)
            if high and high[:3] == (*digit[:2], digit.divisor * digit.size) and high_stride == stride * digit.size:
                terms[-1] = digit._replace(size=high.size * digit.size), stride
            else:
                terms.append((digit, stride))
    return Index(tuple(terms), offset)


@functools.lru_cache(maxsize=4096)
def split(index: Index, axes: Axes) -> Place | None:
    """The index along each axis; None if its digits do not line up with them, so that it needs a variable first."""
    at = dict.fromkeys(axes, Index())
    long = [axis for axis in axes if axis.size > 1]
    terms, offset = list(index.terms), index.offset
    for axis in reversed(long[1:]):
        low: list[tuple[Digit, int]] = []
        while terms and terms[-1][1] < axis.size:
            digit, stride = terms.pop()
            if digit.size * stride > axis.size:
                part = axis.size // stride
                if axis.size % stride or digit.size % part:
                    return None
                terms.append((digit._replace(divisor=digit.divisor * part, size=digit.size // part), axis.size))
                digit = digit._replace(size=part)
            low.insert(0, (digit, stride))
        carries = offset % axis.size + sum((digit.size - 1) * stride for digit, stride in low) >= axis.size
        if carries or any(stride % axis.size for _, stride in terms):
            return None
        at[axis] = Index(tuple(low), offset % axis.size)
        terms, offset = [(digit, stride // axis.size) for digit, stride in terms], offset // axis.size
    return at | dict.fromkeys(long[:1], Index(tuple(terms), offset))
