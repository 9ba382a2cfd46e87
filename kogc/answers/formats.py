"""The ways in which models write reasoning and tool calls, and how a chat template shows which one it uses."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kogc.answers import calls, harmony, tags
from kogc.answers.pieces import Parser, Schemas
from kogc.base.errors import KogcError
from kogc.text import Text


@dataclass(frozen=True)
class Format:
    name: str
    parser: Callable[[Schemas, bool], Parser]  # given the tools, and whether the prompt has opened <think>
    markers: tuple[str, ...] = ()  # tokens that the parser must see, even if they are special
    # How a call opens, which is put in the model's mouth to force one. Empty if the format has no tools.
    any_call: str = ""
    named_call: str = ""  # with NAME for the tool's
    write_call: Callable[[str, dict[str, Any]], str] | None = None  # for a template that shows no earlier calls
    turn_ends: tuple[str, ...] = ()
    not_turn_ends: tuple[str, ...] = ()  # whatever the checkpoint's configs say


NONE = Format("none", lambda schemas, thinking: Parser())
THINK = Format("think", lambda schemas, thinking: tags.TagParser(None, schemas, thinking), tags.MARKERS)
JSON = Format(
    "json",
    lambda schemas, thinking: tags.TagParser(tags.JSON, schemas, thinking),
    tags.MARKERS,
    any_call='<tool_call>\n{"name": "',
    named_call='<tool_call>\n{"name": "NAME", "arguments":',
    write_call=calls.json_text,
)
XML = Format(
    "xml",
    lambda schemas, thinking: tags.TagParser(tags.XML, schemas, thinking),
    tags.MARKERS,
    any_call="<tool_call>\n<function",  # the `=` often shares a token with the name
    named_call="<tool_call>\n<function=NAME>\n",
    write_call=calls.xml_text,
)
HARMONY = Format(
    "harmony",
    lambda schemas, thinking: harmony.HarmonyParser(schemas),
    harmony.MARKERS,
    any_call="<|channel|>commentary to=functions",
    named_call="<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
    turn_ends=harmony.TURN_ENDS,
    not_turn_ends=(harmony.END,),
)
FORMATS = {each.name: each for each in (HARMONY, JSON, XML, THINK, NONE)}


def choose_format(name: str, template: str, text: Text) -> Format:
    """`name` is a format's, or `auto` for the one that the template's source writes."""
    lacking = [marker for marker in harmony.MARKERS if text.token_id(marker) is None]
    if name == HARMONY.name and lacking:
        raise KogcError(f"{text.path}: --parser harmony needs the token {lacking[0]}, which this tokenizer lacks")
    if name != "auto":
        return FORMATS[name]
    if harmony.CHANNEL in template and not lacking:
        return HARMONY
    if tags.CALL in template and "<function=" in template and "<parameter=" in template:
        return XML
    if tags.CALL in template and re.search(r'"arguments\\?": ', template):
        return JSON
    return THINK if tags.THINK in template or tags.END_THINK in template else NONE
