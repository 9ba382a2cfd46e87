"""Parses Harmony, where an answer is a series of <|start|>HEADER<|message|>TEXT<|end|>.

The header names a channel and, for a call, a recipient. Markers count only as tokens, never when spelt out.
"""

from __future__ import annotations

import re

from kogc.serve.calls import call_of
from kogc.serve.pieces import Content, Parser, Piece, Reasoning, Schemas

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
TURN_ENDS = "<|call|>", "<|return|>"
MARKERS = START, CHANNEL, CONSTRAIN, MESSAGE, END, *TURN_ENDS

_WORDS = "assistant", "analysis", "commentary", "final"
_ROUTINE = re.compile(rf"(?:\s*(?:{'|'.join(_WORDS)}))*\s*")
_RECIPIENT = re.compile(r"\bto=(?!assistant\b)(\S+)")


class HarmonyParser(Parser):
    """The `analysis` channel is reasoning, and the others are content. It starts inside the first header."""

    def __init__(self, schemas: Schemas) -> None:
        self._schemas = schemas
        self._held: list[str] = []  # a header, or a call's arguments
        self._recipient = ""
        self._kind: type[Content | Reasoning] | None = None  # of the message; None in a header
        self._seen: set[type[Content | Reasoning]] = set()
        self._fresh = True  # the message has given no text yet

    def feed(self, text: str) -> list[Piece]:
        if self._kind is None or self._recipient:
            self._held.append(text)
            return []
        return self._say(self._kind, text)

    def mark(self, marker: str) -> list[Piece]:
        if self._kind is None and marker == MESSAGE:
            header, self._held = "".join(self._held), []
            self._recipient = found[1] if (found := _RECIPIENT.search(header)) else ""
            self._kind = Reasoning if "analysis" in header.replace(self._recipient, "") else Content
        elif self._kind is None and marker in (CHANNEL, CONSTRAIN):
            self._held.append(" ")
        elif marker not in (MESSAGE, CONSTRAIN):  # a model may go on to its next header without <|end|>
            return self.finish()
        return []

    def finish(self) -> list[Piece]:
        text, recipient, in_header = "".join(self._held), self._recipient, self._kind is None
        if in_header:  # it never became a message, so anything but its routine words is the model's text
            text = _ROUTINE.sub("", text, count=1)
            pieces = [] if any(word.startswith(text) for word in _WORDS) else self._say(Content, text)
        elif recipient:
            call = call_of(self._tool(recipient), text) if text.strip() or self._takes_nothing(recipient) else None
            pieces = [call] if call else self._say(Content, f"to={recipient} {text}")
        else:
            pieces = []
        self._held, self._recipient, self._kind, self._fresh = [], "", None, True
        return pieces

    def _tool(self, recipient: str) -> str | None:
        """An unknown function is still called, so that the client can tell the model of its mistake."""
        name = recipient.removeprefix("functions.")
        for offered in (name, name.removesuffix("json")):  # the content type is sometimes joined to the name
            if offered in self._schemas:
                return offered
        return name if self._schemas and name != recipient else None

    def _takes_nothing(self, recipient: str) -> bool:
        """Else a call with no text has been cut off."""
        name = self._tool(recipient)
        return name in self._schemas and not self._schemas[name].get("properties")

    def _say(self, kind: type[Content | Reasoning], text: str) -> list[Piece]:
        if not text:
            return []
        gap = "\n\n" if self._fresh and kind in self._seen else ""
        self._seen.add(kind)
        self._fresh = False
        return [kind(gap + text)]
