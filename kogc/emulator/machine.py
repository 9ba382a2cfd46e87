"""Builds a GPU kernel for the host, and launches it on the emulated machine."""

from __future__ import annotations

import ctypes
import platform
import shutil
import sys
import threading
from collections.abc import Mapping
from pathlib import Path

from kogc.abi.structs import Launch
from kogc.base import host
from kogc.base.cache import cached_binaries, digest
from kogc.base.errors import KogcError
from kogc.base.files import DATA
from kogc.emulator.memory import NodeMemory
from kogc.runtime.memory import load_library
from kogc.toolchain import cpu
from kogc.toolchain.process import identity, llvm, run

_MACHINE = DATA / "targets" / "emulator"
_OBJECT, _LIBRARY = "emulated.o", "emulated.so"
_WARP_LANES = {"nvidia": 32, "amd": 64}
_MESSAGE_BYTES = 512


class _Start(ctypes.Structure):
    _fields_ = [("launch", Launch), ("gpu", ctypes.c_uint64)]


class Links(ctypes.Structure):
    """With `hold`, packets between GPUs arrive only when nothing else can move, and each such stall is counted."""

    _fields_ = [(name, ctypes.c_int32) for name in ("hold", "stalls", "held_at_first_stall")]


class EmulatorFault(KogcError):
    """The kernel did something that a GPU would not forgive, or might not."""


def _library(source: Path, vendor: str) -> Path:
    objects, avx2 = [_machine_object(vendor), _kernel_object(source, vendor)], host.has_avx2()
    return cached_binaries(
        [[digest(each) for each in objects], cpu.recipe_for(avx2)],
        lambda folder: cpu.link_library(folder, list(map(str, objects)), _LIBRARY, avx2),
    )[_LIBRARY]


def _kernel_object(source: Path, vendor: str) -> Path:
    if tool := llvm("clang"):
        options = ["-fno-sanitize-thread-func-entry-exit"]
    elif gcc := shutil.which("g++"):
        tool, options = [gcc], ["--param=tsan-instrument-func-entry-exit=0"]
    else:
        raise KogcError("the emulator needs clang or g++: `pip install ziglang`")
    options += ["-x", "c++", "-std=c++20", "-O1", "-fPIC", "-fvisibility=hidden", "-fno-exceptions"]
    options += ["-fno-strict-aliasing", "-fsanitize=thread", "-w", "-c", "-o", _OBJECT]
    headers = [_MACHINE / name for name in (f"{vendor}.h", "common.h", "interface.h")]
    return cached_binaries(
        [[digest(each) for each in (source, *headers)], options, identity(tool)],
        lambda folder: run([*tool, *options, "-include", str(headers[0]), str(source.absolute())], folder),
    )[_OBJECT]


def _machine_object(vendor: str) -> Path:
    """It is the same for all of a vendor's kernels."""
    lanes, avx2 = f"-DKOG_WARP_LANES={_WARP_LANES[vendor]}", host.has_avx2()
    shared = _MACHINE.parent / "cpu" / "base.h", DATA / "templates" / "abi.h"
    inputs = [lanes, *(f"-I{header.parent}" for header in shared), str(_MACHINE / "machine.cpp")]
    return cached_binaries(
        [[digest(each) for each in (*sorted(_MACHINE.glob("*.*")), *shared)], lanes, cpu.recipe_for(avx2)],
        lambda folder: cpu.compile_object(folder, inputs, _OBJECT, avx2),
    )[_OBJECT]


class Emulator:
    """A node of GPUs. Each launch takes the next seed, so a repeated request tries another order."""

    def __init__(self, source: Path, vendor: str) -> None:
        if sys.platform != "linux" or platform.machine() != "x86_64":
            raise KogcError("the emulator runs on x86-64 Linux only")
        if not source.is_file():
            raise KogcError(f"{source}: the emulator needs the kernel's source, which is missing")
        self._library = load_library(_library(source, vendor))
        self._thread: threading.Thread | None = None
        self._message = ctypes.create_string_buffer(_MESSAGE_BYTES)
        self.seed, self.links = 0, Links()

    def start(
        self, launches: Mapping[int, Launch], memory: NodeMemory, blocks: int, threads: int, shared_bytes: int
    ) -> None:
        """`launches` has the arguments for each GPU that takes part."""
        starts = (_Start * len(launches))(*(_Start(launch, gpu) for gpu, launch in launches.items()))
        regions, held = memory.regions(), list(memory.arrays.values())
        self._message.value, self.seed = b"", self.seed + 1
        shape, seed = (len(starts), blocks, threads, shared_bytes), ctypes.c_uint64(self.seed)

        def work() -> None:
            table = ctypes.c_void_p(regions.ctypes.data)
            self._library.emu_run(starts, *shape, table, len(held), seed, ctypes.byref(self.links), self._message)

        self._thread = threading.Thread(target=work, daemon=True)
        self._thread.start()

    def finished(self, wait_seconds: float = 0) -> bool:
        if self._thread:
            self._thread.join(wait_seconds)
        return not (self._thread and self._thread.is_alive())

    def join(self) -> None:
        if self._thread:
            self._thread.join()
            self._thread = None
            if self._message.value:
                raise EmulatorFault(f"the emulator caught a fault (seed {self.seed}): {self._message.value.decode()}")
