"""`kogc compile --dump-ir`: a file for each pass's result."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from kogc.base.errors import KogcError
from kogc.base.output import refusal, write_files
from kogc.compiler.model import Model
from kogc.compiler.pipeline import generate
from kogc.ir.graph import Graph
from kogc.ir.schedule import Schedule
from kogc.ir.text import graph_text, schedule_text
from kogc.target import Target

_MARK = "Written by `kogc compile --dump-ir`"


def write_passes(model: Model, target: Target, stored: Mapping[str, str], folder: Path) -> None:
    """Each file is written as its pass ends, so a compile that fails leaves those that show why."""
    written: list[Path] = []

    def dump(name: str, result: Graph | Schedule | str) -> None:
        match result:
            case Graph():
                text = graph_text(result)
            case Schedule():
                text = schedule_text(result)
            case _:
                text = result
        path = folder / f"{len(written):02}-{name}{'' if isinstance(result, str) else '.txt'}"
        mark = f"{'//' if isinstance(result, str) else '#'} {_MARK}\n".encode()
        if path.is_file() and not path.read_bytes().startswith(mark):
            raise refusal(path, "was not written by kogc", "choose another folder")
        write_files({path: mark + text.encode()})
        written.append(path)

    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise KogcError(f"{folder}: cannot write there: {error.strerror}") from None
    generate(model, target, stored, dump)
