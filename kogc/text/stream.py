"""The text of tokens as they come."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from kogc.text.tokenizer import faults

_BROKEN = "\ufffd"
_HELD_BACK = 256  # tokens. The stream decodes them all again at each step, so a run with no whole text must end


class Decoder:
    """A `DecodeStream` that can also give up what it holds: at the end, or when bytes turn out to spell nothing."""

    def __init__(self, tokenizer: Tokenizer, path: Path, context: Sequence[int]) -> None:
        self._tokenizer, self._path = tokenizer, path
        # What came last decides the next token's leading space. It must be whole characters.
        ends = range(len(context), max(len(context) - 8, 0), -1)
        tails = (list(context[max(end - length, 0) : end]) for end in ends for length in range(4, 8))
        self._shown = next((tail for tail in tails if (text := self._decode(tail)) == text.strip(_BROKEN)), [])
        self._held: list[int] = []
        self._start()

    def add(self, token: int) -> str:
        """Nothing while a character is still missing bytes."""
        self._held.append(token)
        try:
            text = self._stream.step(self._tokenizer, token)
        except Exception:  # a stray byte has spoilt the bytes before it, which are already shown
            return self.flush()
        if text is None:
            return self.flush() if len(self._held) == _HELD_BACK else ""
        self._shown, self._held = self._held, []
        return str(text)

    def flush(self) -> str:
        if not self._held:
            return ""
        before, whole = self._decode(self._shown), self._decode(self._shown + self._held)
        text = whole[len(before) :] if whole.startswith(before) else self._decode(self._held)
        if text and not text.endswith(_BROKEN):
            self._shown = self._held
        self._start()
        return text

    def _start(self) -> None:
        self._stream, self._held = DecodeStream(self._shown, skip_special_tokens=True), []

    def _decode(self, ids: list[int]) -> str:
        with faults(self._path, "cannot decode the answer"):
            return str(self._tokenizer.decode(ids, skip_special_tokens=True))
