"""`--prompts`, checked, and what it means on a target."""

from __future__ import annotations

from dataclasses import replace

from kogc.base.errors import KogcError
from kogc.compiler.model import Model
from kogc.target import Target

KINDS = ("auto", "exact", "fast")


def with_prompts(model: Model, prompts: str) -> Model:
    """`auto` leaves a `compile` folder its own."""
    if not isinstance(prompts, str) or prompts not in KINDS:
        raise KogcError(f"prompts must be {', '.join(KINDS[:-1])} or {KINDS[-1]}, not {prompts!r}")
    return replace(model, prompts=model.folder.recipe.prompts if model.folder and prompts == "auto" else prompts)


def is_fast(prompts: str, target: Target) -> bool:
    return prompts == "fast" or (prompts == "auto" and target.vendor != "cpu")
