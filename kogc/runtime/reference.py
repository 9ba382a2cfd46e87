"""The NumPy reference as a backend."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kogc.arrays import Array
from kogc.errors import SourceError
from kogc.graph import Node
from kogc.reference import Reference
from kogc.runtime.backend import Request


class ReferenceBackend:
    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        reference.observer = self._in_range

    def _in_range(self, node: Node, positions: Array, value: Array) -> Array:
        """As in a kernel, products must be finite, and some logit must be. Other values may be infinite on the way."""
        if node is self._reference.graph.logits:
            spoiled, what = ~np.isfinite(value.max(-1)), "a logit is NaN or infinite, or every token is ruled out"
        elif node.op == "dot":
            spoiled, what = ~np.isfinite(value), "a matrix's input or product is NaN or infinite"
        else:
            return value
        if spoiled.any():
            layer = "" if node.layer is None else f"in layer {node.layer}, "
            position = positions[np.argwhere(spoiled)[0, 0]]
            raise SourceError(node.where, f"{layer}at position {position}, {what}; check the spec and the config")
        return value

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
