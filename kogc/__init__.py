"""kogc compiles a YAML model spec into one persistent kernel for single-request decoding."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from kogc.base.errors import KogcError
from kogc.version import __version__

if TYPE_CHECKING:
    from kogc.api.engine import Engine

__all__ = ["Engine", "KogcError", "__version__", "load"]


def load(
    model: str | os.PathLike[str],
    checkpoint: str | os.PathLike[str] | None = None,
    target: str | os.PathLike[str] = "auto",
    tp: int | None = None,
    context: int | None = None,
    emulate: bool = False,
    blocks: int | None = None,
    *,
    draft: str | os.PathLike[str] = "auto",
    draft_tokens: int | None = None,
    parallel: int | None = None,
    quantize: str | None = None,
    prompts: str = "auto",
    prebuilt: bool = False,
) -> Engine:
    """Compile a model (or find it in the cache), load its weights, and give an engine.

    `model` is a spec's path or shipped name, a checkpoint folder, a config.json, a GGUF file, a hub id, or a
    `compile` folder.
    `checkpoint` is a folder, a hub id or "random", and replaces the model's own weights.
    `draft` is "auto", "off", "lookup", "mtp", or a smaller model or a drafter's checkpoint. It changes no token.
    `draft_tokens` is the most drafts in a step. `parallel` requests from `submit` share a step; by default, 1.
    `quantize` is "int8", "int4" or "fp8". It rounds the matrices that are not quantised already, as they are loaded.
    `prompts` is "exact", which gives the bits of single steps, or "fast". "auto" is fast on a GPU, and exact on a CPU.
    `prebuilt` says that you trust a `compile` folder: its own binary runs, or it is refused, and nothing is compiled.
    """
    from kogc.api.loader import Options, open_engine
    from kogc.compiler.model import resolve

    options = Options(target, tp, emulate, blocks, False, prebuilt, draft, draft_tokens, parallel, prompts, quantize)
    return open_engine(resolve(model, checkpoint, context), options)[0]


def __getattr__(name: str) -> Any:
    """`Engine` needs NumPy, which `kogc --help` should not wait for."""
    if name != "Engine":
        raise AttributeError(f"module 'kogc' has no attribute {name!r}")
    from kogc.api.engine import Engine

    return Engine
