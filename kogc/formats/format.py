"""What kogc must know of a weight format."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


class ByVendor(NamedTuple):
    cpu: float
    nvidia: float
    amd: float


class Format:
    name: str  # in specs and manifests, and of its type in the kernel
    title: str  # in messages
    bits: int
    # For the cost model: a byte's lane-instructions on each vendor's GPUs, and its cycles on a CPU. A hardware YAML may
    # override that, as `cost_key`.
    instructions: ByVendor
    block: tuple[int, int] = (1, 1)  # the rows and columns that share a scale
    scale_bytes = 0

    @property
    def cost_key(self) -> str:
        return f"{self.name}_instructions"

    def stored_bytes(self, elements: int) -> int:
        return elements * self.bits // 8 + elements * self.scale_bytes // math.prod(self.block)


class Plain(Format):
    """Each value is stored by itself."""

    dtype: Any


class Naming(NamedTuple):
    """How a checkpoint stores a matrix: the ends of its two tensors' names, and the types that each may have."""

    codes: str
    code_types: tuple[str, ...]
    scales: str
    scale_types: tuple[str, ...]
    per_element: int = 1  # codes
    in_blocks: bool = False  # the codes of each block have a dimension of their own


class Scaled(Format, ABC):
    """A value is its code's, times the scale of its block. Where a byte has two codes, the low half comes first."""

    code_values: NDArray[np.float32]
    scale_dtype: Any  # in memory, whatever the checkpoint's
    namings: tuple[Naming, ...]
    stacked_scales = ""  # what follows the name of a tensor with all of a layer's experts, in that of its scales
    typical_code: float

    @abstractmethod
    def is_meant_by(self, config: dict[str, Any]) -> bool:
        """Whether a `quantization_config` stands for this format."""

    @abstractmethod
    def is_finite(self, codes: Bytes, scales: NDArray[Any]) -> bool: ...

    def scales_from(self, stored: NDArray[Any]) -> NDArray[Any]:
        return stored.astype(self.scale_dtype, copy=False)

    def scale_values(self, scales: NDArray[Any]) -> NDArray[np.float32]:
        return scales.astype(np.float32)

    def random(self, noise: Bytes, exponents: NDArray[Any]) -> tuple[Bytes, NDArray[Any]]:
        """Finite codes from any bytes, and scales with these biased fp32 exponents."""
        return noise, (exponents.astype(np.uint32) << 23 | 1 << 22).view(np.float32).astype(self.scale_dtype)
