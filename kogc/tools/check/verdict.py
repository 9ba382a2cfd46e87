"""Compares an engine's logits with the reference's, or with saved ones."""

from __future__ import annotations

import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogc.base.errors import KogcError

# What the 90th percentile of the error may be. A 16-bit cache alone costs up to 0.002.
TOLERANCES = {"reference": 1e-4, "cpu": 0.005, "gpu": 0.03}
NOT_FINITE = 1e30  # stands for such an error, which JSON cannot hold
_OUTLIER, _MOST_OUTLIERS = 3, 0.02


@dataclass(frozen=True)
class Verdict:
    positions: int
    tolerance: float
    error_p90: float
    error_max: float
    worst_position: int
    outlier_share: float
    passed: bool


def row_errors(found: NDArray[Any], expected: NDArray[Any]) -> NDArray[np.float64]:
    """For each row, |found - expected| / |expected|. Equal infinities, as in masked logits, agree."""
    with np.errstate(all="ignore"):
        gap = np.linalg.norm(np.where(found == expected, 0, found.astype(np.float64) - expected), axis=1)
        scale = np.linalg.norm(np.where(np.isinf(expected), 0, expected.astype(np.float64)), axis=1)
        return np.nan_to_num(np.where(gap == 0, 0, gap / scale), nan=NOT_FINITE, posinf=NOT_FINITE)


def compare(found: NDArray[np.float32], expected: NDArray[np.float32], tolerance: float) -> Verdict:
    if found.shape != expected.shape:
        raise KogcError(f"the saved logits have shape {list(expected.shape)}, but the model gives {list(found.shape)}")
    errors = row_errors(found, expected)
    p90, outliers = float(np.percentile(errors, 90)), float(np.mean(errors > _OUTLIER * tolerance))
    passed = p90 <= tolerance and outliers <= _MOST_OUTLIERS and errors.max() < NOT_FINITE
    return Verdict(len(errors), tolerance, p90, float(errors.max()), int(errors.argmax()), outliers, bool(passed))


def read_golden(path: Path) -> tuple[list[int], NDArray[np.float32]]:
    try:
        with np.load(path, allow_pickle=False) as saved:
            tokens, logits = saved["tokens"], saved["logits"].astype(np.float32)
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise KogcError(f"{path}: expected an .npz file with `tokens` and `logits` ({error})") from None
    if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
        raise KogcError(f"{path}: `tokens` must be a list of whole numbers")
    if logits.ndim != 2 or len(logits) != len(tokens):
        raise KogcError(f"{path}: `logits` must have a row for each of {len(tokens)} tokens, not {list(logits.shape)}")
    return tokens.tolist(), logits


def sample_tokens(count: int, vocab: int, seed: int = 0) -> list[int]:
    return [int(token) for token in np.random.default_rng(seed).integers(vocab, size=count)]
