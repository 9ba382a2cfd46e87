"""Parses answers that have reasoning in <think> tags and calls in <tool_call> tags."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

from kogc.serve.calls import Unfinished, json_calls, xml_calls
from kogc.serve.pieces import Call, Content, Parser, Piece, Reasoning, Schemas

THINK, END_THINK, CALL, END_CALL = MARKERS = "<think>", "</think>", "<tool_call>", "</tool_call>"


class _Wanted:
    """Finds any of some texts in a stream. A space in one stands for any amount of white space."""

    def __init__(self, *texts: str) -> None:
        spelt = [[r"\s*" if letter == " " else re.escape(letter) for letter in text] for text in texts]
        self.whole = re.compile("|".join(map("".join, spelt)))
        starts = (functools.reduce(lambda rest, atom: f"{atom}(?:{rest})?", reversed(atoms)) for atoms in spelt)
        self._start = re.compile(rf"(?:{'|'.join(starts)})\Z")

    def clear_until(self, text: str) -> int:
        """Where one of them may be starting, at the end of the text."""
        return match.start() if (match := self._start.search(text)) else len(text)


@dataclass(frozen=True)
class Syntax:
    opening: _Wanted
    read: Callable[[str, Schemas], list[Call]]


JSON = Syntax(_Wanted(CALL + " {"), json_calls)
XML = Syntax(_Wanted(CALL + " <function=", "<function="), xml_calls)  # models often leave the outer tag out
_END_THINK = _Wanted(END_THINK)


class TagParser(Parser):
    """Reasoning counts only at the start. A call is held until it ends, and is content if it cannot be read."""

    def __init__(self, syntax: Syntax | None, schemas: Schemas, thinking: bool) -> None:
        """`thinking` says that the prompt has opened <think>."""
        self._syntax, self._schemas = syntax if schemas else None, schemas
        self._state: Callable[[], bool] = self._start  # it returns whether there is more to do
        self._thinking, self._ended, self._after_call = thinking, False, False
        self._text = ""  # not yet understood
        self._gap = ""  # white space, which is dropped if a tag comes next
        self._trim = False  # whether line breaks are still those that follow a tag
        self._searched = 0  # of a call's text, how much has been searched for its end
        self._pieces: list[Piece] = []

    def feed(self, text: str) -> list[Piece]:
        self._text += text
        while self._state():
            pass
        pieces, self._pieces = self._pieces, []
        return pieces

    def finish(self) -> list[Piece]:
        self._ended = True
        pieces = self.feed("")
        if self._gap and not self._after_call:
            pieces.append(Reasoning(self._gap) if self._thinking else Content(self._gap))
        return pieces

    def _start(self) -> bool:
        text = self._text.lstrip()
        if text.startswith(THINK):
            self._text, self._thinking = text.removeprefix(THINK), True
        elif THINK.startswith(text) and not self._ended:
            return False
        self._state, self._trim = self._reasoning if self._thinking else self._content, self._thinking
        return True

    def _reasoning(self) -> bool:
        if not self._pass_until(_END_THINK, Reasoning):
            return False
        self._text, self._gap = self._text.removeprefix(END_THINK), ""
        self._state, self._trim, self._thinking = self._content, True, False
        return True

    def _content(self) -> bool:
        if not self._pass_until(self._syntax.opening if self._syntax else None, Content):
            return False
        self._state, self._searched = self._call, 0
        return True

    def _call(self) -> bool:
        assert self._syntax
        text, end = self._text, self._text.find(END_CALL, self._searched)
        if end < 0 and not self._ended:
            self._searched = max(self._searched, len(text) - len(END_CALL))
            return False
        body, rest = (text, "") if end < 0 else (text[:end], text[end + len(END_CALL) :])
        try:
            calls = self._syntax.read(body.removeprefix(CALL), self._schemas)
        except Unfinished:
            if end >= 0:
                self._searched = end + 1
                return True
            calls = []
        if calls and (text.startswith(CALL) or all(call.name in self._schemas for call in calls)):
            self._pieces += calls
            self._text, self._gap, self._after_call = rest, "", True
        else:  # only the opening is given up, since a good call may follow it
            opening = self._syntax.opening.whole.match(text)
            assert opening
            self._pass(opening.end(), Content)
        self._state = self._content
        return True

    def _pass_until(self, wanted: _Wanted | None, kind: type[Content | Reasoning]) -> bool:
        """Pass on the text that is surely before what is wanted. True if that is now at the front."""
        if self._trim:
            self._text = self._text.lstrip("\n")
            self._trim = not self._text
        if wanted and (match := wanted.whole.search(self._text)):
            self._pass(match.start(), kind)
            return True
        self._pass(wanted.clear_until(self._text) if wanted and not self._ended else len(self._text), kind)
        return False

    def _pass(self, length: int, kind: type[Content | Reasoning]) -> None:
        text, self._text = self._text[:length], self._text[length:]
        if shown := text.rstrip():
            self._pieces.append(kind(self._gap + shown))
            self._gap, self._after_call = "", False
        self._gap += text[len(shown) :]
