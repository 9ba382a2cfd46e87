"""A tokenizer, its special tokens and its templates, as transformers resolves them.

That takes seconds, so the result is cached. transformers is shown a clean copy of the files, with no Python in it.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kogc.base import limits
from kogc.base.cache import UnwritableCache, cached_binaries, digest
from kogc.base.errors import KogcError, printable
from kogc.base.files import parse_json, read_json, read_text
from kogc.hub.repository import TOKENIZER_COMPANIONS
from kogc.text.template import Source

SETTINGS = "tokenizer_config.json"
_PROGRAM = Path(__file__).with_name("ask_transformers.py")
_CONFIG_KEYS = ("model_type", "model_name", "tokenizer_class", "transformers_version")  # those that pick the class
_OTHER_FILES = ("auto_map", "fast_tokenizer_files")  # settings that would lead away from tokenizer.json
_NO_VOCABULARY = json.dumps({"added_tokens": [], "model": {"type": "BPE", "vocab": {}, "merges": []}})


@dataclass(frozen=True)
class Resolved:
    tokenizer: bytes  # as the `tokenizers` library saves one
    named_tokens: dict[str, str]  # `eos_token` and the like, which templates may use
    special_tokens: list[str]
    templates: dict[str, Source]


def resolve(folder: Path, tokenizer: Path | None, hub_id: str | None) -> Resolved:
    """With no `tokenizer`, which is a tokenizer.json by any name, only the special tokens and templates count."""
    paths = {name: folder / name for name in TOKENIZER_COMPANIONS if os.path.isfile(folder / name)}
    paths |= {"tokenizer.json": tokenizer} if tokenizer else {}
    files = _contents(folder, paths)
    inputs = {name: hashlib.sha256(text.encode()).hexdigest() for name, text in files.items()}

    def ask() -> bytes:
        if tokenizer:  # transformers would not say which file is at fault
            parse_json(str(tokenizer), files["tokenizer.json"])
        with _copied(files, hub_id or "tokenizer", folder) as (place, name):
            return _ask(place, name, tokenizer or folder / SETTINGS)

    def build(entry: Path) -> None:
        (entry / "tokenizer").write_bytes(ask())

    try:
        answer = cached_binaries([inputs, hub_id, _resolver_digests()], build)["tokenizer"].read_bytes()
    except UnwritableCache:
        answer = ask()
    line, _, serialised = answer.partition(b"\n")
    facts = json.loads(line)
    origins = {text: str(paths[name]) for name, text in files.items() if name.endswith(".jinja")}
    templates = {
        name: Source(origins.get(text, f"{folder / SETTINGS} (chat_template)"), text)
        for name, text in facts["templates"].items()
    }
    return Resolved(serialised, facts["named_tokens"], facts["special_tokens"], templates)


def _contents(folder: Path, paths: dict[str, Path]) -> dict[str, str]:
    """What transformers is to read, by each file's name."""
    files = {
        name: read_text(path, limits.TEMPLATE_BYTES if name.endswith(".jinja") else limits.TOKENIZER_BYTES)
        for name, path in paths.items()
    }
    small = (name for name in files if name.endswith(".json") and name != "tokenizer.json")
    parsed = {name: parse_json(str(paths[name]), files[name]) for name in small}
    settings = {key: value for key, value in parsed.get(SETTINGS, {}).items() if key not in _OTHER_FILES}
    for key, value in settings.items():
        if key.endswith("_token") and isinstance(value, dict):  # files made by hand leave the type out
            value["__type"] = "AddedToken"
    config = read_json(folder / "config.json") if os.path.isfile(folder / "config.json") else {}
    if "tokenizer.json" not in files:
        files["tokenizer.json"], config = _NO_VOCABULARY, {}
        settings |= {"tokenizer_class": "TokenizersBackend"}
        if "added_tokens_decoder" in settings:
            settings["added_tokens_decoder"] = {}
    config = {key: config[key] for key in _CONFIG_KEYS if key in config}
    return files | {SETTINGS: json.dumps(settings), "config.json": json.dumps(config)}


def _resolver_digests() -> list[str]:
    """The first file of transformers holds its version."""
    if not (found := importlib.util.find_spec("transformers")) or not found.origin:
        raise KogcError("reading a tokenizer needs transformers; run `pip install transformers`")
    return [digest(Path(found.origin)), digest(_PROGRAM)]


@contextlib.contextmanager
def _copied(files: dict[str, str], name: str, original: Path) -> Iterator[tuple[Path, str]]:
    """A folder, and the copy's name in it: transformers corrects some models' classes by their names on the hub."""
    import tempfile

    with contextlib.ExitStack() as stack:
        try:
            place = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kogc-")))
            for file, text in files.items():
                (path := place / name / file).parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text, encoding="utf-8")
        except OSError:  # with nowhere to write, the files must do as they are
            place, name = original, "."
        yield place, name


def _ask(place: Path, name: str, blamed: Path) -> bytes:
    done = subprocess.run(
        [sys.executable, "-P", _PROGRAM, name],
        cwd=place,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    if done.returncode:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        cause = printable(last_words[:300]) if done.returncode > 0 else f"signal {-done.returncode} ended transformers"
        raise KogcError(f"{blamed}: this tokenizer cannot be used, with the files beside it: {cause}")
    return done.stdout
