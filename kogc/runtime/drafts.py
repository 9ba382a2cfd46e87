"""How many drafts are worth making. The kernel looks that up for each step, by how likely they then are to be right."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kogc.abi.manifest import Manifest
from kogc.abi.structs import BLOCK_DRAFTER, LEARNED, LEVELS, LOOKUP, NO_DRAFTS

# A text that has matched for n tokens matches for one more about n times in n + 3.
_MATCH_ODDS = 3
# Whatever the prediction, a draft counts as at most this share of a step. So one that is nearly always right is always
# made, and a count that the user chose is reached sooner.
_DEAREST, _DEAREST_IF_CHOSEN = 0.75, 0.5


class Drafts(NamedTuple):
    """For one launch."""

    drafter: int = NO_DRAFTS
    by_level: tuple[int, ...] = (0,) * LEVELS

    @property
    def most(self) -> int:
        return max(self.by_level)

    @property
    def packed(self) -> int:
        return sum(count << 4 * level for level, count in enumerate(self.by_level))


@dataclass(frozen=True)
class Sharing:
    """How an engine fills its steps."""

    drafter: int = NO_DRAFTS
    most_drafts: int = 0
    is_chosen: bool = False  # that number, by the user
    parallel: int = 1

    @property
    def versions(self) -> int:
        """As `Launch` has them."""
        return (1 << self.most_drafts.bit_length()) - 1

    def drafts(self, manifest: Manifest, sequences: int, position: int) -> Drafts:
        """Each level gets the count with the most tokens in a unit of time, if all the sequences draft alike."""
        most = min(self.most_drafts, manifest.step_tokens // sequences - 1)
        if not self.drafter or not most:
            return Drafts(LEARNED if self.drafter == LEARNED else NO_DRAFTS)
        row, counts = _row_cost(manifest, position), np.arange(most + 1)
        added = row * sequences * counts
        if self.drafter == LEARNED and manifest.learned:
            added = added + manifest.learned.cost * (counts > 0 if manifest.learned.kind == BLOCK_DRAFTER else counts)
        dearest = _DEAREST_IF_CHOSEN if self.is_chosen else _DEAREST
        times = 1 + np.minimum(added / (1 + row * (sequences - 1)), dearest * counts)
        tokens = (np.cumsum(np.cumprod([1, *self._chances(level, most)])) for level in range(LEVELS))
        return Drafts(self.drafter, tuple(int(np.argmax(each / times)) for each in tokens))

    def _chances(self, level: int, count: int) -> NDArray[np.float64]:
        """Of each draft, if those before it are right. A match of the highest level is most often far longer."""
        if self.drafter != LOOKUP:
            return np.full(count, (level + 0.5) / LEVELS)
        lengths = np.arange(count) + (2 * level if level == LEVELS - 1 else level)
        return lengths / (lengths + _MATCH_ODDS)


def _row_cost(manifest: Manifest, position: int) -> float:
    """Each row reads the caches for itself."""
    caches = sum(min(position // every, rows) * size for rows, size, every in manifest.cache_bytes if rows > 1)
    share = caches / (caches + manifest.weight_bytes_per_token + 1)
    return manifest.row_cost * (1 - share) + share
