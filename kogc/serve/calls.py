"""Reads the text of a tool call: a JSON object, or <function=...> with <parameter=...> elements."""

from __future__ import annotations

import ast
import json
import re
import warnings
from typing import Any

from kogc.serve.pieces import Call, Schemas

_FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>(.*)</function>\s*", re.DOTALL)
_BETWEEN_FUNCTIONS = re.compile(r"(?<=</function>)\s*(?:<tool_call>\s*)?(?=<function=)")
_PARAMETER = re.compile(r"(\A\s*|</parameter>\s*|(?<=\n))<parameter=([^<>\n]+)>")
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


class Unfinished(Exception):
    """The text stops inside a value, so what looked like the call's end belongs to that value."""


def call_of(name: object, arguments: object) -> Call | None:
    """None unless the name is text, and the arguments are a JSON object or the text of one."""
    try:
        if isinstance(arguments, str):
            arguments = json.loads(arguments.strip() or "{}", strict=False)
        if name and isinstance(name, str) and isinstance(arguments, dict):
            return Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    except (ValueError, RecursionError):
        pass
    return None


def json_calls(body: str, schemas: Schemas) -> list[Call]:
    """The call in {"name": ..., "arguments": {...}}, or none if it is malformed."""
    try:
        found = json.loads(body, strict=False)  # models leave line breaks in strings
    except (ValueError, RecursionError) as error:
        if str(error).startswith("Unterminated string"):
            raise Unfinished from None
        return []
    if not isinstance(found, dict) or set(found) not in ({"name"}, {"name", "arguments"}, {"name", "parameters"}):
        return []
    call = call_of(found["name"], found.get("arguments", found.get("parameters", {})))
    return [call] if call else []


def xml_calls(body: str, schemas: Schemas) -> list[Call]:
    """The calls in a run of <function=...> elements, or none if any is malformed."""
    if not body.rstrip().endswith("</function>") and body.rfind("<parameter=") > body.rfind("</parameter>"):
        raise Unfinished
    calls = []
    for element in _BETWEEN_FUNCTIONS.split(body):
        if not (match := _FUNCTION.fullmatch(element)):
            return []
        name = match[1].strip()
        if not (call := call_of(name, _parameters(match[2], schemas.get(name, {})))):
            return []
        calls.append(call)
    return calls


def _parameters(text: str, schema: dict[str, Any]) -> dict[str, Any] | None:
    """Values are not escaped, so a tag counts only where it can be one. Models sometimes leave </parameter> out."""
    properties = found if isinstance(found := schema.get("properties"), dict) else {}
    tags: dict[str, re.Match[str]] = {}
    for tag in _PARAMETER.finditer(text):
        key = tag[2].strip()
        if not tags or tag[1] or (key in properties and key not in tags):
            if key in tags:
                return None
            tags[key] = tag
    starts = [*(tag.start() for tag in tags.values()), None]
    if text[: starts[0]].strip():
        return None
    values = {}
    for (key, tag), end in zip(tags.items(), starts[1:], strict=True):
        value = text[tag.end() : end]
        if end is None and value.rstrip().endswith("</parameter>"):
            value = value.rstrip().removesuffix("</parameter>")
        values[key] = _typed(value.removeprefix("\n").removesuffix("\n"), _types(properties.get(key), schema))
    return values


def _types(schema: object, root: dict[str, Any], depth: int = 4) -> set[str]:
    """The JSON types that a schema allows; none if it does not say."""
    if not isinstance(schema, dict) or not depth:
        return set()

    def listed(key: str) -> list[Any]:
        return value if isinstance(value := schema.get(key, []), list) else [value]

    if named := {kind for kind in listed("type") if isinstance(kind, str)}:
        return named | ({"null"} if schema.get("nullable") else set())
    others = [*listed("anyOf"), *listed("oneOf"), *listed("allOf")]
    if isinstance(reference := schema.get("$ref"), str):
        target: object = root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        others.append(target)
    values = {_JSON_TYPES.get(type(value), "string") for value in [*listed("enum"), *listed("const")]}
    return values.union(*(_types(other, root, depth - 1) for other in others[:16]))


def _typed(text: str, types: set[str]) -> Any:
    """The value that the text spells if the schema allows its type, and else the text, which the tool can judge."""
    if types <= {"string"}:
        return text
    try:
        try:
            value = json.loads(text, strict=False)
        except ValueError:  # some templates show a model Python's spellings
            with warnings.catch_warnings(action="ignore"):
                value = ast.literal_eval(text.strip())
        json.dumps(value, allow_nan=False)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return text
    kind = _JSON_TYPES.get(type(value))
    if kind == "number" and "number" not in types and value.is_integer():
        value, kind = int(value), "integer"
    allowed = kind in types or (kind == "integer" and "number" in types) or (kind == "null" and "string" not in types)
    return value if allowed else text
