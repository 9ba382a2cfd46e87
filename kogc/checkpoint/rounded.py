"""A checkpoint some of whose matrices are quantised as they are read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from kogc.checkpoint import Checkpoint, Tensor
from kogc.checkpoint.quantised import Quantised
from kogc.formats import SCALED
from kogc.formats.rounding import rounded
from kogc.weights import Weight


class Rounded(Checkpoint):
    def __init__(self, stored: Checkpoint, formats: Mapping[str, str]) -> None:
        """`formats` goes by the first name of each matrix's tensor. A table that is tied to one stays as it is."""
        self._stored, self._formats = stored, formats

    def formats(self) -> dict[str, str]:
        return self._stored.formats()

    def check(self, weights: Sequence[Weight], ignored: Sequence[str]) -> None:
        self._stored.check(weights, ignored)

    def describe(self, weight: Weight) -> str:
        return self._stored.describe(weight)

    def _tensor(self, weight: Weight, index: int | None) -> Tensor:
        found = self._stored.tensor(weight, index)
        if isinstance(found, Quantised) or not weight.inputs or not (name := self._formats.get(weight.tensors[0])):
            return found
        matrix = found.swapaxes(-1, -2) if weight.transposed and found.ndim > 1 else found
        return Quantised(name, *rounded(matrix.reshape(-1, weight.columns), SCALED[name]))
