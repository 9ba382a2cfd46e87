"""The system's C++ compiler, or else the one in the `ziglang` package."""

from __future__ import annotations

import os
import shlex
import shutil
from pathlib import Path

from kogc.base import host
from kogc.base.errors import KogcError
from kogc.target import Target
from kogc.toolchain.process import identity, run, zig

SOURCE, BINARY = "kernel.cpp", "kernel.so"
_FLAGS = [
    "-std=c++17", "-O2", "-ftree-vectorize", "-g0", "-fPIC", "-pthread", "-fvisibility=hidden",
    "-fno-exceptions", "-fno-rtti", "-fwrapv", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=on",
    "-w", "-Wno-psabi",
]  # fmt: skip


def needs(target: Target) -> dict[str, str]:
    if target.arch not in ("native", "avx2", "portable"):
        raise KogcError(f"unknown CPU arch `{target.arch}`; write native, avx2 or portable")
    avx2 = target.arch == "avx2" or (target.arch == "native" and host.has_avx2())
    return {"platform": host.platform_name(), "features": host.AVX2 if avx2 else ""}


def recipe(target: Target) -> object:
    return recipe_for(bool(needs(target)["features"]))


def recipe_for(avx2: bool) -> object:
    return [_command(avx2), identity(compiler()), host.platform_name()]


def build(folder: Path, target: Target) -> None:
    link_library(folder, [SOURCE], BINARY, bool(needs(target)["features"]))


def link_library(folder: Path, inputs: list[str], output: str, avx2: bool) -> None:
    run([*_command(avx2), "-shared", *inputs, "-o", output, "-lm"], folder)


def compile_object(folder: Path, inputs: list[str], output: str, avx2: bool) -> None:
    run([*_command(avx2), "-c", *inputs, "-o", output], folder)


def _command(avx2: bool) -> list[str]:
    return [*compiler(), *_FLAGS, *(f"-m{feature}" for feature in host.AVX2.split() if avx2)]


def compiler() -> list[str]:
    if chosen := shlex.split(os.environ.get("CXX", "")):
        return chosen
    if found := next(filter(None, map(shutil.which, ("c++", "g++", "clang++"))), None):
        return [found]
    if command := zig():
        return [*command, "cc", "-mcpu=baseline"]  # its default is this very processor
    raise KogcError("no C++ compiler was found; install one, or `pip install ziglang`")
