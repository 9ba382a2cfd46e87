"""NVRTC, from the `nvidia-cuda-nvrtc` package. It needs no GPU and no driver."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from kogc.errors import KogcError
from kogc.target import Target
from kogc.toolchain.process import failure, stamp

SOURCE, BINARY = "kernel.cu", "kernel.cubin"


def _nvrtc() -> tuple[Any, int]:
    try:
        from cuda.bindings import nvrtc

        return nvrtc, nvrtc.nvrtcVersion()[1]
    except (ImportError, RuntimeError, OSError):
        raise KogcError("NVIDIA targets need NVRTC: `pip install cuda-python nvidia-cuda-nvrtc` (on Linux)") from None


def needs(target: Target) -> dict[str, str]:
    # A cubin loads on any driver of its compiler's major version, or later.
    return {"driver": f"CUDA {_nvrtc()[1]}.0"}


def recipe(target: Target) -> object:
    nvrtc, _ = _nvrtc()
    from cuda.pathfinder import load_nvidia_dynamic_lib

    library = load_nvidia_dynamic_lib("nvrtc").abs_path  # the one that the bindings have loaded
    return [_options(target), nvrtc.nvrtcVersion()[1:], library and stamp(Path(library))]


def _options(target: Target) -> list[str]:
    # Without the last, NVRTC 13.0 takes a generic lambda for host code.
    return [f"--gpu-architecture={target.arch}", "--std=c++17", "-default-device"]


def build(folder: Path, target: Target) -> None:
    nvrtc, _ = _nvrtc()

    def checked(result: tuple[Any, ...]) -> Any:
        if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise failure("NVRTC", result[0].name)
        return result[-1]

    def fetch(what: str) -> bytes:
        buffer = bytearray(checked(getattr(nvrtc, f"nvrtcGet{what}Size")(program)))
        checked(getattr(nvrtc, f"nvrtcGet{what}")(program, buffer))
        return bytes(buffer)

    program = checked(nvrtc.nvrtcCreateProgram((folder / SOURCE).read_bytes(), SOURCE.encode(), 0, [], []))
    try:
        options = [option.encode() for option in _options(target)]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise failure("NVRTC", fetch("ProgramLog").decode(errors="replace"))
        (folder / "kernel.ptx").write_bytes(fetch("PTX").rstrip(b"\0"))
        (folder / BINARY).write_bytes(fetch("CUBIN"))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
