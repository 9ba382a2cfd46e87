"""Where weights come from: what the packer and the reference need of a checkpoint."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogc.base.errors import KogcError
from kogc.checkpoint.quantised import Quantised
from kogc.formats import PLAIN
from kogc.weights import Weight

Tensor = NDArray[Any] | Quantised


class Checkpoint(ABC):
    @abstractmethod
    def formats(self) -> dict[str, str]:
        """Each stored tensor's format, by name."""

    @abstractmethod
    def check(self, weights: Sequence[Weight], ignored: Sequence[str]) -> None:
        """Refuse a missing, unused or misshapen tensor, reading headers only."""

    @abstractmethod
    def _tensor(self, weight: Weight, index: int | None) -> Tensor:
        """The whole of a tensor that is not stacked, or one index of its first extent."""

    def describe(self, weight: Weight) -> str:
        return f"tensor `{weight.tensors[0]}`"

    def tensor(self, weight: Weight, index: int | None = None) -> Tensor:
        """The stored tensor of which a weight, or its member at an index, is a piece."""
        if not weight.stacked:
            return self._tensor(weight, index)
        if index is not None:
            return self._tensor(weight.member(index), None)
        parts = [self._tensor(member, None) for member in weight.files]
        if not any(isinstance(part, Quantised) for part in parts):
            return np.stack(parts)  # type: ignore[arg-type]
        if len({getattr(part, "format", None) for part in parts}) > 1:
            return np.stack([_values(part).astype(np.float32) for part in parts])
        return Quantised.stacked(parts)  # type: ignore[arg-type]

    def read(self, weight: Weight, wanted: str | None = None, index: int | None = None) -> NDArray[Any]:
        return self.piece(weight, self.tensor(weight, index), wanted, index)

    def piece(self, weight: Weight, tensor: Tensor, wanted: str | None, index: int | None) -> NDArray[Any]:
        """A weight's values in its own shape: as stored, or in the wanted format if that changes none."""
        own, array = weight if index is None else weight.member(index), _values(tensor)
        is_swapped = own.transposed and array.ndim > 1 and not isinstance(tensor, Quantised)
        array = (array.swapaxes(-1, -2) if is_swapped else array).reshape(own.stored)
        extent, start, stop = own.cut
        if stop:
            array = array[(slice(None),) * extent + (slice(start, stop),)]
        array = array.reshape(own.shape)
        if wanted is None or array.dtype == PLAIN[wanted].dtype:
            return array
        with np.errstate(over="ignore"):
            converted = array.astype(PLAIN[wanted].dtype)
        if wanted != "f32" and converted.astype(array.dtype).tobytes() != array.tobytes():
            raise self._mismatch(weight, tensor, wanted, index)
        return converted

    def quantised(self, weight: Weight, tensor: Tensor, wanted: str, index: int | None) -> Quantised:
        if not isinstance(tensor, Quantised) or tensor.format != wanted:
            raise self._mismatch(weight, tensor, wanted, index)
        return tensor

    def _mismatch(self, weight: Weight, tensor: Tensor, wanted: str, index: int | None) -> KogcError:
        found = tensor.format if isinstance(tensor, Quantised) else tensor.dtype
        return KogcError(
            f"{self.describe(weight.member(index or 0) if weight.stacked else weight)} is {found}, and would lose "
            f"precision as {wanted}, for which this kernel was built; compile it again with this checkpoint"
        )


def _values(tensor: Tensor) -> NDArray[Any]:
    return tensor.values() if isinstance(tensor, Quantised) else tensor
