"""What both vendors' warps run on: memory in which every word has arrived, and the account of their work."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Lanes = Any  # a uint32 for each lane, or one for all of them
Words = NDArray[np.uint32]
WORD = 0xFFFFFFFF
# An address is a region's number, and then 40 bits of offset. Regions other than these hold zeros.
IMAGE, INPUTS, CHANNELS, PEER_BUFFER, ARGUMENTS, OTHERS = (number << 40 for number in range(1, 7))
TAG = 0x3F800001  # every word of a channel: the value 1 with the first step's tag, and either half of a wide word
_SHARED_BYTES, _MOST_INSTRUCTIONS = 1 << 18, 3_000_000


class Unknown(Exception):
    """The machine code does something that the walk does not model."""


class Symbol(NamedTuple):
    offset: int  # in the image
    bytes: int


@dataclass
class Work:
    """One warp's, so far."""

    instructions: int = 0
    loads: int = 0  # from global memory, each of which was issued only after the one before had arrived
    cycles: int = 0

    def issue(self, text: str, cycles: int) -> None:
        self.instructions, self.cycles = self.instructions + 1, self.cycles + cycles
        if self.instructions > _MOST_INSTRUCTIONS:
            raise Unknown(f"a warp spins without end, at `{text}`")


class Kernel(Protocol):
    image: bytearray  # its tables
    symbols: dict[str, Symbol]
    megahertz: int
    load_cycles: int  # of one from global memory

    def warp(self, number: int, memory: Memory, work: Work) -> Iterator[None]:
        """Runs one consumer warp of block 0, and pauses at each barrier."""


def table_name(symbol: str) -> str:
    """Without its namespace, as C++ mangles that."""
    return re.sub(r"^_ZN.*3kogL?\d+(\w+)E$", r"\1", symbol)


@functools.lru_cache(maxsize=4096)
def lanes_of(mask: int, count: int) -> NDArray[np.bool_]:
    return np.unpackbits(np.frombuffer(mask.to_bytes(count // 8, "little"), np.uint8), bitorder="little").view(bool)


def mask_of(lanes: Any, count: int) -> int:
    if not np.ndim(lanes):
        return (1 << count) - 1 if lanes else 0
    return int.from_bytes(np.packbits(lanes, bitorder="little").tobytes(), "little")


def joined(low: Lanes, high: Lanes) -> Any:
    return np.uint64(high) << np.uint64(32) | np.uint64(low)


def halves(value: Any) -> tuple[Lanes, Lanes]:
    return value.astype(np.uint32), (value >> 32).astype(np.uint32)


def first_active(values: Any, mask: int) -> int:
    return int(values[(mask & -mask).bit_length() - 1] if np.ndim(values) else values)


class Memory:
    def __init__(
        self,
        image: bytes,
        arguments: bytes,
        inputs: bytes,
        on_table: Callable[[int], None],
        channels: Words | None = None,
    ) -> None:
        """`on_table` hears the offset of each load from the image. `channels` are their words, if not all TAG."""
        self.arguments, self._on_table = arguments, on_table
        backed = {IMAGE: image, INPUTS: inputs, ARGUMENTS: arguments}
        self._words = {
            at: np.frombuffer(data + bytes(67 - (len(data) + 3) % 4), np.uint32) for at, data in backed.items()
        }
        self._words |= {} if channels is None else {CHANNELS: channels}
        self.shared = np.zeros(_SHARED_BYTES // 4, np.uint32)
        self.touched: set[int] = set()  # sectors of 32 bytes

    def load(self, addresses: Any, mask: int, words: int) -> list[Lanes]:
        """From global memory. All active lanes read one region."""
        first = first_active(addresses, mask)
        if (region := first >> 40 << 40) == IMAGE:
            self._on_table(first - IMAGE)
        if region in self._words:
            at = ((addresses - np.uint64(region)) >> np.uint64(2)).astype(np.int64)
            return [self._words[region].take(at + i, mode="clip") for i in range(words)]
        has_arrived = region in (CHANNELS, PEER_BUFFER) and first != CHANNELS  # that is the block's count of writes
        return [np.uint32(TAG * has_arrived)] * words

    def read(self, addresses: Lanes, size: int) -> list[Lanes]:
        """From shared memory. Idle lanes' addresses may be anything."""
        found = [self.shared.take((addresses >> 2) + i, mode="clip") for i in range(max(size // 4, 1))]
        return found if size >= 4 else [found[0] >> (addresses % 4 * 8) & np.uint32((1 << 8 * size) - 1)]

    def write(self, addresses: Lanes, active: NDArray[np.bool_], values: list[Lanes], size: int) -> None:
        at = np.broadcast_to(addresses, active.shape)[active]
        if size < 4:
            self.shared.view(f"u{size}")[at // size] = np.broadcast_to(values[0], active.shape)[active]
        for i, value in enumerate(values if size >= 4 else ()):
            self.shared[(at >> 2) + i] = value[active] if np.ndim(value) else value

    def add(self, addresses: Lanes, active: NDArray[np.bool_], value: Lanes) -> None:
        at, value = (np.broadcast_to(each, active.shape)[active] for each in (addresses, value))
        np.add.at(self.shared, at >> 2, value)
