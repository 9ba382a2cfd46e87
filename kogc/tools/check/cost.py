"""What `--quantize` costs: how far the next token's odds move from those of the weights as stored."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kogc.api.engine import Engine


class Cost(NamedTuple):
    kl_divergence: float  # in nats; the mean over the positions
    top1_agreement: float


def own_text(engine: Engine, count: int) -> list[int]:
    """Sampled by the model, since its odds after random tokens say little."""
    first = min(engine.eos_tokens, default=0) % engine.vocab
    return [first, *engine.generate([first], count - 1, temperature=0.8, ignore_eos=True)]


def cost_of(found: NDArray[Any], exact: NDArray[Any]) -> Cost:
    divergences = []
    for ours, theirs in zip(map(_log_odds, found), map(_log_odds, exact), strict=True):
        possible = np.isfinite(theirs)
        divergences.append(np.exp(theirs[possible]) @ (theirs[possible] - ours[possible]))
    return Cost(float(np.mean(divergences)), float(np.mean(found.argmax(1) == exact.argmax(1))))


def _log_odds(logits: NDArray[Any]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))
