"""How a weight of the graph is found in a checkpoint."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import mul

OF_DRAFTER = "draft:"  # starts the names of a drafter's tensors, and its patterns of ignored ones
ORDER = ".column_order"  # ends the name of a table that lists a matrix's columns group by group


@dataclass(frozen=True)
class Weight:
    """One named piece of a stored tensor. A `compile` folder's manifest holds these as they are."""

    name: str
    tensors: tuple[str, ...]  # the names that it may be stored under, most likely first
    stored: tuple[int, ...]  # the whole tensor's extents, as declared
    inputs: int  # how many of the last extents a matrix contracts; 0 for a vector or a table
    transposed: bool  # the last two stored dimensions are swapped
    cut: tuple[int, int, int]  # an extent's position, and the range of it that this weight takes
    shape: tuple[int, ...]  # the piece's axes
    where: str
    format: str | None = None  # what the spec expects, where no header is at hand
    stacked: bool = False  # each index of the first extent is a tensor of its own, with its number at the names' `{}`
    indices: int = 0  # a table of whole numbers below this

    def member(self, index: int) -> Weight:
        """The weight at one index of the first extent, which is one axis."""
        extent, start, stop = self.cut
        return replace(
            self,
            tensors=tuple(name.replace("{}", str(index)) for name in self.tensors),
            stored=self.stored[1:],
            cut=(max(extent - 1, 0), start, stop),
            shape=self.shape[1:],
            stacked=False,
        )

    @property
    def of_drafter(self) -> bool:
        return self.tensors[0].startswith(OF_DRAFTER)

    @property
    def files(self) -> list[Weight]:
        """The parts that are stored apart."""
        return [self.member(index) for index in range(self.stored[0])] if self.stacked else [self]

    @property
    def first_names(self) -> tuple[str, ...]:
        """Those of the tensor whose header gives the weight's format."""
        return (self.member(0) if self.stacked else self).tensors

    @property
    def columns(self) -> int:
        return math.prod(self.stored[len(self.stored) - self.inputs :])

    @functools.cached_property
    def strides(self) -> tuple[int, tuple[int, ...]]:
        """Where the piece starts in the whole tensor, counted flat, and each of its axes' steps."""
        (cut, start, stop), sizes, strides = self.cut, list(self.shape), list[int]()
        for extent in reversed(range(len(self.stored))):
            whole, taken = stop - start if stop and extent == cut else self.stored[extent], 1
            while taken < whole:
                strides.append(taken * math.prod(self.stored[extent + 1 :]))
                taken *= sizes.pop()
        return start * math.prod(self.stored[cut + 1 :]), (*[0] * len(sizes), *reversed(strides))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def usual_shape(self) -> tuple[int, ...]:
        """The tensor's shape as publishers tend to store it."""
        if not self.inputs:
            return self.stored
        shape = math.prod(self.stored[: -self.inputs]), math.prod(self.stored[-self.inputs :])
        return shape[::-1] if self.transposed else shape

    def fits(self, shape: tuple[int, ...]) -> bool:
        """A stored shape may merge neighbouring extents, but never a matrix's outputs with its inputs."""
        if self.transposed:
            shape = shape[:-2] + shape[-2:][::-1]
        declared, found = {1, *accumulate(self.stored, mul)}, {1, *accumulate(shape, mul)}
        outputs = math.prod(self.stored[: len(self.stored) - self.inputs])
        return math.prod(shape) == math.prod(self.stored) and found <= declared and outputs in found
