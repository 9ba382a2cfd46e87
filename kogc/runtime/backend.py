"""What an engine needs of whatever runs its model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from kogc.sampling import Sampling


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    new_tokens: int
    sampling: Sampling
    eos: Sequence[int]


class Generation(Protocol):
    """Tokens being made. `stop` may come from any thread."""

    reused: int  # of the prompt's tokens, those that an earlier request had computed

    def next_token(self) -> int | None:
        """Wait for the next token; None when there will be no more."""

    def stop(self) -> bool:
        """End it and wait until it has. True if it was cut short."""


class Backend(Protocol):
    """It runs one request at a time."""

    def logits(self, ids: Sequence[int], first: int) -> NDArray[np.float32]: ...

    def start(self, request: Request) -> Generation: ...

    def close(self) -> None: ...
