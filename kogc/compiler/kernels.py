"""Gets a model's kernel: from its `compile` folder, from the cache, or from the pipeline."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kogc.abi.manifest import DrafterRecipe, Manifest, Recipe
from kogc.base import limits
from kogc.base.cache import UnwritableCache, cache_root, digest, entry_for, temporary_cache
from kogc.base.errors import KogcError, count_of
from kogc.base.files import DATA, PACKAGE
from kogc.compiler.model import RANDOM, Model
from kogc.compiler.prompts import is_fast
from kogc.hub.repository import Repository, is_hub_id
from kogc.target import Target
from kogc.toolchain import toolchain_for

if TYPE_CHECKING:
    from kogc.checkpoint import Checkpoint
    from kogc.compiler.folder import Folder

log = logging.getLogger("kogc")


def ranks_of(model: Model, tp: int | None) -> int:
    """The ranks that were asked for; else a `compile` folder's, or the spec's."""
    if tp is not None:
        return count_of("tp", tp, 1, limits.RANKS)
    return model.folder.recipe.tp if model.folder else model.spec.tp


@contextlib.contextmanager
def kernel_of(
    model: Model, target: Target, checkpoint: Checkpoint, binary: bool, own: Manifest | None
) -> Iterator[tuple[Path, Manifest]]:
    """The folder and manifest of the kernel to run, which is a folder's `own` if given. Its files may not last."""
    if not model.folder:
        yield compile_cached(model, target, checkpoint, binary)
    elif own:
        model.folder.check_file(own.binary if binary else own.source)
        yield model.folder.path, own
    else:
        with contextlib.ExitStack() as cleanup:
            yield _rebuilt(model, model.folder, target, binary, cleanup)


def _rebuilt(
    model: Model, folder: Folder, target: Target, binary: bool, cleanup: contextlib.ExitStack
) -> tuple[Path, Manifest]:
    if lacked := folder.manifest and _lacked(folder.manifest, model):
        cause, remedy = f"{folder.path} was not compiled with {lacked[0]}", f"compiling it with {lacked[1]} adds that"
        log.info(f"{cause}, so a kernel generated from its spec runs; {remedy}")
    elif folder.manifest:
        cause, remedy = f"{folder.path} holds host code", "if you trust the folder, --prebuilt runs its own kernel"
        log.info(f"{cause}, so a kernel generated from its spec runs; {remedy}")
    else:
        cause = f"{folder.path} is from {folder.origin}"
        remedy = f"run {folder.upgrade} where there is a compiler and room to write, and use NEW with --prebuilt"
        log.warning(f"{cause}, so a rebuilt kernel runs; {folder.upgrade} saves that for good")
    try:
        try:
            return compile_cached(model, target, None, binary)
        except UnwritableCache:
            cleanup.enter_context(temporary_cache())
            return compile_cached(model, target, None, binary)
    except (KogcError, OSError) as error:
        raise KogcError(f"{cause}, and cannot be rebuilt here: {error}\n  {remedy}") from None


def compile_cached(
    model: Model, target: Target, checkpoint: Checkpoint | None, binary: bool = True
) -> tuple[Path, Manifest]:
    """A hit costs no parsing and no scheduling: the key is made of the inputs, not of the source."""
    stored = model.stored_formats(checkpoint)

    def build(folder: Path) -> None:
        from kogc.compiler import pipeline

        if checkpoint:
            checkpoint.check(model.graph.weights, model.graph.ignored)
        pipeline.build(model, target, stored, folder, binary)

    machine = [dataclasses.asdict(target), binary and toolchain_for(target).recipe(target)]
    context = [model.context, model.context_asked, is_fast(model.prompts, target), model.quantize]
    return _cached([_described(model), model.drafter and _described(model.drafter), context, stored, machine], build)


def _described(model: Model) -> list[object]:
    sources = [(source.name, source.text) for source in model.stored_sources]
    return [sources, model.shipped_sources, model.spec.is_head, model.config.values]


def with_origin(built: Manifest, model: Model, pinned: bool = True) -> Manifest:
    """The manifest, naming the weights by a hub id and never by a path of this machine.

    Unless `pinned`, it adds no commit, since that depends on what this machine has cached.
    It keeps the end tokens of generation_config.json, for weights that come with no such file.
    """
    if (ends := model.eos_tokens()) != dataclasses.replace(model, repository=None).eos_tokens():
        built = dataclasses.replace(built, config={**built.config, "eos_token_id": sorted(ends)})
    stored = model.folder.recipe if model.folder else None
    name, revision = _origin(model, stored, pinned)
    if built.drafter and model.drafter:
        same = stored and stored.drafter and stored.drafter[:3] == built.drafter[:3]
        its_name, its_revision = _origin(model.drafter, stored.drafter if stored and same else None, pinned)
        built = dataclasses.replace(built, drafter=built.drafter._replace(checkpoint=its_name, revision=its_revision))
    defaults: dict[str, Any] = {"draft": model.draft, "draft_tokens": model.draft_tokens, "parallel": model.parallel}
    return dataclasses.replace(built, checkpoint=name, revision=revision, prompts=model.prompts, **defaults)


def _origin(model: Model, stored: Recipe | DrafterRecipe | None, pinned: bool) -> tuple[str | None, str | None]:
    name, revision = model.repository.name if model.repository else model.spec.checkpoint, None
    if stored and not model.repository:
        name, revision = stored.checkpoint, stored.revision
    if not name or os.path.exists(name) or not is_hub_id(name):
        return RANDOM if name == RANDOM else None, None
    return name, revision or (Repository.named(name).cached_commit() if pinned else None)


def own_kernel(model: Model, prebuilt: bool, emulate: bool) -> Manifest | None:
    """A `compile` folder's, if it may run, and has any learned drafter and prompt program that are wanted."""
    own = model.folder.own_kernel(prebuilt, emulate) if model.folder else None
    if not own or not (lacked := _lacked(own, model)):
        return own
    if prebuilt:
        raise KogcError(f"this folder's kernel was not compiled with {lacked[0]}; compile it again with {lacked[1]}")
    return None


def _lacked(built: Manifest, model: Model) -> tuple[str, str] | None:
    """What a kernel lacks, and the option that adds it. Any has lookup."""
    if model.drafter and not _has_drafter(built, model):
        return "that drafter", "this --draft"
    lacks_chunks = is_fast(model.prompts, built.target) and not is_fast(built.prompts, built.target)
    return ("fast prompts", "--prompts fast") if lacks_chunks else None


def _has_drafter(built: Recipe, model: Model) -> bool:
    stored, wanted = built.drafter, model.drafter_recipe
    return built.draft == model.draft and (stored and stored[:3]) == (wanted and wanted[:3])


@functools.cache
def _compiler_digest() -> str:
    files = [
        *PACKAGE.rglob("*.py"),
        *(path for name in ("ir", "templates", "targets") for path in (DATA / name).rglob("*.*")),
    ]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(files))).hexdigest()


def _cached(inputs: object, build: Callable[[Path], None]) -> tuple[Path, Manifest]:
    """A compiled kernel's folder and manifest."""
    checked: Manifest | None = None

    def is_whole(entry: Path) -> bool:
        nonlocal checked
        return (checked := _whole_manifest(entry)) is not None

    entry = entry_for(cache_root(), [_compiler_digest(), inputs], build, is_whole)
    return entry, checked or Manifest.read(entry)


def _whole_manifest(entry: Path) -> Manifest | None:
    try:
        manifest = Manifest.read(entry)
        return manifest if all(digest(entry / name) == expected for name, expected in manifest.files.items()) else None
    except (KogcError, OSError):
        return None
