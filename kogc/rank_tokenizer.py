"""A tokenizer made of a tiktoken rank file and the added tokens in tokenizer_config.json.

Such a checkpoint defines the rest in Python, which kogc never runs, so the constants here stand in for it.
"""

from __future__ import annotations

import base64
import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from kogc.errors import KogcError, Location, SourceError, printable
from kogc.files import read_text

log = logging.getLogger("kogc")

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CLITIC = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+{_CLITIC}|{_LEAD}{_UPPER}+{_LOWER}*{_CLITIC}"
_SPLIT = r"\p{Han}+|" + _WORD + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_RESERVED = 256  # ids after the last rank
# In characters. Longer stretches can overflow tiktoken's matcher, and where they are cut decides the ids.
_LONGEST_TEXT, _LONGEST_RUN = 400_000, 25_000
_NOT_RANKS = "this is not a tiktoken rank file, or it is damaged"


class RankTokenizer:
    def __init__(self, path: Path, settings: dict[str, Any], named: dict[str, str]) -> None:
        """`settings` is the tokenizer_config.json beside it, and `named` its `eos_token` and the like."""
        try:
            import tiktoken
        except ImportError:
            raise KogcError(
                f"{path}: this tokenizer needs kogc's `tiktoken` extra; run `pip install tiktoken`"
            ) from None
        ranks = _read_ranks(path)
        settings_path = path.with_name("tokenizer_config.json")
        self._added, special = _added_tokens(settings_path, settings, len(ranks))
        for key, token in named.items():
            if key in ("bos_token", "eos_token") and token not in self._added:
                raise KogcError(f"{settings_path}: {key} {_quoted(token)} is not in `added_tokens_decoder`")
        listed = settings.get("additional_special_tokens")
        special += [*named.values(), *(listed if isinstance(listed, list) else [])]
        hidden = {token for token in special if isinstance(token, str)}
        self.added_tokens = {token: token in hidden for token in self._added}  # and whether each is special
        self._bytes = {rank: token for token, rank in ranks.items()}
        self._bytes |= {i: token.encode() for token, i in self._added.items() if token not in hidden}
        # Found here, since tiktoken picks at random between two added tokens of which one begins the other.
        self._marker = re.compile(f"({'|'.join(map(re.escape, sorted(self._added, key=len, reverse=True)))})")
        self._encoding = tiktoken.Encoding(path.name, pat_str=_SPLIT, mergeable_ranks=ranks, special_tokens={})
        if not settings.get("added_tokens_decoder"):
            log.warning(f"{path}: no tokenizer_config.json beside it names added tokens, so they count as plain text")

    def token_to_id(self, token: str) -> int | None:
        return self._added.get(token)

    def encode(self, text: str, add_special_tokens: bool, guard: str = "") -> list[int]:
        """These tokenizers put no BOS or EOS around a text. `guard` is removed once the added tokens are found."""
        ids = []
        for place, part in enumerate(self._marker.split(text)):
            if place % 2:
                ids.append(self._added[part])
            else:
                ids += [i for chunk in _chunks(part.replace(guard, "")) for i in self._encoding.encode_ordinary(chunk)]
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens, and ids that only pad the model's vocabulary, have no text."""
        return b"".join(self._bytes.get(i, b"") for i in ids).decode(errors="replace")


def _chunks(text: str) -> Iterator[str]:
    for start in range(0, len(text), _LONGEST_TEXT):
        part = text[start : start + _LONGEST_TEXT]
        runs = re.finditer(r"\s+|\S+", part)
        cuts = [cut for run in runs for cut in range(run.start() + _LONGEST_RUN, run.end(), _LONGEST_RUN)]
        yield from (part[low:high] for low, high in itertools.pairwise([0, *cuts, len(part)]))


def _read_ranks(path: Path) -> dict[bytes, int]:
    """tiktoken's own reader copies the file into a cache, and its core panics on ranks that are not checked."""
    try:
        text = read_text(path, 1 << 28)
    except SourceError:
        raise KogcError(f"{path}: {_NOT_RANKS}: it is binary; for a SentencePiece model, give tokenizer.json") from None
    ranks: dict[bytes, int] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not (fields := line.split()):
            continue
        try:
            spelt, digits = fields
            token, rank = base64.b64decode(spelt, validate=True), int(digits)
        except ValueError:
            token, rank = b"", 0
        if not token or token in ranks:
            cause = "this token has a rank already" if token else "expected a token in base64, and its rank"
            raise SourceError(Location(str(path), number, 1, line), f"{_NOT_RANKS}: {cause}")
        ranks[token] = rank
    if unused := set(range(len(ranks))) - set(ranks.values()):
        raise KogcError(f"{path}: {_NOT_RANKS}: none of its {len(ranks):,} tokens has rank {min(unused)}")
    if lacking := [byte for byte in range(256) if bytes([byte]) not in ranks]:
        raise KogcError(f"{path}: {_NOT_RANKS}: the single byte 0x{lacking[0]:02X} has no rank")
    return ranks


def _added_tokens(path: Path, settings: dict[str, Any], first: int) -> tuple[dict[str, int], list[str]]:
    """The id of every token that follows the ranks, and those that are marked as special."""

    def fault(cause: str) -> KogcError:
        return KogcError(f"{path}: `added_tokens_decoder` cannot be used: {cause}")

    entries = settings.get("added_tokens_decoder")
    if not isinstance(entries, dict | None):
        raise fault("it must be an object with token ids as keys")
    given, special = {}, []
    for key, entry in (entries or {}).items():
        if not re.fullmatch(r"0|[1-9][0-9]{0,8}", key):
            raise fault(f"{_quoted(key)} is not a token id")
        if int(key) < first:
            raise fault(f"id {key} belongs to one of the rank file's {first:,} tokens")
        token = entry.get("content") if isinstance(entry, dict) else None
        if not isinstance(token, str) or not re.fullmatch(r"[^\ud800-\udfff]+", token):
            raise fault(f"id {key} needs text as its `content`")
        given[int(key)] = token
        if entry.get("special"):
            special.append(token)
    if min(given, default=first) >= first + _RESERVED:
        raise fault(f"it starts at id {min(given)}, but the rank file ends at {first - 1}; is that file cut short?")
    ids: dict[str, int] = {}
    for i, token in ({i: f"<|reserved_token_{i}|>" for i in range(first, first + _RESERVED)} | given).items():
        if ids.setdefault(token, i) != i:
            raise fault(f"ids {ids[token]} and {i} are both {_quoted(token)}")
    return ids, special


def _quoted(text: str) -> str:
    return f"`{printable(text[:80])}`"
