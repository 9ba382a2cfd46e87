"""Launches of the prompt program, each of which reads one chunk of a prompt, and the memory that they use."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence

import numpy as np

from kogc.abi.manifest import Manifest
from kogc.abi.rows import row_tables
from kogc.abi.structs import ROW_PLACE, WORD_BYTES
from kogc.base.errors import OutOfRange
from kogc.runtime.device import Memory

log = logging.getLogger("kogc")
# A chunk that is cut short spoils any window or array, so one that is about to end is left to.
_GRACE_SECONDS = 0.5


def chunk_bytes(manifest: Manifest) -> int:
    """In each rank."""
    if not (chunks := manifest.chunks):
        return 0
    barriers = WORD_BYTES * manifest.target.blocks
    return chunks.work_bytes + chunks.peer_buffer_bytes + ROW_PLACE.itemsize * chunks.rows + barriers


class ChunkMemory:
    def __init__(self, ranks: Sequence[Memory], manifest: Manifest) -> None:
        assert manifest.chunks
        self._ranks, self._blocks, self._chunks = ranks, manifest.target.blocks, manifest.chunks
        self.least_tokens, rows = manifest.chunks.least_tokens, row_tables(manifest)
        self.addresses = [
            {
                "work": memory.zeros(self._chunks.work_bytes),
                "rows": memory.put(rows.copy()),
                "channels": memory.zeros(WORD_BYTES * self._blocks),
                "peer_buffer": memory.peer_buffer(self._chunks.peer_buffer_bytes) if ranks[1:] else 0,
            }
            for memory in ranks
        ]

    def next_of(self, unread: int) -> int:
        """How many of so many tokens the next chunk takes; 0 if decoding's own steps are quicker."""
        return min(unread, self._chunks.tokens) * (unread >= self.least_tokens)

    def clear_barriers(self) -> None:
        for memory, addresses in zip(self._ranks, self.addresses, strict=True):
            for name, words in (("channels", self._blocks), ("peer_buffer", len(self._ranks))):
                if addresses[name]:
                    memory.write(addresses[name], 0, np.zeros(WORD_BYTES * words, np.uint8))


def warn_of_fallback(error: OutOfRange) -> None:
    """Decoding's steps have a wider range, and say where that ends."""
    log.warning(f"this prompt is read again in slower steps, as with --prompts exact: {error}")


def after_grace(is_to_stop: Callable[[], bool]) -> Callable[[], bool]:
    since: float | None = None

    def has_waited() -> bool:
        nonlocal since
        since = time.monotonic() if since is None and is_to_stop() else since
        return since is not None and time.monotonic() - since > _GRACE_SECONDS

    return has_waited
