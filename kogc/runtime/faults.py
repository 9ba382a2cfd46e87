"""Says what a kernel that timed out was waiting for."""

from __future__ import annotations

import bisect
from typing import Any

from numpy.typing import NDArray

from kogc.errors import KogcError
from kogc.manifest import Manifest
from kogc.runtime.abi import IN_BLOCK, IN_INBOX, WIDE_PHASE


def time_out(manifest: Manifest, faults: NDArray[Any]) -> KogcError:
    """The earliest wait that failed; the later ones follow from it."""
    narrow, _, phase, rank, block, word = min(
        (phase < WIDE_PHASE, step, phase % WIDE_PHASE, rank, block, word)
        for rank, blocks in enumerate(faults.tolist())
        for block, (step, phase, word) in enumerate(blocks)
        if step
    )
    place = f"phase {phase} ({manifest.phases[phase]})" if narrow else f"a wide step ({manifest.wide_phases[phase]})"
    return KogcError(
        f"the kernel timed out: rank {rank}, block {block}, in {place}, "
        f"waited {manifest.target.timeout_seconds} s for {'its weights' if word == IN_BLOCK else _name(manifest, word)}"
    )


def _name(manifest: Manifest, word: int) -> str:
    start, size = (IN_INBOX, manifest.sizes.inbox) if word >= IN_INBOX else (0, manifest.sizes.mail)
    word = start + (word - start) % (size // 8 // manifest.step_tokens)  # each token of a wide step has its own copy
    first, name, each = manifest.mailboxes[bisect.bisect(manifest.mailboxes, word, key=lambda entry: entry[0]) - 1]
    sender, index = divmod(word - first, each) if each else (0, word - first)
    return f"word {index} of `{name}`" + (f" from rank {sender % manifest.tp}" if each else "")
