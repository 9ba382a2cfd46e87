"""Parses answers that have reasoning in <think> tags and calls in <tool_call> tags.

A model can repeat anything until its context is full, so no text is read more than a few times.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

from kogc.answers.calls import ends_in_parameter, ends_in_string, json_calls, xml_calls
from kogc.answers.pieces import Call, Content, Parser, Piece, Reasoning, Schemas

THINK, END_THINK, CALL, END_CALL = MARKERS = "<think>", "</think>", "<tool_call>", "</tool_call>"
FUNCTION = "<function="

_TAGS = *MARKERS, FUNCTION
_TAG = re.compile(f"({'|'.join(_TAGS)})")
_TAG_STARTS = {tag[:length] for tag in _TAGS for length in range(1, len(tag))}


@dataclass(frozen=True)
class Syntax:
    body: str  # how what follows <tool_call> starts
    opening: re.Pattern[str]
    ends_in_value: Callable[[str, bool], bool]  # given more of a call, and whether that starts in a value
    read: Callable[[str, Schemas], list[Call]]


JSON = Syntax("{", re.compile(rf"{CALL}\s*\{{"), ends_in_string, json_calls)
# Models often leave the outer tag out.
XML = Syntax(FUNCTION, re.compile(rf"(?:{CALL}\s*)?{FUNCTION}"), ends_in_parameter, xml_calls)


class TagParser(Parser):
    """Reasoning counts only at the start. A call is held until it ends, and is content if it cannot be read.

    A call in reasoning is only a draft, unless the model then ends its turn with no </think>.
    """

    def __init__(self, syntax: Syntax | None, schemas: Schemas, thinking: bool) -> None:
        """`thinking` says that the prompt has opened <think>."""
        self._syntax, self._schemas = syntax if schemas else None, schemas
        self._state: Callable[[str], None] = self._start  # it takes a tag, or text that has none
        self._kind: type[Content | Reasoning] = Reasoning if thinking else Content
        self._tail = ""  # what may be the start of a tag
        self._held: list[str] = []  # what may be a call
        self._scanned, self._in_value = 0, False  # how many of those have been looked at, and where they end
        self._gap: list[str] = []  # white space, which is dropped if a tag comes next
        self._trim = thinking  # whether line breaks are still those that follow a tag
        self._after_call = False
        self._pieces: list[Piece] = []

    def feed(self, text: str) -> list[Piece]:
        text, self._tail = self._tail + text, ""
        if (last := text.rfind("<")) >= 0 and text[last:] in _TAG_STARTS:
            text, self._tail = text[:last], text[last:]
        for part in filter(None, _TAG.split(text)):
            self._state(part)
        pieces, self._pieces = self._pieces, []
        return pieces

    def special(self, spelling: str) -> list[Piece]:
        return self.feed(spelling) if self._state in (self._call, self._draft) else []

    def finish(self, cut_off: bool) -> list[Piece]:
        if self._tail:
            self._state(self._tail)
        if self._state == self._call:
            self._end_call()
        elif self._state == self._draft and not cut_off:
            self._end_drafts()
        else:
            self._say(self._release())
        if self._gap and not self._after_call:
            self._pieces.append(self._kind("".join(self._gap)))
        return self._pieces

    def _start(self, part: str) -> None:
        if part == THINK:
            self._held, self._state, self._kind, self._trim = [], self._prose, Reasoning, True
        elif part.isspace():
            self._held.append(part)
        else:
            self._back_to_prose(part)

    def _prose(self, part: str) -> None:
        if part == END_THINK and self._kind is Reasoning:
            self._gap, self._kind, self._trim = [], Content, True
        elif self._syntax and part == CALL:
            self._held, self._state = [part], self._opening
        elif self._syntax and part == self._syntax.body == FUNCTION:
            self._opening(part)
        else:
            self._say(part)

    def _opening(self, part: str) -> None:
        assert self._syntax
        if part.lstrip().startswith(self._syntax.body):
            self._state = self._draft if self._kind is Reasoning else self._call
        elif not part.isspace():
            return self._back_to_prose(part)
        self._held.append(part)

    def _draft(self, part: str) -> None:
        self._back_to_prose(part) if part == END_THINK else self._held.append(part)

    def _call(self, part: str) -> None:
        assert self._syntax
        if part == END_CALL:
            self._in_value = self._syntax.ends_in_value("".join(self._held[self._scanned :]), self._in_value)
            self._scanned = len(self._held)
        self._held.append(part)
        if part == END_CALL and not self._in_value:
            self._end_call()

    def _end_call(self) -> None:
        assert self._syntax
        text = self._release()
        if self._take_calls(text.removesuffix(END_CALL)):
            return
        # Good calls may be among the bad, each from its opening to its end or to the next opening.
        starts = [opening.start() for opening in self._syntax.opening.finditer(text)]
        for start, end in pairwise([*starts, len(text)]):
            body, _, rest = text[start:end].partition(END_CALL)
            self._say(rest if self._take_calls(body) else text[start:end])

    def _end_drafts(self) -> None:
        parser = TagParser(self._syntax, self._schemas, False)
        for piece in parser.feed(self._release()) + parser.finish(False):
            if isinstance(piece, Call):
                self._add([piece])
                self._kind = Content
            else:
                self._say(piece.text)

    def _take_calls(self, text: str) -> bool:
        """An unknown tool is still called, so that the client can tell the model, but only from inside <tool_call>."""
        assert self._syntax
        calls = self._syntax.read(text.removeprefix(CALL), self._schemas)
        if not calls or not (text.startswith(CALL) or all(call.name in self._schemas for call in calls)):
            return False
        self._add(calls)
        return True

    def _add(self, calls: list[Call]) -> None:
        self._pieces += calls
        self._gap, self._trim, self._after_call = [], False, True

    def _release(self) -> str:
        text = "".join(self._held)
        self._held, self._scanned, self._in_value, self._state = [], 0, False, self._prose
        return text

    def _back_to_prose(self, part: str) -> None:
        self._say(self._release())
        self._prose(part)

    def _say(self, text: str) -> None:
        if self._trim:
            text = text.lstrip("\n")
            self._trim = not text
        if shown := text.rstrip():
            self._pieces.append(self._kind("".join(self._gap) + shown))
            self._gap, self._after_call = [], False
        if gap := text[len(shown) :]:
            self._gap.append(gap)
