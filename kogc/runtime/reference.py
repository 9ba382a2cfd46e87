"""The NumPy reference as a backend."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kogc.reference import Reference
from kogc.runtime.backend import Request


class ReferenceBackend:
    def __init__(self, reference: Reference) -> None:
        self._reference = reference

    def logits(self, ids: Sequence[int], first: int) -> NDArray[np.float32]:
        self._reference.reset()
        return self._reference.extend(ids)[first:].astype(np.float32)

    def start(self, request: Request) -> _Generation:
        self._reference.reset()
        return _Generation(self._reference, request)

    def close(self) -> None:
        self._reference.reset()


class _Generation:
    reused = 0

    def __init__(self, reference: Reference, request: Request) -> None:
        self._reference, self._request = reference, request
        self._unread, self._position, self._left = request.prompt, len(request.prompt) - 1, request.new_tokens

    def next_token(self) -> int | None:
        if self._left <= 0:
            return None
        token = self._request.sampling.choose(self._reference.extend(self._unread)[-1], self._position)
        self._unread, self._position = [token], self._position + 1
        self._left = 0 if token in self._request.eos else self._left - 1
        return token

    def stop(self) -> bool:
        cut_short, self._left = self._left > 0, 0
        return cut_short
