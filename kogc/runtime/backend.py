"""What an engine needs of whatever runs its model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from kogc.abi.sampling import Sampling
from kogc.runtime.worker import Job, Line


@dataclass(frozen=True)
class Scope:
    """Requests that may reuse each other's work, though their senders must not read each other's prompts."""

    name: str
    turn_ends: Sequence[int]


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    new_tokens: int
    sampling: Sampling
    eos: Sequence[int]
    scope: Scope | None = None  # None for the program's own requests


class Backend(Protocol):
    """Only its engine's worker calls it. A request that its job stops before its end raises `Stopped`."""

    def logits(self, ids: Sequence[int], first: int, job: Job[Any]) -> NDArray[np.float32]: ...

    def generate(self, job: Job[Any], line: Line) -> None:
        """Give the job each token of its request as it comes. It may take further jobs from the line, and end them."""

    def close(self) -> None: ...
