"""The memory through which requests reach a kernel, and their results come back. One set serves them all."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kogc.abi.manifest import Manifest
from kogc.abi.structs import FAULT, NO_TOKEN, OUTCOME, SEQUENCE
from kogc.runtime.device import Memory

_LOGITS_BYTES = 16 << 20  # in each rank; more rows take more launches


def logit_rows(manifest: Manifest) -> int:
    return min(max(_LOGITS_BYTES // (4 * manifest.rank_vocab), 1), manifest.context)


def text_start(manifest: Manifest, place: int) -> int:
    """In tokens. The last position's logits give one more."""
    return place * (manifest.context + 1)


def device_bytes(manifest: Manifest, parallel: int = 1) -> dict[str, int]:
    """`inputs` holds a launch's sequences, and their EOS tokens."""
    return {
        "inputs": parallel * (SEQUENCE.itemsize + 4 * manifest.vocab),
        "texts": 4 * text_start(manifest, parallel),
        "logits": 4 * logit_rows(manifest) * manifest.rank_vocab,
    }


class Buffers:
    def __init__(self, ranks: Sequence[Memory], manifest: Manifest, parallel: int) -> None:
        """Each list has an entry for each rank, but only the first rank delivers tokens."""
        sizes = device_bytes(manifest, parallel)
        self.inputs, self.texts, self.logits = ([memory.zeros(size) for memory in ranks] for size in sizes.values())
        self.tokens, self.tokens_address = ranks[0].share(np.full(parallel * manifest.context, NO_TOKEN, np.uint32))
        outcomes = [memory.share(np.zeros(1, OUTCOME)) for memory in ranks]
        faults = [memory.share(np.zeros(manifest.target.blocks, FAULT)) for memory in ranks]
        self.outcomes, self.outcome_addresses = zip(*outcomes, strict=True)
        self.faults, self.fault_addresses = zip(*faults, strict=True)
