"""What a launch is to do, as data: its sequences, its token slots, and the ranges of steps that take them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogc.abi.manifest import Manifest
from kogc.abi.sampling import Sampling
from kogc.abi.structs import SEQUENCE, STEP_RANGE, TOKEN_SLOT

Slots = NDArray[Any]  # of TOKEN_SLOT


def slots_of(sequence: int, first_pos: int, tokens: Sequence[int] | NDArray[np.int32]) -> Slots:
    slots = np.zeros(len(tokens), TOKEN_SLOT)
    slots["sequence"], slots["pos"], slots["token"] = sequence, first_pos + np.arange(len(tokens)), tokens
    return slots


class Steps:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._sequences: list[tuple[Sequence[int], Sampling]] = []
        self._ranges: list[tuple[int, ...]] = []
        self._slots: list[Slots] = []
        self.count = self.outputs = 0  # of steps, and of the rows that they sample
        self.decoded = range(0)  # the last run of decoding steps

    def sequence(self, state: Sequence[int], sampling: Sampling) -> int:
        """Its number, for its slots. `state` has an address in each rank."""
        self._sequences.append((state, sampling))
        return len(self._sequences) - 1

    def add(self, slots: Slots, samples: bool, together: bool = True, further: int = 0) -> None:
        """Steps that take these slots, as many at once as they can unless not `together`.

        Then in each of so many `further` steps, the last step's slots go on with the tokens that they sampled.
        """
        if not len(slots):
            return
        program = len(self._manifest.programs) - 1 if together and len(slots) > 1 else 0
        tokens = self._manifest.programs[program].tokens
        steps, first_slot = -(-len(slots) // tokens) + further, sum(map(len, self._slots))
        self._ranges.append((program, self.count, steps, first_slot, len(slots), samples))
        self._slots.append(numbered := slots.copy())
        if samples:
            numbered["output"] = self.outputs + np.arange(len(slots))
            self.outputs += len(slots) + further * ((len(slots) - 1) % tokens + 1)
        if program == 0:
            self.decoded = range(
                self.decoded.start if self.decoded.stop == self.count else self.count, self.count + steps
            )
        self.count += steps

    def state(self, rank: int) -> int:
        """The address from which the sequences' states are counted."""
        return self._sequences[0][0][rank]

    def tables(self, rank: int) -> dict[str, NDArray[Any]]:
        """By the names of `Launch`'s pointers to them. One after another, they keep each other aligned."""
        sequences = np.zeros(len(self._sequences), SEQUENCE)
        for number, (state, each) in enumerate(self._sequences):
            top_k = each.top_k if each.top_k < self._manifest.vocab else 0
            sequences[number] = state[rank] - self.state(rank), each.seed, each.temperature, each.top_p, top_k, 0
        slots, ranges = np.concatenate(self._slots), np.array(self._ranges, STEP_RANGE)
        return {"sequences": sequences, "slots": slots, "ranges": ranges}
