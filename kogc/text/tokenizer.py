"""What kogc needs of a tokenizer, and the usual kind: one of the `tokenizers` library's."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from tokenizers import AddedToken, Tokenizer, normalizers

from kogc.base.errors import KogcError, printable
from kogc.text.guard import GUARD, is_control


class Tokenizing(Protocol):
    @property
    def added_tokens(self) -> dict[str, bool]:
        """And whether each is special."""

    @property
    def decoding(self) -> Tokenizer: ...

    def token_to_id(self, token: str) -> int | None: ...

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Guards are removed once the control tokens have been found."""


class JsonTokenizer:
    def __init__(self, path: Path, serialised: bytes) -> None:
        self._path, self._serialised = path, serialised

    @functools.cached_property
    def decoding(self) -> Tokenizer:
        with faults(self._path, "cannot be used"):
            return Tokenizer.from_buffer(self._serialised)

    @functools.cached_property
    def _added(self) -> list[AddedToken]:
        return [token for _, token in sorted(self.decoding.get_added_tokens_decoder().items())]

    @property
    def added_tokens(self) -> dict[str, bool]:
        return {str(token.content): bool(token.special) for token in self._added}

    def token_to_id(self, token: str) -> int | None:
        return None if (found := self.decoding.token_to_id(token)) is None else int(found)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        tokenizer = self._unguarding if GUARD in text else self.decoding
        # Unlike `encode`, this lets other threads run.
        return list(tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    @functools.cached_property
    def _unguarding(self) -> Tokenizer:
        """A twin that shares the vocabulary. It finds control tokens first, and then its normalizer removes guards."""
        own, twin = self.decoding, Tokenizer(self.decoding.model)
        steps = [normalizers.Replace(GUARD, ""), own.normalizer]
        twin.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        if own.pre_tokenizer is not None:
            twin.pre_tokenizer = own.pre_tokenizer
        added = []
        for token in self._added:
            edges = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip")}
            normalized = token.normalized and not is_control(token.content, token.special)
            added.append(AddedToken(token.content, normalized=normalized, **edges))
        twin.add_tokens(added)
        return twin


def differing_token(first: Path, second: Path) -> str | None:
    """How two tokenizers differ in their ordinary tokens, if they do. Added ones are often renamed within a family."""
    texts = first.read_bytes(), second.read_bytes()
    if texts[0] == texts[1]:
        return None
    one, other = (JsonTokenizer(*each).decoding for each in zip((first, second), texts, strict=True))
    added = {*one.get_added_tokens_decoder(), *other.get_added_tokens_decoder()}
    for token in range(max(each.get_vocab_size(with_added_tokens=False) for each in (one, other))):
        if token not in added and (ours := one.id_to_token(token)) != (theirs := other.id_to_token(token)):
            return printable(f"its token {token} is {ours!r}, and the model's {theirs!r}")
    return None


@contextlib.contextmanager
def faults(path: Path, cause: str) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # tokenizers raises a bare Exception, or a Rust panic, which is not even that
        raise KogcError(f"{path}: this tokenizer {cause}: {printable(str(error)[:300])}") from None
