"""Shows an answer as it comes: content on stdout, and reasoning on stderr."""

from __future__ import annotations

import io
import sys
from typing import TextIO

from kogc.answers.pieces import Content, Piece, Reasoning

# What a terminal would obey: C0 but for tab and line feed, DEL, C1, and what reverses the order of text.
_CONTROLS = [*range(9), *range(11, 32), *range(0x7F, 0xA0), *range(0x202A, 0x202F), *range(0x2066, 0x206A)]
_SPELT = {code: ascii(chr(code))[1:-1] for code in _CONTROLS}


class _Outlet:
    """A pipe or a file gets the exact text. On a terminal, control characters are spelt out."""

    def __init__(self, stream: TextIO) -> None:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
        self._stream, self._is_terminal = stream, stream.isatty()
        self._return = ""  # held, since it is harmless if a line feed follows

    def write(self, text: str) -> None:
        if self._is_terminal:
            text = (self._return + text).replace("\r\n", "\n")
            self._return = "\r" * text.endswith("\r")
            text = text.removesuffix("\r").translate(_SPELT)
        print(text, end="", file=self._stream, flush=True)


class Display:
    def __init__(self) -> None:
        self._out, self._err, self._is_reasoning = _Outlet(sys.stdout), _Outlet(sys.stderr), False

    def show(self, piece: Piece) -> None:
        if isinstance(piece, Reasoning):
            self._err.write(piece.text)
            self._is_reasoning = True
        else:
            assert isinstance(piece, Content)  # with no tools offered, a call is content too
            self._end_reasoning()
            self._out.write(piece.text)

    def close(self) -> None:
        self._end_reasoning()
        self._out.write("\n")

    def _end_reasoning(self) -> None:
        if self._is_reasoning:
            self._err.write("\n\n")
            self._is_reasoning = False
