"""Gets a model's kernel from the cache or the pipeline, and writes `compile` folders."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING

from kogc import limits, manifest
from kogc.cache import cached, read_intact
from kogc.errors import KogcError, count_of
from kogc.manifest import Manifest
from kogc.model import Model
from kogc.target import Target
from kogc.toolchain import toolchain_for

if TYPE_CHECKING:
    from kogc.checkpoint import Checkpoint


def ranks_of(model: Model, tp: int | None) -> int:
    """The ranks that were asked for; else a `compile` folder's, or the spec's."""
    if tp is not None:
        return count_of("tp", tp, 1, limits.RANKS)
    return model.compiled[1].tp if model.compiled else model.spec.tp


def compile_cached(
    model: Model, target: Target, checkpoint: Checkpoint | None, binary: bool = True
) -> tuple[Path, Manifest]:
    """A hit costs no parsing and no scheduling: the key is made of the inputs, not of the source."""
    stored = checkpoint.formats() if checkpoint else {}

    def build(folder: Path) -> None:
        from kogc import pipeline

        if checkpoint:
            checkpoint.check(model.graph.weights, model.graph.ignored)
        pipeline.build(model, target, stored, folder, binary)

    sources = [(Path(source.name).name, source.text) for source in model.spec.sources]
    machine = [dataclasses.asdict(target), binary and toolchain_for(target).recipe(target)]
    return cached([sources, model.config.values, model.context, stored, machine], build)


def hub_id_of(model: Model) -> str | None:
    """What a manifest may say of the weights: a hub id, but never a path of this machine."""
    if model.repository:
        return None if model.repository.local else model.repository.name
    return model.spec.checkpoint if model.spec.checkpoint and not os.path.isdir(model.spec.checkpoint) else None


def folder_contents(model: Model, entry: Path, built: Manifest) -> dict[str, bytes]:
    """The files of a `compile` folder, the manifest last."""
    described = dataclasses.replace(built, checkpoint=hub_id_of(model))
    return {name: (entry / name).read_bytes() for name in built.files} | {manifest.FILE: described.text().encode()}


def outdated(folder: Path, contents: dict[str, bytes], built: Manifest) -> list[str]:
    """What differs in a folder. Binaries vary with the toolchain, so their own manifest vouches for them."""
    try:
        found = read_intact(folder)
    except KogcError as error:
        return [str(error)]
    source = folder / built.source
    stale = [] if source.is_file() and source.read_bytes() == contents[built.source] else [f"{source} is out of date"]
    if dataclasses.replace(found, files=built.files).text().encode() != contents[manifest.FILE]:
        stale.append(f"{folder / manifest.FILE} is out of date")
    return stale


def write_contents(folder: Path, contents: dict[str, bytes]) -> None:
    """Replace kogc's own files, each by a rename, since a running process may have the old binary mapped."""
    try:
        earlier = Manifest.read(folder).files if (folder / manifest.FILE).exists() else {}
    except KogcError as error:
        if not any(folder.glob("kernel.*")):
            raise KogcError(f"{error}; it will not be overwritten, so choose another folder") from None
        earlier = dict.fromkeys(contents, "")
    if strangers := [name for name in contents if name not in (*earlier, manifest.FILE) and (folder / name).exists()]:
        raise KogcError(
            f"{folder / strangers[0]} was not written by kogc, and will not be overwritten; choose another folder"
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, data in contents.items():
            (folder / f".{name}.new").write_bytes(data)
        for name in reversed(contents):  # the manifest first, so that an interrupted write is known as ours
            (folder / f".{name}.new").replace(folder / name)
        for name in earlier.keys() - contents.keys():
            if name.startswith("kernel.") and Path(name).name == name:
                (folder / name).unlink(missing_ok=True)
    except OSError as error:
        raise KogcError(f"{folder}: cannot write there: {error.strerror}") from None
