"""Reading a request's body, and the fields that every route that generates takes."""

import hashlib
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from ..errors import ApiError

MOST_CHOICES = 128  # for one prompt

_MOST_STOPS = 16
_LONGEST_STOP = 256
_MOST_ALTERNATIVES = 20
_MOST_CONTAINERS = 40_000  # objects and arrays in a body. Decoding them holds the GIL
# The JSON path in msgspec's errors. It has our field names, and never a client's own keys.
_PLACE = re.compile(r" - at `(\$[\w.\[\]]*)`\Z")

_Stop = Annotated[str, Meta(max_length=_LONGEST_STOP)]
Stops = Annotated[list[_Stop], Meta(max_length=_MOST_STOPS)]
Alternatives = Annotated[int, Meta(ge=0, le=_MOST_ALTERNATIVES)]


class Unsupported(Struct, frozen=True):
    """Describes a request field that is not supported.

    The field is accepted only as null or with one of the `idle` values, which ask for nothing, such as `store: false`.
    Otherwise the error ends with `remedy`.
    """

    idle: tuple[object, ...] = ()
    remedy: str = "Leave it out."


class Body(Struct, kw_only=True, forbid_unknown_fields=True):
    ignored: ClassVar[frozenset[str]] = frozenset(
        {"model", "metadata", "service_tier", "verbosity", "prompt_cache_options", "prompt_cache_retention"}
        | {"client_metadata", "storage_routing", "access_programs"}
    )
    unsupported: ClassVar[Mapping[str, Unsupported]] = {
        "store": Unsupported((False,), "Only /v1/responses stores its answers, so leave it out."),
        "modalities": Unsupported((["text"],)),
        "skip_special_tokens": Unsupported((True,)),
    }

    user: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None

    @property
    def names(self) -> bytes:
        """A digest of the fields by which the client names itself. Requests that differ in it share no cache."""
        return digest_of([self.user, self.safety_identifier, self.prompt_cache_key])


def digest_of(value: object) -> bytes:
    return hashlib.sha256(msgspec.json.encode(value)).digest()


class TextPart(Struct):
    type: Literal["text"]
    text: str


class _Prediction(Struct):
    type: Literal["content"]
    content: str | list[TextPart]


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _StructuredOutputs(Struct, forbid_unknown_fields=True):
    """The `structured_outputs` field, with vLLM's names for the constraints."""

    json: dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None


class _Options(Body, kw_only=True):
    """The request fields that are options of `generate` under the same names. `generate` checks their ranges."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    seed: int | None = None
    stop: _Stop | Stops | None = None
    # Beyond OpenAI's:
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=256)] | None = None
    regex: str | None = None
    choices: list[str] | None = None
    speculate: str | None = None
    draft_tokens: int | None = None
    accept: str | None = None
    allow_special_tokens: bool | None = None
    cache_salt: str | None = None


class GeneratingBody(_Options, kw_only=True):
    stream: bool = False
    stream_options: _StreamOptions | None = None
    prediction: _Prediction | str | None = None
    structured_outputs: _StructuredOutputs | None = None
    guided_json: dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None

    def options(self, schema: dict[str, Any] | None) -> dict[str, Any]:
        """Return the request's options for `generate`. `schema` is the JSON schema from the route's own field."""
        options = {
            name: getattr(self, name) for name in _Options.__struct_fields__ if name not in Body.__struct_fields__
        }
        if self.top_k == -1:
            options["top_k"] = 0
        if self.top_p == 0:  # no probability at all leaves the likeliest token
            options |= {"top_p": 1, "top_k": 1}
        predicted = self.prediction.content if isinstance(self.prediction, _Prediction) else self.prediction
        if isinstance(predicted, list):
            predicted = "".join(part.text for part in predicted)
        structured = self.structured_outputs or _StructuredOutputs()
        return options | {
            "prediction": predicted,
            "json_schema": _only("a schema", schema, structured.json, self.guided_json),
            "regex": _only("a regex", self.regex, structured.regex, self.guided_regex),
            "choices": _only("choices", self.choices, structured.choice, self.guided_choice),
        }


class _Schema(Struct):
    schema: dict[str, Any]


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class ChoicesBody(GeneratingBody, kw_only=True):
    """The request fields that chat completions and text completions share."""

    n: Annotated[int, Meta(ge=1, le=MOST_CHOICES)] = 1
    response_format: _Format | None = None

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    @property
    def schema(self) -> dict[str, Any] | None:
        if self.response_format is None:
            return None
        given = self.response_format.json_schema
        return schema_of(self.response_format.type, given.schema if given else None, "response_format")


def schema_of(kind: str, schema: dict[str, Any] | None, param: str) -> dict[str, Any] | None:
    """Return the JSON schema that one of OpenAI's format types asks for, or None for plain text.

    `param` names the request's field in errors.
    """
    if kind == "json_schema" and schema is None:
        raise ApiError(400, f"{param} lacks its schema. Add one, or ask for json_object.", param)
    return {"json_schema": schema, "json_object": {"type": "object"}}.get(kind)


_Body = TypeVar("_Body", bound=Body)


def read_body(data: bytes, kind: type[_Body]) -> _Body:
    """Parse and validate a JSON request body as the struct `kind`, or raise `ApiError` (400).

    A field that is null counts as left out.
    """
    if _count_openings(data) > _MOST_CONTAINERS and _count_openings(_without_strings(data)) > _MOST_CONTAINERS:
        raise ApiError(
            400,
            f"The request has more than {_MOST_CONTAINERS} objects and arrays. Send fewer, or nest them less deeply.",
        )
    try:
        fields = msgspec.json.decode(data, type=dict[str, Any])
        for name, field in kind.unsupported.items():
            if fields.pop(name, None) not in (None, *field.idle):
                other = f", other than as {msgspec.json.encode(field.idle[0]).decode()}" if field.idle else ""
                raise ApiError(400, f"{name} is not supported{other}. {field.remedy}", name)
        wanted = {name: value for name, value in fields.items() if value is not None and name not in kind.ignored}
        return msgspec.convert(wanted, kind)
    except msgspec.ValidationError as error:
        raise invalid(error) from None
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        message = f"The body is not JSON that can be read ({error}). Send one object, in UTF-8."
        raise ApiError(400, message, cause="The body is not JSON that can be read.") from None


def invalid(error: msgspec.ValidationError, within: str = "$") -> ApiError:
    """Convert a validation error to a 400 error. `within` is the JSON path, in the body, of what was validated."""
    found = _PLACE.search(str(error))
    place = within + (found[1][1:] if found else "")
    fault = _PLACE.sub("", str(error))[:300] + ("" if place == "$" else f" - at `{place}`")
    cause = "A field is unknown or missing." if place == "$" else f"The field {place[2:]} is not valid."
    return ApiError(400, f"The request is not valid: {fault}. Correct or remove that field.", cause=cause)


def unsupported_type(what: str, kind: object, remedy: str, param: str) -> ApiError:
    """Return the 400 error for a tool, item or part in the field `param` whose type `kind` is not supported."""
    cause = f"{param} has a type that is not supported."
    return ApiError(400, f"{what} of type {str(kind)[:50]} is not supported. {remedy}", param, cause=cause)


def _only(what: str, *values: object) -> object:
    given = [value for value in values if value is not None]
    if len(given) > 1:
        raise ApiError(400, f"The request gives {what} in more than one field. Keep one.")
    return given[0] if given else None


def _count_openings(json: bytes) -> int:
    return json.count(b"{") + json.count(b"[")


def _without_strings(json: bytes) -> bytes:
    unescaped = json.replace(b"\\\\", b"").replace(b'\\"', b"")
    return b"".join(unescaped.split(b'"')[::2])
