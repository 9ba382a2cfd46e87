"""The compile cache, in which each entry is a folder named by a hash of everything that decides it.

A kernel's entry is keyed by its spec and by kogc itself, so it is found with no parsing and no scheduling. A binary's
is keyed by its source, flags and toolchain, so it outlives every change to kogc that leaves those alone.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path

from kogc.base.errors import KogcError

_DIGESTS = "digests.json"
_temporary = ContextVar[Path | None]("temporary cache", default=None)


class UnwritableCache(KogcError):
    """An entry is missing, and cannot be added."""


@contextlib.contextmanager
def temporary_cache() -> Iterator[None]:
    """Within this, the thread's cache is a new folder, which is deleted afterwards."""
    import tempfile

    with tempfile.TemporaryDirectory(prefix="kogc-", ignore_cleanup_errors=True) as folder:
        token = _temporary.set(Path(folder))
        try:
            yield
        finally:
            _temporary.reset(token)


def cache_root() -> Path:
    if temporary := _temporary.get():
        return temporary
    if chosen := os.environ.get("KOGC_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "kogc").absolute()


def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def cached_binaries(inputs: object, build: Callable[[Path], None]) -> dict[str, Path]:
    """The files that another program makes, by name. `inputs` must cover every source, flag and tool of `build`."""

    def build_and_list(folder: Path) -> None:
        build(folder)
        (folder / _DIGESTS).write_text(json.dumps(_digests(folder)))

    def is_whole(entry: Path) -> bool:
        try:
            return (entry / _DIGESTS).read_bytes() == json.dumps(_digests(entry)).encode()
        except OSError:
            return False

    return _binaries(entry_for(cache_root() / "binaries", inputs, build_and_list, is_whole))


def _binaries(entry: Path) -> dict[str, Path]:
    return {path.name: path for path in sorted(entry.iterdir()) if path.name != _DIGESTS}


def _digests(entry: Path) -> dict[str, str]:
    return {name: digest(path) for name, path in _binaries(entry).items()}


def entry_for(root: Path, inputs: object, build: Callable[[Path], None], is_whole: Callable[[Path], bool]) -> Path:
    """The entry for these inputs, built if need be. It appears by one rename, so it is whole or absent."""
    entry = root / hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:32]
    if is_whole(entry):
        return entry

    try:
        root.mkdir(parents=True, exist_ok=True)
        with _turn(entry):
            if not is_whole(entry):
                _add(entry, build, is_whole)
    except OSError as error:
        raise UnwritableCache(
            f"{root}: cannot write the compile cache ({error.strerror}); point KOGC_CACHE_DIR at another folder"
        ) from None
    return entry


@contextlib.contextmanager
def _turn(entry: Path) -> Iterator[None]:
    """Saves others from building the same entry. Where the filesystem has no locks, each builds its own."""
    with entry.with_suffix(".lock").open("ab") as lock:
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)  # the system releases it if its holder is killed
            for abandoned in entry.parent.glob(f"{entry.name}.building*"):
                shutil.rmtree(abandoned, ignore_errors=True)
        yield


def _add(entry: Path, build: Callable[[Path], None], is_whole: Callable[[Path], bool]) -> None:
    (staging := entry.with_suffix(f".building{os.urandom(8).hex()}")).mkdir()
    try:
        build(staging)
        if not is_whole(entry):
            shutil.rmtree(entry, ignore_errors=True)
            staging.rename(entry)
    except OSError:
        if not is_whole(entry):  # or another build came first
            raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)
