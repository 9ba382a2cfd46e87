"""A request's messages and tools, in the shapes that published chat templates read."""

from __future__ import annotations

import json
import re
from typing import Any

from kogc.serve.errors import ApiError
from kogc.serve.requests import Message, Tool

Json = dict[str, Any]
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\n*", re.DOTALL)


def plain_messages(messages: list[Message], late_system_role: str) -> list[Json]:
    """Content is always text, arguments are objects, and the opening instructions are one system message.

    Templates show no call's id, so results are put in the order of their calls.
    """
    shaped: list[Json] = []
    asked: dict[str, tuple[int, str]] = {}  # each call of the latest assistant's message: its place, and its tool
    for number, message in enumerate(messages):
        entry: Json = {"role": message.role, "content": message.content}
        if message.name:
            entry["name"] = message.name
        place = len(shaped)
        if message.role in ("system", "developer"):
            if len(shaped) == 1 and shaped[0]["role"] == "system":
                shaped[0]["content"] += "\n\n" + message.content
                continue
            entry["role"] = late_system_role if shaped else "system"
        elif message.role == "assistant":
            entry |= _assistant(message)
            asked = {call.id: (order, call.function.name) for order, call in enumerate(message.tool_calls)}
        elif message.role == "tool":
            if message.tool_call_id not in asked:
                param = f"messages[{number}].tool_call_id"
                raise ApiError(f"`{param}` must be the id of a call in the assistant's message before it", param)
            order, name = asked[message.tool_call_id]
            entry |= {"tool_call_id": message.tool_call_id, "name": name}
            while shaped[place - 1]["role"] == "tool" and asked[shaped[place - 1]["tool_call_id"]][0] > order:
                place -= 1
        shaped.insert(place, entry)
    return shaped


def _assistant(message: Message) -> Json:
    """Templates test whether a key is there, so empty ones are left out."""
    entry: Json = {}
    if reasoning := message.reasoning_content or message.reasoning:
        entry["reasoning_content"] = reasoning
    elif thought := _THOUGHT.match(message.content):  # some clients keep it in the content
        entry = {"reasoning_content": thought[1].strip("\n"), "content": message.content[thought.end() :]}
    if message.tool_calls:
        entry["tool_calls"] = [call.model_dump() for call in message.tool_calls]
    return entry


def plain_tools(tools: list[Tool]) -> list[Json]:
    return [tool.model_dump() for tool in tools]


def harmony_messages(messages: list[Json]) -> list[Json]:
    """Its template reads one call a message, and takes a result to be from the call before it.

    With a call it takes `thinking` or content but not both, and writes either as reasoning.
    """
    shaped: list[Json] = []
    waiting: list[Json] = []  # calls whose results are yet to come

    def add_calls(count: int) -> None:
        shaped.extend(waiting[:count])
        del waiting[:count]

    for message in messages:
        if message["role"] == "tool":
            ids = [each["tool_calls"][0]["id"] for each in waiting]
            add_calls(ids.index(message["tool_call_id"]) + 1 if message["tool_call_id"] in ids else 0)
        else:
            add_calls(len(waiting))
        if "tool_calls" not in message:
            shaped.append({"role": message["role"], "content": message["content"]})
            continue
        waiting += [{"role": "assistant", "content": "", "tool_calls": [call]} for call in message["tool_calls"]]
        if thinking := "\n\n".join(filter(None, [message.get("reasoning_content"), message["content"]])):
            waiting[0]["thinking"] = thinking
    return shaped + waiting


def harmony_tools(tools: list[Json]) -> list[Json]:
    """Its template adds the default of a choice to a text, which fails unless that default is text too."""
    for tool in tools:
        properties = tool["function"]["parameters"].get("properties")
        for schema in properties.values() if isinstance(properties, dict) else ():
            is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
            if is_choice and not isinstance(schema.get("default", ""), str):
                schema["default"] = json.dumps(schema["default"])
    return tools
