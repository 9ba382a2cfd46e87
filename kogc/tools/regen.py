"""Checked-in kernels: a folder's kernels.yaml lists them, and each gets its source and manifest, with no binary."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from kogc.abi import manifest
from kogc.base import limits
from kogc.base.document import Item, Source, read_document
from kogc.base.errors import KogcError, SourceError
from kogc.base.files import read_text
from kogc.compiler.drafting import with_drafting
from kogc.compiler.folder import Folder, as_written
from kogc.compiler.kernels import ranks_of, with_origin
from kogc.compiler.model import resolve, with_quantize
from kogc.compiler.pipeline import generate
from kogc.compiler.prompts import with_prompts
from kogc.target import load_target

LIST, FORMAT = "kernels.yaml", 1
_DIFF_LINES = 40
_SOURCES = ("kernel.cpp", "kernel.cu", "kernel.hip")


@dataclass(frozen=True)
class Listed:
    folder: Path
    options: dict[str, Any]
    item: Item

    def contents(self) -> dict[str, bytes]:
        """It reads no weights, so the result is the same wherever they are, or are not."""
        options = self.options
        model = resolve(options["model"], None, options.get("context"), weights=False)
        model = with_quantize(model, options.get("quantize"))
        drafting = options.get("draft", "auto"), options.get("draft_tokens"), options.get("parallel")
        model = with_drafting(with_prompts(model, options.get("prompts", "auto")), *drafting, weights=False)
        target = load_target(options["target"], options.get("blocks"), ranks_of(model, options.get("tp")))
        if target.vendor == "cpu" and "blocks" not in options:
            raise SourceError(
                self.item.where, "a CPU kernel needs `blocks`, or it would depend on this machine's cores"
            )
        source, described = generate(model, target, model.stored_formats(None))
        return {described.source: source, manifest.FILE: with_origin(described, model, pinned=False).text().encode()}


def read_list(folder: Path) -> list[Listed]:
    if not (path := folder / LIST).is_file():
        raise KogcError(
            f"{path}: no such file; it lists the kernels, as `kernels: {{NAME: {{model: MODEL, target: T}}}}`"
        )
    keys = read_document(Source(str(path), read_text(path, limits.SPEC_BYTES))).entries(LIST, ["kogc", "kernels"])
    if "kogc" in keys and keys["kogc"][1].value != FORMAT:
        raise SourceError(keys["kogc"][1].where, f"this kogc reads format {FORMAT} only")
    listed = []
    for name, (key, item) in keys["kernels"][1].entries("`kernels`").items() if "kernels" in keys else ():
        if not re.fullmatch(r"\w[\w.-]{0,99}", name):
            raise SourceError(key.where, "a kernel's name is its folder's: use letters, digits, `_`, `.` and `-`")
        entries = item.entries(
            f"`{name}`",
            ["model", "target", "tp", "context", "blocks", "draft", "draft_tokens", "parallel", "prompts", "quantize"],
        )
        options = {option: value.plain() for option, (_, value) in entries.items()}
        for option in ("model", "target", *({"draft"} & entries.keys())):
            if option not in entries:
                raise SourceError(key.where, f"`{name}` needs a `{option}`")
            beside = folder / (text := entries[option][1].text(f"`{option}`").text)
            options[option] = str(beside) if ("/" in text or beside.is_file()) and beside.exists() else text
        listed.append(Listed(folder / name, options, item))
    return listed


def leftovers(folder: Path, listed: list[Listed]) -> list[Path]:
    """What `regen` once wrote and no longer would: a kernel that has left the list, or a source for another vendor."""
    found, kept = [], {kernel.folder for kernel in listed}
    for path in sorted(each.parent for each in folder.glob(f"*/{manifest.FILE}")):
        sources = [path / name for name in _SOURCES if (path / name).is_file()]
        try:
            recipe = Folder.read(path).recipe
        except KogcError:  # a checkpoint's own manifest has no source beside it
            found += [path] if sources and path not in kept else []
            continue
        if path in kept:
            found += [source for source in sources if source.name != recipe.source]
        elif recipe.binary not in recipe.files:  # a `compile` folder is not ours to judge
            found.append(path)
    return found


def differences(folder: Path, contents: dict[str, bytes]) -> Iterator[str]:
    for name, wanted in contents.items():
        if not (path := folder / name).is_file():
            yield f"{path} is missing"
        elif (found := as_written(path)) != wanted:
            old, new = (text.decode(errors="replace").split("\n") for text in (found, wanted))
            diff = difflib.unified_diff(old, new, str(path), f"{path} (regenerated)", lineterm="")
            yield "\n".join(line[:200] for line in islice(diff, _DIFF_LINES))
