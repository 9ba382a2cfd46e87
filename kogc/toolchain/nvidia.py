"""NVRTC, from NVIDIA's wheels. It needs no GPU and no driver.

A cubin loads on any driver of its compiler's major version, or later. So CUDA 12's NVRTC is preferred: a node's tenant
often cannot update its driver.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.metadata
import sys
from pathlib import Path
from typing import NamedTuple

from kogc.base.errors import KogcError
from kogc.target import Target
from kogc.toolchain import nvrtc
from kogc.toolchain.process import run, stamp

SOURCE, BINARY = "kernel.cu", "kernel.cubin"
_WHEELS = {
    "nvidia-cuda-nvrtc-cu12": "nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
    "nvidia-cuda-nvrtc": "nvidia/cu13/lib/libnvrtc.so.13",
}
# Of NVRTC, to know each later sm_N.
_FIRST_RELEASES = {100: (12, 8), 101: (12, 8), 103: (12, 9), 110: (13, 0), 120: (12, 8), 121: (12, 9)}


class _Nvrtc(NamedTuple):
    library: Path
    version: tuple[int, ...]


def needs(target: Target) -> dict[str, str]:
    major, minor = max((_nvrtc(target).version[0], 0), _first_release(target))
    return {"driver": f"CUDA {major}.{minor}"}


def recipe(target: Target) -> object:
    chosen = _nvrtc(target)
    return [_options(target), chosen.version, stamp(chosen.library)]


def build(folder: Path, target: Target) -> None:
    command = [sys.executable, "-P", "-S", nvrtc.__file__, str(_nvrtc(target).library)]
    run([*command, SOURCE, "kernel.ptx", BINARY, *_options(target)], folder, "NVRTC")


def _options(target: Target) -> list[str]:
    # Which products NVRTC would fuse with sums depends on the code around them, and so on a step's width.
    # Without the last, NVRTC 13.0 takes a generic lambda for host code.
    options = [f"--gpu-architecture={target.arch}", "--std=c++17", "--fmad=false", "-default-device"]
    # The two kernels side by side, which earlier releases were not tried with. With NVRTC's own option of this name,
    # the same source gives other code from one run to the next.
    if _nvrtc(target).version >= (12, 9):
        options += ["--ptxas-options=--split-compile=2"]
    # For these chips, ptxas otherwise overlaps quantised tiles' work until it spills.
    return options + ["--ptxas-options=--register-usage-level=2"] * (not 90 <= target.sm < 120)


def _first_release(target: Target) -> tuple[int, int]:
    return _FIRST_RELEASES.get(target.sm, (12, 0))


def _nvrtc(target: Target) -> _Nvrtc:
    if not (installed := _installed()):
        raise KogcError("NVIDIA targets need NVRTC: `pip install nvidia-cuda-nvrtc-cu12` (on Linux)")
    major, minor = first = _first_release(target)
    if not (suited := [each for each in installed if each.version >= first]):
        wheel = next(name for name, library in _WHEELS.items() if library.endswith(f".{major}"))
        raise KogcError(
            f"{target.arch} needs NVRTC {major}.{minor} or later, but this one is "
            f"{'.'.join(map(str, installed[-1].version))}; `pip install -U {wheel}`"
        )
    return suited[0]


@functools.cache
def _installed() -> list[_Nvrtc]:
    """The wheels', oldest first; or else a toolkit's."""
    found = []
    for name, file in _WHEELS.items():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            wheel = importlib.metadata.distribution(name)
            if (library := Path(str(wheel.locate_file(file))).absolute()).is_file():
                found.append(_Nvrtc(library, tuple(map(int, wheel.version.split(".")[:2]))))
    if not found:
        with contextlib.suppress(ImportError, RuntimeError, OSError):
            from cuda.pathfinder import load_nvidia_dynamic_lib

            path, major, minor = load_nvidia_dynamic_lib("nvrtc").abs_path, ctypes.c_int(), ctypes.c_int()
            ctypes.CDLL(path).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
            found.append(_Nvrtc(Path(path), (major.value, minor.value)))
    return found
