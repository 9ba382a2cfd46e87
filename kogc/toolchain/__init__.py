"""Source -> machine code. Each vendor's module is imported only when its target is used."""

from __future__ import annotations

import hashlib
import importlib
import shutil
from pathlib import Path
from typing import Protocol, cast

from kogc.base.cache import cached_binaries
from kogc.target import Target


class Toolchain(Protocol):
    SOURCE: str
    BINARY: str

    def needs(self, target: Target) -> dict[str, str]:
        """What a machine must have to run the result."""

    def recipe(self, target: Target) -> object:
        """All that decides a binary besides its source: the flags, and which tools. It runs none of them."""

    def build(self, folder: Path, target: Target) -> None:
        """Compile the folder's SOURCE to its BINARY, leaving the assembly beside them."""


def toolchain_for(target: Target) -> Toolchain:
    return cast(Toolchain, importlib.import_module(f"kogc.toolchain.{target.vendor}"))


def compiled(source: bytes, target: Target) -> dict[str, Path]:
    """The source, its binary and its assembly, in the cache."""
    toolchain = toolchain_for(target)

    def build(folder: Path) -> None:
        (folder / toolchain.SOURCE).write_bytes(source)
        toolchain.build(folder, target)

    return cached_binaries([hashlib.sha256(source).hexdigest(), toolchain.recipe(target)], build)


def compile_into(folder: Path, source: bytes, target: Target) -> None:
    for name, path in compiled(source, target).items():
        shutil.copy(path, folder / name)
