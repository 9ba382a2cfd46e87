"""Writes every file that users are given: whole or not at all, never through a link, and never over an input."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from kogc.base.errors import KogcError, printable


def check_output(path: Path, inputs: Iterable[str], start: bytes) -> None:
    """Refuse, before any long work, a file that could not be written or that the command reads.

    `inputs` are files and folders. All in such a folder is input, except earlier output, which begins with `start`.
    """
    with _blaming(path):
        _check_replaceable(path)
        for each in map(Path, filter(os.path.exists, inputs)) if path.exists() else ():
            if each.samefile(path) or (each.samefile(path.parent) and not _starts_with(path, start)):
                raise refusal(path, "is one of this command's inputs")
        (draft := _beside(path)).touch(exist_ok=False)
        draft.unlink()


def write_files(files: Mapping[Path, bytes], removed: Iterable[Path] = ()) -> None:
    """Each file comes by a rename, since a running process may have the old one mapped.

    The first may describe the others, as a manifest does. It is replaced while none of them is there, so not even a
    crash leaves it beside a file that it does not describe. Any failure short of that brings the old files back.
    """
    first, *others = files
    drafts = {path: _beside(path) for path in files}
    kept = {path: _beside(path) for path in (*others, *removed, first) if os.path.lexists(path)}
    with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as undo:
        for path in (*drafts.values(), *kept.values()):
            cleanup.callback(_discard, path)
        for path, data in files.items():
            with _blaming(path):
                _check_replaceable(path)
                _create(drafts[path], data, like=path)
        for path, aside in kept.items() if others else ():
            with _blaming(path):
                undo.callback(_restore, aside, path)
                path.rename(aside)
        for path, draft in drafts.items():
            with _blaming(path):
                if others:
                    undo.callback(_discard, path)
                draft.replace(path)
        undo.pop_all()


def refusal(path: Path, cause: str, remedy: str = "choose another name") -> KogcError:
    return KogcError(f"{printable(str(path))} {cause}, and will not be overwritten; {remedy}")


def refuse_link(path: Path) -> None:
    """A link that came with a download or a clone could point at any of the user's files."""
    if path.is_symlink():
        raise refusal(path, "is a symbolic link", "delete it, or name the place that it points to")


def _check_replaceable(path: Path) -> None:
    refuse_link(path)
    if path.exists() and not path.is_file():
        raise refusal(path, "is not a regular file")
    if path.exists() and not os.access(path, os.W_OK):
        raise refusal(path, "is read-only")


def _create(draft: Path, data: bytes, like: Path) -> None:
    with draft.open("xb") as file:
        if like.exists():
            shutil.copymode(like, draft)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _beside(path: Path) -> Path:
    return path.parent / f".kogc-{os.urandom(8).hex()}"


def _starts_with(path: Path, start: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(start)) == start


def _discard(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _restore(aside: Path, path: Path) -> None:
    with contextlib.suppress(OSError):
        aside.replace(path)


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise KogcError(f"{printable(str(path))}: cannot write it: {error.strerror}") from None
