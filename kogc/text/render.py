"""Renders a chat template, as a program of its own: for each line of JSON on stdin, a line of JSON on stdout.

A template comes with a download. Jinja's sandbox keeps it from Python's internals, but only a process can be
held to a time and a memory limit. This file imports nothing from kogc, so that it starts quickly.
"""

from __future__ import annotations

import contextlib
import functools
import json
import resource
import signal
import sys
import traceback
from datetime import datetime
from typing import Any

import jinja2
from jinja2 import ext, nodes, parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _Generation(ext.Extension):
    """transformers' tag, which only marks the assistant's text for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


@functools.cache
def _compile(source: str) -> jinja2.Template:
    """With the settings and helpers that transformers gives a template."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _Generation]
    )
    environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    environment.filters["tojson"] = _to_json
    return environment.from_string(source)


def _render(source: str, variables: dict[str, Any], longest: int) -> str:
    if len(text := _compile(source).render(variables)) > longest:
        _refuse(f"its text is over the limit of {longest:,} characters")
    return text


def _reply(request: dict[str, Any]) -> dict[str, Any]:
    with contextlib.suppress(ValueError, OSError):  # the limit is lower already, or this system has none
        resource.setrlimit(resource.RLIMIT_AS, (request["memory"], request["memory"]))
    signal.setitimer(signal.ITIMER_PROF, request["seconds"])  # its signal ends the process, even inside C code
    try:
        return {"text": _render(request["source"], request["variables"], request["longest"])}
    except jinja2.TemplateSyntaxError as error:
        return {"error": error.message, "line": error.lineno}
    except Exception as error:  # a template can raise whatever its expressions do
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == "<template>"]
        cause = "it needs too much memory" if isinstance(error, MemoryError) else str(error)[:300]
        return {"error": cause or type(error).__name__, "line": lines[-1] if lines else 1}


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    for line in sys.stdin:
        print(json.dumps(_reply(json.loads(line))), flush=True)
