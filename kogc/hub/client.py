"""huggingface_hub, which fetches and caches. A model is `owner/name` or `owner/name@revision`.

Importing its client would take a fifth of a cached start, so what is already in its cache is found by the cache's
documented layout.
"""

from __future__ import annotations

import contextlib
import logging
import os
from pathlib import Path

from kogc.base.errors import KogcError, printable

log = logging.getLogger("kogc")
_unconfirmed: set[Path] = set()  # snapshots about which the hub has given this process no answer


def cached_snapshot(model: str) -> Path | None:
    from huggingface_hub.constants import HF_HUB_CACHE

    repo, _, revision = model.partition("@")
    root, revision = Path(HF_HUB_CACHE, f"models--{repo.replace('/', '--')}"), revision or "main"
    try:
        reference = root / "refs" / revision
        commit = reference.read_text().strip() if reference.is_file() else revision
        return snapshot if commit and (snapshot := root / "snapshots" / commit).is_dir() else None
    except (OSError, ValueError):
        return None


def is_known_absent(snapshot: Path, name: str) -> bool:
    return os.path.exists(_absence(snapshot, name))


def download(model: str, snapshot: Path | None, name: str) -> Path | None:
    """None only if the hub has no such file, by a 404 or by its own listing."""
    from huggingface_hub import hf_hub_download

    repo, _, revision = model.partition("@")
    if snapshot and (listed := _listing(repo, snapshot)) is not None and name not in listed:
        return _note_absent(snapshot, name)
    try:
        return Path(hf_hub_download(repo, name, revision=snapshot.name if snapshot else revision or None))
    except Exception as error:  # the hub's HTTP client and its errors change from release to release
        if cause := _failure(error, revision):
            raise KogcError(f"{model}: cannot fetch {name}: {cause}") from None
    return _note_absent(snapshot, name) if snapshot else None


def download_if_left_out(model: str, snapshot: Path, name: str) -> Path | None:
    """For a model that is in the cache, and must start whatever the state of the hub.

    `hf download` leaves a listing, and a snapshot that was copied here is whole. But another program may have picked
    out files, which it leaves as links with no listing. Then the hub is asked once, with no retries.
    """
    from huggingface_hub.constants import HF_HUB_OFFLINE

    repo = model.partition("@")[0]
    if _listing(repo, snapshot) is None:
        if HF_HUB_OFFLINE or snapshot in _unconfirmed or not any(path.is_symlink() for path in snapshot.iterdir()):
            return None

        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        try:
            get_hf_file_metadata(hf_hub_url(repo, name, revision=snapshot.name))
        except Exception as error:
            if not (cause := _failure(error, snapshot.name)):
                return _note_absent(snapshot, name)
            _unconfirmed.add(snapshot)
            log.warning(f"{model}: using the files in the cache, with no word on whether it has more: {cause}")
            return None
    return download(model, snapshot, name)


def list_files(model: str) -> list[str]:
    from huggingface_hub import HfApi

    repo, _, revision = model.partition("@")
    snapshot = cached_snapshot(model)
    try:
        return HfApi().list_repo_files(repo, revision=snapshot.name if snapshot else revision or None)
    except Exception as error:
        raise KogcError(
            f"{model}: cannot list its files: {_failure(error, revision) or 'there is no such model'}"
        ) from None


def _listing(repo: str, snapshot: Path) -> set[str] | None:
    if not os.path.isdir(snapshot.parents[1] / "trees"):
        return None

    from huggingface_hub import errors, get_cached_repo_tree

    try:
        return {file.path for file in get_cached_repo_tree(repo, revision=snapshot.name)}
    except errors.CachedRepoTreeNotFoundError:
        return None


def _absence(snapshot: Path, name: str) -> Path:
    return snapshot.parents[1] / ".no_exist" / snapshot.name / name


def _note_absent(snapshot: Path, name: str) -> Path | None:
    """The client notes only a 404 that has the hub's own headers, which a mirror's lacks. Gives no path."""
    with contextlib.suppress(OSError):
        _absence(snapshot, name).parent.mkdir(parents=True, exist_ok=True)
        _absence(snapshot, name).touch()
    return None


def _failure(error: BaseException, revision: str) -> str | None:
    """Why a request failed, or None if it found that the file does not exist."""
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return "the model is gated; accept its terms on huggingface.co, then run `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"the hub has no revision `{revision}` of it"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "there is no such folder here, and no such model on the hub (a private one needs `hf auth login`)"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    words = printable(str(error).strip().partition("\n")[0])[:300] or type(error).__name__
    if not isinstance(error, errors.HfHubHTTPError):
        is_network = type(error).__module__.startswith("http")
        return f"the hub cannot be reached ({words})" if is_network else words
    if (status := error.response.status_code) == 404:
        return None
    said = f" ({printable(error.server_message[:300])})" if error.server_message else ""
    remedy = (
        "check that your token may read this model (`hf auth login`)" if status in (401, 403) else "try again later"
    )
    return f"the hub answers {status} {error.response.reason_phrase}{said}; {remedy}"
