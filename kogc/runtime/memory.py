"""Large blocks of host memory, and shared libraries."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import mmap
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogc.base.errors import KogcError

_HUGE_PAGE = 2 << 20
_libraries: dict[bytes, ctypes.CDLL] = {}


def allocate(size: int) -> NDArray[np.uint8]:
    """Zeroed memory that is not resident until touched, on huge pages where the system grants them."""
    try:
        memory = mmap.mmap(-1, size + 2 * _HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError):
        raise KogcError(f"cannot allocate {size / 1e9:,.1f} GB; use a smaller model, or a smaller --context") from None
    if size >= _HUGE_PAGE // 4:
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(memory, np.uint8)
    return array[-array.ctypes.data % _HUGE_PAGE :][:size]


def as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    """A contiguous array's own bytes; or one byte if it has none, so that it has an address of its own."""
    return array.reshape(-1).view(np.uint8) if array.size else np.zeros(1, np.uint8)


def load_library(path: Path) -> ctypes.CDLL:
    """The system's loader knows a library by its path, so a file built anew is opened under another spelling."""
    path = path.absolute()
    if (digest := hashlib.sha256(path.read_bytes()).digest()) not in _libraries:
        earlier = sum(Path(library._name) == path for library in _libraries.values())
        try:
            _libraries[digest] = ctypes.CDLL(f"{path.parent}{'/.' * earlier}/{path.name}")
        except OSError as error:
            raise KogcError(f"{path}: cannot load the kernel: {error}") from None
    return _libraries[digest]
