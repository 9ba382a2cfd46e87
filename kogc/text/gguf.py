"""The tokenizer and the chat templates in a GGUF file, in the form of the `tokenizers` library."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any

from kogc.base.cache import UnwritableCache, cached_binaries, digest
from kogc.base.errors import KogcError, printable
from kogc.base.files import read_json
from kogc.hub.gguf_file import CONTROL, TOKENIZER_FACTS, GgufFile
from kogc.text.resolve import Resolved
from kogc.text.template import Source

_REMEDY = "pass --tokenizer with the original model's folder or hub id"
_NORMAL, _UNKNOWN, _USER_DEFINED, _UNUSED = 1, 2, 4, 5
_ADDED = _UNKNOWN, CONTROL, _USER_DEFINED
_NAMED = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
_TEMPLATE, _SPACE = "tokenizer.chat_template", "\N{LOWER ONE EIGHTH BLOCK}"


def resolve(file: GgufFile) -> Resolved:
    def build(entry: Path) -> None:
        (entry / "tokenizer").write_bytes(_converted(file))

    inputs = [hashlib.sha256(file.vocabulary).hexdigest(), digest(Path(__file__)), digest(TOKENIZER_FACTS)]
    try:
        answer = cached_binaries(inputs, build)["tokenizer"].read_bytes()
    except UnwritableCache:
        answer = _converted(file)
    line, _, serialised = answer.partition(b"\n")
    named, special, templates = json.loads(line)
    sources = {name: Source(f"{file.path} (chat_template)", text) for name, text in templates.items()}
    return Resolved(serialised, named, special, sources)


def _converted(file: GgufFile) -> bytes:
    stored = json.loads(file.vocabulary)
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in stored.items()}
    if (kind := own.get("model", "none")) not in ("gpt2", "llama"):
        cause = (
            "it has no tokenizer" if kind in ("none", "no_vocab") else f"its tokenizer is of the unknown kind {kind!r}"
        )
        raise KogcError(f"{file.path}: {printable(cause)}; {_REMEDY}")
    try:
        tokens = own["tokens"]
        types = dict(zip(tokens, own.get("token_type") or [_NORMAL] * len(tokens), strict=True))
        ids = {token: number for number, token in enumerate(tokens) if types[token] != _UNUSED or kind == "llama"}
        parts, adds_first = _byte_pairs(file, own, ids) if kind == "gpt2" else _sentence_pieces(own, ids)
        # Or a user's text could spell a control token in pieces.
        parts["model"]["merges"] = [pair for pair in parts["model"]["merges"] if types["".join(pair)] not in _ADDED]
        usual = {"bos_token_id": 1, "eos_token_id": 2} if kind == "llama" else {}
        numbers = {name: (usual | own).get(f"{key}_token_id") for key, name in _NAMED.items()}
        named = {f"{name}_token": tokens[each] for name, each in numbers.items() if each in range(len(tokens))}
        added = [
            {"id": ids[token], "content": token, "special": how != _USER_DEFINED}
            | dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
            for token, how in types.items()
            if token and how in _ADDED
        ]
        edges = [
            [named[f"{end}_token"]] if own.get(f"add_{end}_token", is_usual) and f"{end}_token" in named else []
            for end, is_usual in (("bos", adds_first), ("eos", False))
        ]
        around = _around(edges[0], edges[1], ids)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise KogcError(f"{file.path}: its tokenizer is damaged ({printable(str(error))[:200]}); {_REMEDY}") from None
    templates = {
        key[len(_TEMPLATE) + 1 :] or "default": text
        for key, text in stored.items()
        if key.startswith(_TEMPLATE) and isinstance(text, str)
    }
    facts = named, [each["content"] for each in added if each["special"]], templates
    tokenizer = {"version": "1.0", "added_tokens": added, "post_processor": around, **parts}
    return f"{json.dumps(facts)}\n{json.dumps(tokenizer, ensure_ascii=False, separators=(',', ':'))}".encode()


def _around(before: list[str], after: list[str], ids: dict[str, int]) -> dict[str, Any]:
    first, last = ([{"SpecialToken": {"id": token, "type_id": 0}} for token in each] for each in (before, after))
    text, other = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    tokens = {token: {"id": token, "ids": [ids[token]], "tokens": [token]} for token in (*before, *after)}
    return {
        "type": "TemplateProcessing",
        "single": [*first, text, *last],
        "pair": [text, other],
        "special_tokens": tokens,
    }


def _byte_pairs(file: GgufFile, own: dict[str, Any], ids: dict[str, int]) -> tuple[dict[str, Any], bool]:
    """The tokenizer's parts, and whether a text usually starts with a token. The file only names how it is split."""
    name = own.get("pre") or "default"
    if not (way := next((each for each in read_json(TOKENIZER_FACTS)["splits"] if name in each["names"]), None)):
        raise KogcError(f"{file.path}: its tokenizer splits text in the unknown way {printable(repr(name))}; {_REMEDY}")
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    splits = [
        {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False} for each in way["split"]
    ]
    pairs = (merge.split(" ", 1) for merge in own["merges"])
    merges = [pair for pair in pairs if all(each in ids for each in (*pair, "".join(pair)))]
    whole_words = way.get("whole_words", False)
    model = {"type": "BPE", "vocab": ids, "merges": merges, "ignore_merges": whole_words}
    splitter = {"type": "Sequence", "pretokenizers": [*splits, as_bytes]}
    return {"model": model, "pre_tokenizer": splitter, "decoder": as_bytes}, whole_words


def _sentence_pieces(own: dict[str, Any], ids: dict[str, int]) -> tuple[dict[str, Any], bool]:
    """Two pieces merge wherever they make a token, and the token with the best score goes first."""
    scores, prefixed = own["scores"], own.get("add_space_prefix", True)
    merges = [
        [token[:cut], token[cut:]]
        for token in sorted(ids, key=lambda token: -scores[ids[token]])
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]

    def replacing(old: str, new: str) -> dict[str, Any]:
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    steps = [{"type": "Prepend", "prepend": _SPACE}] * prefixed + [replacing(" ", _SPACE)]
    unknown = "<unk>" if "<unk>" in ids else None
    back = [replacing(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    back += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * prefixed
    return {
        "model": {"type": "BPE", "vocab": ids, "merges": merges, "byte_fallback": True, "unk_token": unknown},
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "decoder": {"type": "Sequence", "decoders": back},
    }, True
