"""Turns a generation's tokens into an answer's pieces, and decides where it ends."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from kogc.serve.pieces import Call, Content, Parser, Piece
from kogc.text import Decoder


class Stops:
    """Cuts text before the first stop string to be completed, holding back what may be the start of one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings, self._held, self.found = strings, "", False
        self._starts = {string[:length] for string in strings for length in range(1, len(string))}

    def feed(self, text: str) -> str:
        if not self._strings:
            return text
        text = self._held + text
        if places := [(at + len(string), at) for string in self._strings if (at := text.find(string)) >= 0]:
            self._held, self.found = "", True
            return text[: min(places)[1]]
        safe = next((at for at in range(len(text)) if text[at:] in self._starts), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text


class Answer:
    """Stop strings apply to the content only: one that cut reasoning or a call would leave no answer."""

    def __init__(
        self,
        decoder: Decoder,
        parser: Parser,
        markers: Mapping[int, str],
        eos: Collection[int],
        stops: Sequence[str],
        one_call: bool = False,
    ) -> None:
        self._decoder, self._parser, self._markers, self._eos = decoder, parser, markers, eos
        self._stops, self._one_call = Stops(stops), one_call
        self._called = self._cut = self._saw_eos = False
        self.tokens = 0

    @property
    def ended(self) -> bool:
        return self._cut or self._saw_eos

    @property
    def finish_reason(self) -> str:
        return "length" if not self.ended else "tool_calls" if self._called else "stop"

    def add(self, token: int) -> list[Piece]:
        self.tokens += 1
        if token in self._eos:
            self._saw_eos = True
            return []
        if marker := self._markers.get(token):
            return self._until_the_end(self._parser.feed(self._decoder.flush()) + self._parser.mark(marker))
        return self._until_the_end(self._parser.feed(self._decoder.add(token)))

    def finish(self) -> list[Piece]:
        """What was held back."""
        return self._until_the_end(self._parser.feed(self._decoder.flush()) + self._parser.finish()) + self._held()

    def _until_the_end(self, pieces: list[Piece]) -> list[Piece]:
        kept: list[Piece] = []
        for piece in pieces:
            if self._cut:
                break
            if isinstance(piece, Content):
                if text := self._stops.feed(piece.text):
                    kept.append(Content(text))
                self._cut = self._stops.found
            elif isinstance(piece, Call):
                kept += [*self._held(), piece]
                self._called, self._cut = True, self._one_call
            else:
                kept.append(piece)
        return kept

    def _held(self) -> list[Piece]:
        return [Content(text)] if (text := self._stops.flush()) else []
