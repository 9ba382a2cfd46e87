"""The starting spec's YAML. Whatever comes from a checkpoint is quoted, or kept to one line of a comment."""

from __future__ import annotations

import json
import os
import re
import textwrap
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import Any

import yaml

from kogc.base.document import Source, read_document
from kogc.base.errors import KogcError, printable, suggest
from kogc.base.files import DATA
from kogc.hub.repository import Repository
from kogc.spec.spec import FORMAT
from kogc.tools.starter.family import functions, reach
from kogc.tools.starter.guess import NAME, Group, guess
from kogc.tools.starter.match import NUMBER, Match
from kogc.tools.starter.survey import Survey

SCHEMA = DATA / "ir" / "spec.schema.json"
_PLAIN = re.compile(r"[A-Za-z_./][\w./@{}\[\],'|<+ -]*(?<! )", re.ASCII)
_SHORT, _LONG = 3_000, 15_000  # bytes for one list, so that the whole stays within the limit on a spec


def starting_spec(survey: Survey, match: Match, folder: Path) -> str:
    """The text of a spec that will be kept in `folder`."""
    spec, guesses, values = match.spec, guess(match, survey.config), survey.config.values
    assert spec.decode is not None
    lines = [f"# yaml-language-server: $schema={SCHEMA.as_uri()}", f"kogc: {FORMAT}", f"extends: {match.family}"]
    if isinstance(kind := values.get("model_type"), str) and 0 < len(kind.strip()) < 100:
        lines += _entry("model_type", [kind])
    if survey.repository:
        lines += _entry("checkpoint", _place(survey.repository, folder))
    else:
        entries = (line for key in values if NAME.fullmatch(key) for line in _entry(key, values[key]))
        lines += [
            "config:",
            *_within(sorted((f"  {line}" for line in entries), key=lambda line: len(line) > 120), _LONG),
        ]
    if spec.prefix:
        lines += _entry("prefix", spec.prefix)
    lines += _findings(survey, match)
    if guesses.outside:
        patterns = [code.text for code in spec.ignore] + guesses.outside[:20]
        lines += ["", "# Some tensors can only be ignored.", f"# ignore: {_value(patterns)}"]
    if guesses.weights:
        lines += ["", "# Tensors that it does not account for. The axes are guessed from their sizes."]
        if guesses.params:
            lines += ["params:", *_within((f"  # {name}: {size}" for name, size in guesses.params.items()), _SHORT)]
        layers = {int(found[0]) for name in survey.headers if (found := NUMBER.search(name))}
        entries = (f"  # {names}: {_value(text)}  # {_facts(group, layers)}" for names, text, group in guesses.weights)
        lines += ["weights:", *_within(entries, _LONG)]
    lines += ["", "# The family's equations. Change those that differ, and delete the rest."]
    reached = reach(spec)
    if texts := [text for name, text in functions(spec).items() if name in reached]:
        lines += ["define: |", textwrap.indent("\n\n".join(texts), "  ")]
    return "\n".join([*lines, "decode: |", textwrap.indent(spec.decode.text.rstrip(), "  "), ""])


def _findings(survey: Survey, match: Match) -> list[str]:
    prefix, lacking = match.spec.prefix, dict[str, list[str]]()
    for name, tensor in match.lacking.items():
        pattern = NUMBER.sub("{}", tensor).replace("{}", "{layer}", 1).replace("{}", "{expert}")
        lacking.setdefault(pattern.removeprefix(prefix).removesuffix(".weight"), []).append(name)
    sections = {
        f"`{match.family}` refuses this config, so the lists below may have too much:": [match.refusal]
        * bool(match.refusal),
        "There are no safetensors weights, so only the config was compared.": [""] * (not survey.headers),
        f"Config keys that `{match.family}` does not account for:": [
            f"{key}: {json.dumps(value)}" for key, value in match.unread.items()
        ],
        "Keys that it needs and the config lacks. A param of the same name can stand in:": [
            key + suggest(key, match.unread, 0.65) for key in match.needed
        ],
        "Keys that the config lacks, for which it has defaults:": textwrap.wrap(", ".join(match.defaulted), 110),
        "Its weights that the checkpoint lacks:": [f"{', '.join(names)}: {path}" for path, names in lacking.items()],
        "Its weights that have another shape here:": [
            f"{name}: {header.name} is {list(header.shape)}, not {list(weight.usual_shape)}"
            for name, (header, weight) in match.misshapen.items()
        ],
    }
    lines = []
    for title, entries in sections.items():
        if entries:
            lines += ["", f"# {title}", *_within((f"#   {_remark(entry)}" for entry in entries if entry), _SHORT)]
    return lines


def _facts(group: Group, layers: set[int]) -> str:
    """How a group is stored, and its layers if it is not in all."""
    facts = _remark(f"{group.header.format} {list(group.header.shape)}")
    if not group.layers or group.layers == layers:
        return facts
    runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(group.layers)), lambda pair: pair[1] - pair[0])]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs[:4])
    return f"{facts}, in layer{'s' * (len(group.layers) > 1)} {spans}{', ...' * (len(runs) > 4)}"


def _place(repository: Repository, folder: Path) -> str:
    if not repository.local or os.path.isabs(repository.name):
        return repository.name
    return os.path.join(".", os.path.relpath(os.path.realpath(repository.name), os.path.realpath(folder)))


def _remark(text: str) -> str:
    text = printable(text[:200]).encode("ascii", "backslashreplace").decode()
    return text if len(text) <= 160 else f"{text[:157]}..."


def _value(value: Any) -> str:
    """One line of ASCII."""
    if isinstance(value, list):
        return f"[{', '.join(each if _is_word(each) else _quoted(each) for each in value)}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_quoted(key)}: {_quoted(each)}' for key, each in value.items())}}}"
    return value if isinstance(value, str) and _PLAIN.fullmatch(value) and _reads(value) == value else _quoted(value)


def _is_word(value: Any) -> bool:
    return isinstance(value, str) and bool(NAME.fullmatch(value)) and _reads(value) == value


def _quoted(value: Any) -> str:
    if isinstance(value, str):
        return yaml.safe_dump(value, default_style='"', width=1 << 30).rstrip("\n")
    return _value(value) if isinstance(value, list | dict) else json.dumps(value)


def _reads(text: str) -> Any:
    try:
        return read_document(Source("", text)).plain()
    except KogcError:
        return None


def _entry(key: str, value: Any) -> list[str]:
    """The line is read back, since JSON has values that a spec does not, such as NaN and half a surrogate pair."""
    line = f"{key}: {_value(value)}"
    fits = _reads(f"outer:\n  {line}") == {"outer": {key: value}} and len(line) < _SHORT
    return [line if fits else f"# `{key}` is left out: its value is too long, or has no spelling in a spec"]


def _within(lines: Iterable[str], size: int) -> list[str]:
    listed = list(lines)
    kept = [line for line in listed if (size := size - len(line) - 1) >= 0]
    return kept + [f"#   (and {len(listed) - len(kept):,} more)"] * (len(kept) < len(listed))
