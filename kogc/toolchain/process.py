"""Runs compilers."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from kogc.base.errors import KogcError


def zig() -> list[str] | None:
    """The command for the `ziglang` package's clang and lld, if it is installed."""
    return [sys.executable, "-m", "ziglang"] if importlib.util.find_spec("ziglang") else None


def llvm(tool: str) -> list[str] | None:
    """The command for `clang` or `ld.lld`: that of `ziglang`, which the tests use; else ROCm's, else the system's."""
    if command := zig():
        return [*command, tool]
    rocm = Path(os.environ.get("ROCM_PATH") or "/opt/rocm", "llvm", "bin")
    found = shutil.which(tool, path=rocm) or shutil.which(tool)
    return [found] if found else None


def identity(command: Sequence[str]) -> list[object]:
    """Tells one installation of a command's programs from another."""
    if list(command[1:3]) == ["-m", "ziglang"] and (package := importlib.util.find_spec("ziglang")):
        return [stamp(Path(str(package.origin)).with_name("zig"))]  # Python only starts it
    return [stamp(Path(found)) for word in command if (found := shutil.which(word))]


def stamp(file: Path) -> object:
    """Its size and date, since hashing a compiler would take longer than a cached start."""
    try:
        status = file.stat()
    except OSError:
        return None
    return [str(file.resolve()), status.st_size, status.st_mtime_ns]


def run(command: Sequence[str], folder: Path, name: str | None = None) -> None:
    """Run in the folder, on relative paths, so that nothing of this machine's layout gets into the result."""
    shared = str(folder.parent / "zig")  # the default is under the home folder, which may be read-only
    try:
        with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch, _group() as group:
            places = {"ZIG_GLOBAL_CACHE_DIR": shared, "ZIG_LOCAL_CACHE_DIR": shared, "TMPDIR": os.path.abspath(scratch)}
            result = subprocess.run(
                command,
                cwd=folder,
                env=os.environ | places,
                process_group=group,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
            )
    except OSError as error:
        raise KogcError(f"cannot run the compiler `{name or command[0]}`: {error.strerror}") from None
    if result.returncode:
        raise failure(name or Path(command[0]).name, result.stderr)


@contextlib.contextmanager
def _group() -> Iterator[int]:
    """A process group that ends with the block, or with this process however that dies: compilers start others."""
    nowhere, guard = subprocess.DEVNULL, ["/bin/sh", "-c", "read line; kill -s KILL 0"]
    with subprocess.Popen(guard, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere, process_group=0) as leader:
        try:
            yield leader.pid
        finally:
            os.killpg(leader.pid, signal.SIGKILL)


def failure(compiler: str, log: str) -> KogcError:
    errors = [line for line in log.splitlines() if "error" in line.lower()] or log.splitlines()
    return KogcError(f"{compiler} could not build the kernel:\n  " + "\n  ".join(line[:300] for line in errors[:5]))
