"""`--draft`, `--draft-tokens` and `--parallel`, checked, and resolved to a model with its drafter."""

from __future__ import annotations

import fnmatch
import logging
import os
from dataclasses import replace

from kogc.abi.manifest import FILE
from kogc.abi.structs import MOST_DRAFTS, SEQUENCES
from kogc.base.errors import KogcError, count_of, printable
from kogc.compiler.folder import Folder, pinned, todays_spec
from kogc.compiler.model import RANDOM, Model, PathLike, resolve
from kogc.hub.repository import Repository
from kogc.spec.config import Config

log = logging.getLogger("kogc")
KINDS = ("auto", "off", "lookup", "mtp")
_MOST_PADDING = 1 / 16  # of a vocabulary, by which two sizes of one family may differ


def with_drafting(
    model: Model, draft: PathLike = "auto", tokens: int | None = None, parallel: int | None = None, weights: bool = True
) -> Model:
    """What is not given is a `compile` folder's own. `auto` gives lookup here, and `with_own_head` may do better.

    Without `weights`, a drafter need not have any.
    """
    if not isinstance(draft, str | os.PathLike) or not draft:
        raise KogcError(f"draft must be {', '.join(KINDS)}, or a model, not {draft!r}")
    if folder := model.folder:
        tokens = folder.recipe.draft_tokens if tokens is None else tokens
        parallel = folder.recipe.parallel if parallel is None else parallel
    tokens = None if tokens is None else count_of("draft_tokens", tokens, 0, MOST_DRAFTS)
    parallel = 1 if parallel is None else count_of("parallel", parallel, 1, SEQUENCES)
    model = replace(model, draft="lookup", draft_tokens=tokens, parallel=parallel)
    if draft == "auto":
        return _as_stored(model, folder, weights) if folder else model
    if draft in ("off", "lookup"):
        return replace(model, draft=str(draft))
    if draft == "mtp":
        return _with_head(model)
    try:
        drafter = resolve(draft, RANDOM if model.random else None, weights=weights)
    except KogcError as error:
        raise KogcError(f"--draft takes {', '.join(KINDS)}, or a model: {error}") from None
    if weights and not (drafter.repository or drafter.random):
        raise KogcError(f"the drafter {printable(os.fspath(draft))} names no weights; give its checkpoint to --draft")
    if not drafter.spec.carry:
        _check_tokens(model, drafter)
    return replace(model, draft="model", drafter=replace(drafter, folder=None))


def as_at_hand(model: Model, draft: str, tokens: int | None, parallel: int | None) -> Model:
    """For a command that needs no weights. It looks for an MTP head only in a checkpoint that is on this machine."""
    model = with_drafting(model, draft, tokens, parallel, weights=False)
    if not model.has_weights_here():
        return model
    check_head(model)
    return (draft == "auto" and with_own_head(model)) or model


def with_own_head(model: Model) -> Model | None:
    """If its checkpoint, which must be at hand, has an MTP head. A `compile` folder must have been built with it."""
    wanted = model.spec.mtp and not model.drafter and (not model.folder or model.folder.recipe.draft == "mtp")
    return _with_head(model) if wanted and not model.random and _holds_head(model) else None


def check_head(model: Model) -> None:
    """It reads the checkpoint's headers."""
    if model.draft == "mtp" and not model.random and not _holds_head(model):
        name, pattern = model.repository and model.repository.name, model.spec.head_tensors
        raise KogcError(f"{name} has no MTP head (no tensor is named like `{pattern}`); use --draft lookup")


def _holds_head(model: Model) -> bool:
    return bool(
        fnmatch.filter(replace(model, drafter=None, quantize=None).open_weights().formats(), model.spec.head_tensors)
    )


def _with_head(model: Model) -> Model:
    if not (head := model.spec.head):
        raise KogcError("this model has no MTP head: its spec has no `mtp`; use --draft lookup, or name a drafter")
    return replace(model, draft="mtp", drafter=replace(model, spec=head, folder=None))


def _as_stored(model: Model, folder: Folder, weights: bool) -> Model:
    recipe = folder.recipe
    if not (own := recipe.drafter):
        return (
            _with_head(model) if recipe.draft == "mtp" and not weights else replace(model, draft=_plain(recipe.draft))
        )
    place = RANDOM if model.random else pinned(own.checkpoint, own.revision)
    if weights and not place:
        log.warning(
            f"{folder.path} does not say where its drafter's weights are, so drafts come from lookup; pass --draft"
        )
        return model
    repository = Repository.named(place) if weights and place and place != RANDOM else None
    config = Config(own.config, {}, str(folder.path / FILE))
    drafter = Model(todays_spec(own.spec, own.shipped), config, model.context, repository, place == RANDOM)
    return replace(model, draft="model", drafter=drafter)


def _plain(draft: str) -> str:
    return "off" if draft == "off" else "lookup"


def _check_tokens(model: Model, drafter: Model) -> None:
    """A draft model with other tokens would change no answer, but would never be right."""
    from kogc.frontend.elaborate import Described, vocab_of
    from kogc.text.tokenizer import differing_token

    sizes = [vocab_of(Described(each.spec, each.config)) for each in (drafter, model)]
    holders = (each.repository or each.own_repository for each in (drafter, model))
    files = [file for holder in holders if holder and (file := holder.file("tokenizer.json"))]
    cause = None
    if len(files) == 2:
        cause = differing_token(*files)
    elif abs(sizes[0] - sizes[1]) > _MOST_PADDING * sizes[1]:
        cause = f"its vocabulary has {sizes[0]:,}, and the model's {sizes[1]:,}"
    if cause:
        raise KogcError(f"the drafter has other tokens than the model: {cause}; use one of the same family")
