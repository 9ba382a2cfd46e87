"""The memory through which a request reaches a kernel, and its results come back. One set serves every request."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kogc.abi.manifest import Manifest
from kogc.abi.structs import FAULT, TOKEN_SLOT
from kogc.runtime.device import Memory

_LOGITS_BYTES = 16 << 20  # in each rank; more rows take more launches
_STEPS_BYTES = 4096  # for a launch's sequences and ranges


def logit_rows(manifest: Manifest) -> int:
    return min(max(_LOGITS_BYTES // (4 * manifest.rank_vocab), 1), manifest.context)


def device_bytes(manifest: Manifest) -> dict[str, int]:
    """`inputs` holds what a launch is to do, and the EOS tokens."""
    inputs = _STEPS_BYTES + TOKEN_SLOT.itemsize * manifest.context + 4 * manifest.vocab
    return {"inputs": inputs, "logits": 4 * logit_rows(manifest) * manifest.rank_vocab}


class Buffers:
    def __init__(self, ranks: Sequence[Memory], manifest: Manifest) -> None:
        """Each list has an entry for each rank, but only the first rank delivers tokens."""
        sizes = device_bytes(manifest)
        self.inputs = [memory.zeros(sizes["inputs"]) for memory in ranks]
        self.logits = [memory.zeros(sizes["logits"]) for memory in ranks]
        self.tokens, self.tokens_address = ranks[0].share(np.zeros(manifest.context, np.uint32))
        stops = [memory.share(np.zeros(2, np.uint32)) for memory in ranks]
        faults = [memory.share(np.zeros(manifest.target.blocks, FAULT)) for memory in ranks]
        self.stops, self.stop_addresses = zip(*stops, strict=True)
        self.faults, self.fault_addresses = zip(*faults, strict=True)
