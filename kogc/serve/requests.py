"""The bodies of requests: what is honoured, what is ignored, and what is refused."""

from __future__ import annotations

import contextlib
import hashlib
import json
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from kogc.base.errors import printable, suggest
from kogc.serve.errors import ApiError

_DEPTH = 64
_MEDIA = "audio", "images", "videos"
# These do not change the answer.
_IGNORED = {
    *("model", "metadata", "store", "service_tier", "prediction"),
    *("prompt_cache_options", "prompt_cache_retention", "cache_prompt"),
}
# These would, and cannot be honoured, so only the values that ask for nothing are accepted.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("n", "best_of", "repetition_penalty", "repeat_penalty", "typical_p"), (1,)),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_p", "min_tokens", "top_logprobs"), (0,)),
    **dict.fromkeys(("audio", "moderation", "web_search_options"), ()),
    "echo": (False,),
    "function_call": ("none",),
    "functions": ([],),
    "logit_bias": ({},),
    "logprobs": (False,),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "verbosity": ("medium",),
}


def _texts_of_parts(content: object) -> list[str]:
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list):
        raise ValueError("it must be a string or a list of text parts")
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
            raise ValueError('only text is supported, in parts of the form {"type": "text", "text": "..."}')
        texts.append(part[kind])
    return texts


def _object_or_text(arguments: object) -> object:
    """Text that is not a JSON object stays text: a model wrote it, and the conversation must go on."""
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            return value if isinstance(value := _load(arguments.strip() or "{}"), dict) else arguments
    elif not isinstance(arguments, dict):
        raise ValueError("it must be the text of a JSON object")
    return arguments


def _as_list(stop: object) -> object:
    return [stop] if isinstance(stop, str) else stop


def _one_prompt(prompt: object) -> object:
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise ValueError("only one prompt a request is supported")
        prompt = prompt[0]
    if not isinstance(prompt, str) and not (isinstance(prompt, list) and all(type(each) is int for each in prompt)):
        raise ValueError("it must be a string or a list of token ids")
    return prompt


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, value: Any) -> Any:
        return _without_nulls(value) if isinstance(value, dict) else value


class _ForTemplate(_Object):
    """A template may write all its keys, in their order, so it is also kept as it was sent."""

    sent: dict[str, Any] = Field(exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, value: Any) -> Any:
        return _without_nulls(value) | {"sent": value} if isinstance(value, dict) else value


class Invocation(_ForTemplate):
    name: str
    arguments: Annotated[dict[str, Any] | str, BeforeValidator(_object_or_text)] = {}


class ToolCall(_ForTemplate):
    id: str = ""
    type: Literal["function"] = "function"
    function: Invocation


class Message(_ForTemplate):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[str], BeforeValidator(_texts_of_parts)] = []
    refusal: str = ""
    name: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    thinking: str = ""
    tool_calls: list[ToolCall] = []
    function_call: Invocation | None = None  # the older form of a call
    tool_call_id: str = ""

    @property
    def calls(self) -> list[ToolCall]:
        older = [ToolCall.model_validate({"function": self.function_call.sent})] if self.function_call else []
        return self.tool_calls + older

    @model_validator(mode="after")
    def _nothing_is_dropped(self) -> Self:
        if media := next((key for key in _MEDIA if self.sent.get(key)), None):
            raise ValueError(f"only text is supported, so leave `{media}` out")
        if self.calls and self.role != "assistant":
            raise ValueError("only an assistant's message can have calls")
        return self


class Function(_ForTemplate):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}


class Tool(_ForTemplate):
    type: Literal["function"] = "function"
    function: Function


class StreamOptions(_Object):
    include_usage: bool = False


class Request(_Object):
    """What both endpoints take."""

    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    ignore_eos: bool = False
    stop: Annotated[list[Annotated[str, Field(max_length=256)]], BeforeValidator(_as_list)] = Field([], max_length=16)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: Any = None
    prompt_cache_key: Any = None
    safety_identifier: Any = None
    user: Any = None

    @property
    def scope(self) -> str:
        """Requests share work only if all these agree. It is a hash, so the time of a comparison tells nothing."""
        names = self.cache_salt, self.prompt_cache_key, self.safety_identifier, self.user
        return hashlib.sha256(json.dumps(names).encode()).hexdigest()


class CompletionRequest(Request):
    prompt: Annotated[str | list[int], BeforeValidator(_one_prompt)]
    max_tokens: int | None = Field(16, ge=1)


class ChatRequest(Request):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    tools: list[Tool] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: dict[str, Any] = {}


R = TypeVar("R", bound=Request)


def read_request(kind: type[R], body: bytes) -> R:
    try:
        values = _load(body)
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error}", code="invalid_json") from None
    if not isinstance(values, dict):
        raise ApiError("the body must be a JSON object", code="invalid_json")
    for key, value in values.items():
        if value is not None and key not in kind.model_fields and key not in _IGNORED:
            _check_neutral(kind, key, value)
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])[1:]
        cause = "it must be an object" if first["type"] == "model_type" else first["msg"].removeprefix("Value error, ")
        code = "missing_required_parameter" if first["type"] == "missing" else "invalid_value"
        raise ApiError(f"`{param}`: {cause}", param, code) from None


def _check_neutral(kind: type[Request], key: str, value: object) -> None:
    if key not in _NEUTRAL:
        name = printable(key[:80])
        raise ApiError(f"`{name}` is not a known parameter{suggest(key, kind.model_fields)}", name, "unknown_parameter")
    # In a plain completion, `logprobs: 0` asks for those of the chosen tokens.
    if value not in _NEUTRAL[key] or (key == "logprobs" and value is not False):
        remedy = "".join(f", or set it to {json.dumps(neutral)}" for neutral in _NEUTRAL[key])
        raise ApiError(f"`{key}` is not supported; leave it out{remedy}", key, "unsupported_parameter")


def _load(text: str | bytes) -> Any:
    """JSON that is shallow enough for whatever walks it later."""
    too_deep = ValueError(f"it is nested more than {_DEPTH} deep")
    try:
        level = [value := json.loads(text)]
    except RecursionError:
        raise too_deep from None
    for _ in range(_DEPTH):
        groups = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [child for group in groups for child in group]):
            return value
    raise too_deep
