"""Builds a GPU kernel for the host, and launches it on the emulated machine."""

from __future__ import annotations

import ctypes
import platform
import shutil
import sys
import threading
from collections.abc import Mapping
from pathlib import Path

from kogc import host
from kogc.cache import cached_folder, digest
from kogc.emulator.memory import NodeMemory
from kogc.errors import KogcError
from kogc.files import DATA
from kogc.runtime.abi import Launch
from kogc.runtime.memory import load_library
from kogc.toolchain import cpu
from kogc.toolchain.process import llvm, run

_MACHINE = DATA / "targets" / "emulator"
_LIBRARY = "emulated.so"
_WARP_LANES = {"nvidia": 32, "amd": 64}
_MESSAGE_BYTES = 512


class _Start(ctypes.Structure):
    _fields_ = [("launch", Launch), ("gpu", ctypes.c_uint64)]


class Links(ctypes.Structure):
    """With `hold`, packets between GPUs arrive only when nothing else can move, and each such stall is counted."""

    _fields_ = [(name, ctypes.c_int32) for name in ("hold", "stalls", "held_at_first_stall")]


class EmulatorFault(KogcError):
    """The kernel did something that a GPU would not forgive, or might not."""


def _build(source: Path, vendor: str, folder: Path) -> None:
    if command := llvm("clang"):
        command += ["-fno-sanitize-thread-func-entry-exit"]
    elif gcc := shutil.which("g++"):
        command = [gcc, "--param=tsan-instrument-func-entry-exit=0"]
    else:
        raise KogcError("the emulator needs clang or g++: `pip install ziglang`")
    options = ["-std=c++20", "-O1", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-strict-aliasing"]
    hooked = ["-fsanitize=thread", "-w", "-include", str(_MACHINE / f"{vendor}.h")]
    run([*command, "-x", "c++", *options, *hooked, "-c", str(source.absolute()), "-o", "kernel.o"], folder)
    cpu.link_library(folder, [str(_machine_object(vendor)), "kernel.o"], _LIBRARY, host.has_avx2())
    (folder / "kernel.o").unlink()


def _machine_object(vendor: str) -> Path:
    """It is the same for all of a vendor's kernels."""
    inputs, name = [f"-DKOG_WARP_LANES={_WARP_LANES[vendor]}", str(_MACHINE / "machine.cpp")], "machine.o"
    entry = cached_folder(
        ["emulator", vendor, host.has_avx2(), cpu.compiler()],
        lambda folder: cpu.compile_object(folder, inputs, name, host.has_avx2()),
        lambda folder: (folder / name).is_file(),
    )
    return entry / name


class Emulator:
    """A node of GPUs. Each launch takes the next seed, so a repeated request tries another order."""

    def __init__(self, source: Path, vendor: str) -> None:
        if sys.platform != "linux" or platform.machine() != "x86_64":
            raise KogcError("the emulator runs on x86-64 Linux only")
        if not source.is_file():
            raise KogcError(f"{source}: the emulator needs the kernel's source, which is missing")
        folder = cached_folder(
            ["emulated", digest(source), vendor, host.has_avx2()],
            lambda folder: _build(source, vendor, folder),
            lambda folder: (folder / _LIBRARY).is_file(),
        )
        self._library = load_library(folder / _LIBRARY)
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
