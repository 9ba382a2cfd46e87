"""clang and lld. Those in the `ziglang` package need no GPU and no ROCm."""

from __future__ import annotations

from pathlib import Path

from kogc.base.errors import KogcError
from kogc.target import Target
from kogc.toolchain.process import identity, llvm, run

SOURCE, BINARY = "kernel.hip", "kernel.hsaco"


def needs(target: Target) -> dict[str, str]:
    """The first that knows the chip. The runtime tells only HIP's version, which need not be ROCm's."""
    return {"driver": "HIP 7.0" if target.arch.startswith("gfx95") else "HIP 6.0"}


def recipe(target: Target) -> object:
    return [(command, identity(command[:3])) for command in _commands(target)]


def build(folder: Path, target: Target) -> None:
    for command in _commands(target):
        run(command, folder)
    (folder / "kernel.o").unlink()


def _commands(target: Target) -> list[list[str]]:
    clang, linker = llvm("clang"), llvm("ld.lld")
    if not clang or not linker:
        raise KogcError("AMD targets need clang and lld: `pip install ziglang`, or set ROCM_PATH")
    device = ["-x", "hip", "--cuda-device-only", "-nogpulib", "-nogpuinc", f"--offload-arch={target.arch}"]
    # Packed fp32 arithmetic wants its operands in register pairs, and making those spills.
    options = [
        "-O3",
        "-fno-slp-vectorize",
        "-fno-vectorize",
        "-std=c++20",
        "-fno-strict-aliasing",
        "-ffp-contract=on",  # only within an expression, or a step's width could change its bits
        "-fuse-cuid=none",
        "-mcode-object-version=5",
    ]
    options += ["-mllvm", "-disable-machine-licm"]  # it would keep every phase's constants in registers at once
    # With their results in one vector, each of a batch's polls would wait for the one before.
    options += ["-mllvm", "-disable-promote-alloca-to-vector"]
    return [
        [*clang, *device, *options, "-S", SOURCE, "-o", "kernel.s"],
        [*clang, "-target", "amdgcn-amd-amdhsa", f"-mcpu={target.arch}", "-c", "kernel.s", "-o", "kernel.o"],
        [*linker, "-shared", "--no-undefined", "kernel.o", "-o", BINARY],
    ]
