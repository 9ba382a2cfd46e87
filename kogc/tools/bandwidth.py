"""Measures this machine's read bandwidth."""

from __future__ import annotations

import ctypes
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kogc.base.files import DATA
from kogc.runtime.memory import allocate
from kogc.target import load_target
from kogc.toolchain import cpu

_BYTES = 512 << 20  # far beyond any cache
_STREAMS = (1, 2, 4, 8)
_PASSES = 5


class BandwidthProbe:
    def __init__(self, threads: int) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(scratch, "probe")).mkdir()
            shutil.copy(DATA / "targets" / "cpu" / "bandwidth.cpp", folder / cpu.SOURCE)
            cpu.build(folder, load_target("cpu"))
            self._scan = ctypes.CDLL(str(folder / cpu.BINARY)).kog_scan
        self._scan.argtypes = [ctypes.c_void_p, ctypes.c_long, ctypes.c_int]
        self._threads, self._memory = threads, allocate(_BYTES)
        self._memory[:] = 1

    def measure(self) -> float:
        """Bytes a second: the median of a few passes, at the best number of streams for each thread."""
        with ThreadPoolExecutor(self._threads) as pool:
            return max(statistics.median(self._pass(pool, streams) for _ in range(_PASSES)) for streams in _STREAMS)

    def _pass(self, pool: ThreadPoolExecutor, streams: int) -> float:
        share = _BYTES // self._threads // 4096 * 4096
        each = share // streams // 4096 * 4096 - 4096 + 320  # staggered, so that streams use different cache sets
        start = time.perf_counter()
        list(pool.map(lambda i: self._scan(self._memory.ctypes.data + i * share, each, streams), range(self._threads)))
        return each * streams * self._threads / (time.perf_counter() - start)
