"""The bodies of OpenAI's requests, and what each asks of a generator."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

_MOST_STOPS = 16
_LONGEST_STOP = 256
_MOST_ALTERNATIVES = 20
_MOST_CONTAINERS = 40_000  # objects and arrays in a body. Decoding them holds the GIL
_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions

_Stop = Annotated[str, Meta(max_length=_LONGEST_STOP)]
_Alternatives = Annotated[int, Meta(ge=0, le=_MOST_ALTERNATIVES)]


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        kind = kinds.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Function(Struct):
    name: Annotated[str, Meta(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Struct):
    type: Literal["function"]
    function: Function


class _Schema(Struct):
    schema: dict[str, Any]


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Sampling(Struct, kw_only=True):
    """Fields that are options of `generate` as they stand. It checks their ranges."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=_MOST_STOPS)] | None = None
    # Beyond OpenAI's:
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    speculate: str | None = None
    draft_tokens: int | None = None
    accept: str | None = None
    allow_special_tokens: bool | None = None


class Body(_Sampling, kw_only=True, forbid_unknown_fields=True):
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    response_format: _Format | None = None
    # Taken only with the values that ask for nothing: see `_IDLE_VALUES`.
    n: int | None = None
    logit_bias: dict[str, float] | None = None
    # Without effect:
    model: str | None = None
    user: str | None = None

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def options(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in _Sampling.__struct_fields__}
        kind = self.response_format
        if kind and kind.type == "json_object":
            options["json_schema"] = {"type": "object"}
        elif kind and kind.type == "json_schema":
            if kind.json_schema is None:
                raise ApiError(400, 'response_format lacks its schema. Add "json_schema": {"schema": {...}}.')
            options["json_schema"] = kind.json_schema.schema
        return options


class TextBody(Body, kw_only=True):
    prompt: str | list[Any]
    logprobs: _Alternatives | None = None
    best_of: int | None = None
    echo: bool | None = None
    suffix: str | None = None

    def one_prompt(self) -> str | list[int]:
        if isinstance(self.prompt, str):
            return self.prompt
        lone = self.prompt[0] if len(self.prompt) == 1 and isinstance(self.prompt[0], str | list) else self.prompt
        if isinstance(lone, list) and not all(type(item) is int for item in lone):
            raise ApiError(400, "prompt must be one text or one list of token ids. Send a request for each.", "prompt")
        return lone

    def options(self) -> dict[str, Any]:
        most = _COMPLETION_TOKENS if self.max_tokens is None else self.max_tokens
        return super().options() | {"max_tokens": most, "logprobs": self.logprobs}


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: _Alternatives | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    store: bool | None = None
    # Without effect:
    metadata: dict[str, Any] | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None

    def options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, 'top_logprobs needs "logprobs": true.', "top_logprobs")
        return super().options() | {
            "max_tokens": self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            "logprobs": (self.top_logprobs or 0) if self.logprobs else None,
            "template_variables": self.chat_template_kwargs,
        }


_Body = TypeVar("_Body", bound=Body)
_IDLE_VALUES = {"n": 1, "best_of": 1, "logit_bias": {}, "echo": False, "suffix": "", "store": False}


def read_body(data: bytes, kind: type[_Body]) -> _Body:
    if _count_openings(data) > _MOST_CONTAINERS and _count_openings(_without_strings(data)) > _MOST_CONTAINERS:
        raise ApiError(
            400,
            f"The request has more than {_MOST_CONTAINERS} objects and arrays. Send fewer, or nest them less deeply.",
        )
    try:
        body = msgspec.json.decode(data, type=kind)
    except msgspec.ValidationError as error:
        raise ApiError(400, f"The request is not valid: {str(error)[:300]}. Correct or remove that field.") from None
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise ApiError(400, f"The body is not JSON that can be read ({error}). Send one object, in UTF-8.") from None
    for name, idle in _IDLE_VALUES.items():
        if getattr(body, name, None) not in (None, idle):
            raise ApiError(400, f"{name} is not supported, other than as {idle!r}. Leave it out.", name)
    return body


def _count_openings(json: bytes) -> int:
    return json.count(b"{") + json.count(b"[")


def _without_strings(json: bytes) -> bytes:
    unescaped = json.replace(b"\\\\", b"").replace(b'\\"', b"")
    return b"".join(unescaped.split(b'"')[::2])
