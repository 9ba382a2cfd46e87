"""Sampling settings, and the kernel's sampler (templates/sample.h) in NumPy for the reference target."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from kogc.base.errors import KogcError, count_of

_GREEDY_BELOW = 1e-20  # its reciprocal must stay finite in float32


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0

    @staticmethod
    def checked(temperature: float, top_k: int, top_p: float, seed: int) -> Sampling:
        if not isinstance(temperature, Real) or not 0 <= temperature <= 1e30:
            raise KogcError(f"temperature must be a finite number, 0 or more, not {temperature!r}")
        if not isinstance(top_p, Real) or not 0 < top_p <= 1:
            raise KogcError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        top_k, seed = count_of("top_k", top_k, 0, 2**31 - 1), count_of("seed", seed, -(2**63), 2**64 - 1) % 2**64
        if temperature < _GREEDY_BELOW or top_k == 1:
            return Sampling()
        return Sampling(float(temperature), top_k, float(top_p), seed)

    def choose(self, logits: NDArray[np.float32], position: int) -> int:
        """The token after `position`. Tokens that tie with the last one kept are kept too."""
        scores = np.nan_to_num(logits.astype(np.float64), nan=-math.inf, neginf=-math.inf)
        if not self.temperature:
            return int(scores.argmax())
        kept = np.sort(scores)[::-1][: self.top_k or None]
        lowest = kept[-1]
        if self.top_p < 1:
            kept = np.sort(scores[scores >= lowest])[::-1]
            mass = np.cumsum(np.exp((kept - kept[0]) / self.temperature))
            lowest = kept[min(int(np.searchsorted(mass, self.top_p * mass[-1])), len(kept) - 1)]
        salt = _scramble(_scramble(np.array([self.seed], np.uint64)) + np.uint64(position))
        bits = _scramble(salt + np.arange(len(scores), dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(
            32
        )
        noise = -np.log(-np.log1p(-np.minimum((bits + 0.5) * 2.0**-32, 1 - 2.0**-24)))
        return int(np.where(scores >= lowest, scores + self.temperature * noise, -math.inf).argmax())


def _scramble(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function."""
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)
