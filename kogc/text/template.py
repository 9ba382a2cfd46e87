"""A checkpoint's chat templates, which are given what transformers would give them."""

from __future__ import annotations

import contextlib
import json
import re
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any, NamedTuple

from kogc.base import limits
from kogc.base.errors import Location, SourceError
from kogc.text.guard import GUARD

Message = dict[str, Any]
_PROGRAM = Path(__file__).with_name("render.py")
_REASONING = ("reasoning_content", "thinking", "reasoning")
_SPLIT_AT = re.compile(r"""split\(\s*['"]([^'"]{2,100})['"]""")


class Source(NamedTuple):
    file: str
    text: str


class TemplateError(SourceError):
    def __init__(self, name: str, line: int, reason: str) -> None:
        super().__init__(Location(name, line), f"this chat template cannot be used: {reason}")
        self.reason = reason


class ChatTemplate:
    """Templates by name, and the process that renders them, which lasts from the first use until `close`."""

    def __init__(self, sources: dict[str, Source], tokens: dict[str, str]) -> None:
        self._sources, self._tokens = sources, tokens
        self.name = sources.get("default", next(iter(sources.values()))).file
        self.source = "\n".join(sources[name].text for name in ("default", "tool_use") if name in sources)
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.RLock()

    def check(self) -> None:
        if "default" not in self._sources and "tool_use" in self._sources:
            return
        if len({self.render([{"role": "user", "content": content}]) for content in ("one", "another")}) == 1:
            raise TemplateError(self.name, 1, "it leaves the prompt out; the prompt is `messages[0].content`")

    def render(self, messages: list[Message], variables: dict[str, Any] | None = None) -> str:
        """The messages and the opening of the answer. A user's values must be `Text.guarded`."""
        variables = {"tools": None, "documents": None, **self._tokens, **(variables or {})}
        name = "tool_use" if variables["tools"] is not None and "tool_use" in self._sources else "default"
        if (source := self._sources.get(name)) is None:
            cause = f"it has the names {', '.join(self._sources)}, but no `default`; pass --chat-template FILE"
            raise TemplateError(self.name, 1, cause)
        messages = [_plain(message) for message in messages]
        text = self._render(source, messages, variables)

        # A template may cut earlier answers at a tag, to drop their reasoning. A guard must not hide the tag from it.
        tags = set(_SPLIT_AT.findall(source.text))
        if (opened := [_with_tags(message, tags) for message in messages]) != messages:
            cut = self._render(source, opened, variables)
            return text if cut.replace(GUARD, "") == text.replace(GUARD, "") else cut
        return text

    def _render(self, source: Source, messages: list[Message], variables: dict[str, Any]) -> str:
        variables = variables | {"messages": messages, "add_generation_prompt": True}
        request = {
            "source": source.text,
            "variables": variables,
            "longest": 4 * len(json.dumps(variables)) + limits.TEMPLATE_BYTES,
            "seconds": limits.TEMPLATE_SECONDS,
            "memory": limits.TEMPLATE_MEMORY,
        }
        with self._lock:
            reply = self._ask(json.dumps(request).encode() + b"\n")
        if "error" in reply:
            raise TemplateError(source.file, reply["line"], str(reply["error"]).replace(GUARD, ""))
        return str(reply["text"])

    def close(self) -> None:
        with self._lock:
            process, self._process = self._process, None
            if process:
                process.kill()
                with contextlib.suppress(BrokenPipeError), process:
                    pass  # leaving closes its pipes, and waits for it

    def start(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self.close()
                # In a session of its own, it does not hear a terminal's Ctrl-C. It ends when its input does.
                command, pipe = [sys.executable, "-P", str(_PROGRAM)], subprocess.PIPE
                self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True)
            return self._process

    def _ask(self, request: bytes) -> Any:
        process = self.start()
        assert process.stdin and process.stdout and process.stderr
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(request)
            process.stdin.flush()
        if (line := process.stdout.readline()).endswith(b"\n"):
            return json.loads(line)
        last_words = process.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
        timed_out = f"it runs past the limit of {limits.TEMPLATE_SECONDS} seconds"
        return {"error": timed_out if process.wait() < 0 else last_words, "line": 1}


def _plain(message: Message) -> Message:
    """With no null values, and with its reasoning under both of the names that templates read."""
    message = {key: value for key, value in message.items() if value is not None}
    reasoning = next((message[key] for key in _REASONING if key in message), None)
    return message if reasoning is None else {"thinking": reasoning} | message | {"reasoning_content": reasoning}


def _with_tags(message: Message, tags: set[str]) -> Message:
    if message["role"] != "assistant" or not isinstance(content := message.get("content"), str):
        return message
    for tag in tags:
        content = content.replace(tag[0] + GUARD + tag[1:], tag)
    return message | {"content": content}
