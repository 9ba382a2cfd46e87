"""What an answer is made of, and the interface of the parsers that find it in a model's text."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

Schemas = dict[str, dict[str, Any]]  # the JSON schema of each offered tool's arguments, by the tool's name


@dataclass(frozen=True, slots=True)
class Content:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Call:
    name: str
    arguments: str  # a JSON object


Piece = Content | Reasoning | Call


class Parser:
    """This one finds only content. What any parser finds must not depend on how the text is split."""

    def feed(self, text: str) -> list[Piece]:
        return [Content(text)] if text else []

    def mark(self, marker: str) -> list[Piece]:
        """The model gave one of its format's markers as a token, where `feed` gets what it spelt out."""
        return self.feed(marker)

    def special(self, spelling: str) -> list[Piece]:
        """The model gave any other special token. That is no text, except in a call's arguments."""
        return []

    def finish(self, cut_off: bool) -> list[Piece]:
        """What was held back. It is called once. `cut_off` says that the model had not ended its turn."""
        return []


def joined(pieces: Iterable[Piece]) -> list[Piece]:
    """With each run of content or of reasoning as one piece."""
    result: list[Piece] = []
    for kind, group in groupby(pieces, type):
        run = list(group)
        text = "".join(piece.text for piece in run if not isinstance(piece, Call))
        result += run if kind is Call else [kind(text)] if text else []
    return result
