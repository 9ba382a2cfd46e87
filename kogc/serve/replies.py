"""An answer as OpenAI's JSON: whole, or as a stream's chunks."""

from __future__ import annotations

import secrets
import time
from typing import Any

from kogc.answers.pieces import Call, Content, Piece, Reasoning
from kogc.serve.requests import ChatRequest, Request
from kogc.serve.worker import Ending

Json = dict[str, Any]


class Reply:
    def __init__(self, request: Request, model: str) -> None:
        self.streamed = request.stream
        self._chat, self._wants_usage = isinstance(request, ChatRequest), request.stream_options.include_usage
        self._head = {
            "id": ("chatcmpl-" if self._chat else "cmpl-") + secrets.token_hex(12),
            "object": ("chat.completion" + ".chunk" * self.streamed) if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._calls, self._opened = 0, False

    def whole(self, pieces: list[Piece], ending: Ending) -> Json:
        content = "".join(piece.text for piece in pieces if isinstance(piece, Content))
        choice: Json = {"text": content}
        if self._chat:
            calls = [_call(piece) for piece in pieces if isinstance(piece, Call)]
            message: Json = {"role": "assistant", "content": None if calls and not content else content}
            if reasoning := "".join(piece.text for piece in pieces if isinstance(piece, Reasoning)):
                message |= _reasoning(reasoning)
            choice = {"message": message | ({"tool_calls": calls} if calls else {})}
        return self._with_choice(choice, ending.reason) | {"usage": _usage(ending)}

    def chunks(self, pieces: list[Piece], ending: Ending | None) -> list[Json]:
        chunks = []
        if self._chat and not self._opened:
            self._opened = True
            chunks.append(self._with_choice({"delta": {"role": "assistant", "content": ""}}))
        chunks += [self._with_choice(self._change(piece)) for piece in pieces]
        if ending:
            chunks.append(self._with_choice({"delta": {}} if self._chat else {"text": ""}, ending.reason))
            if self._wants_usage:
                chunks.append({**self._head, "choices": [], "usage": _usage(ending)})
        return chunks

    def _change(self, piece: Piece) -> Json:
        if isinstance(piece, Call):
            self._calls += 1
            return {"delta": {"tool_calls": [{"index": self._calls - 1, **_call(piece)}]}}
        if isinstance(piece, Reasoning):
            return {"delta": _reasoning(piece.text)}
        return {"delta": {"content": piece.text}} if self._chat else {"text": piece.text}

    def _with_choice(self, choice: Json, finish_reason: str | None = None) -> Json:
        choices = [{"index": 0, **choice, "logprobs": None, "finish_reason": finish_reason}]
        return {**self._head, "choices": choices, **({"usage": None} if self._wants_usage else {})}


def _reasoning(text: str) -> Json:
    """OpenAI's API has no field for it, and clients read one or the other of these."""
    return {"reasoning_content": text, "reasoning": text}


def _call(call: Call) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": "call_" + secrets.token_hex(12), "type": "function", "function": function}


def _usage(ending: Ending) -> Json:
    return {
        "prompt_tokens": ending.prompt_tokens,
        "completion_tokens": ending.completion_tokens,
        "total_tokens": ending.prompt_tokens + ending.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": ending.cached_tokens},
    }
