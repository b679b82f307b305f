"""Generation options: their types, their limits, and the checking of what a caller passed."""

import difflib
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args, get_type_hints

import msgspec
import numpy as np
from msgspec import Meta

from ..engines.bundle.manifest import GenerationDefaults, SamplingDefaults
from ..errors import ForedraftError, OptionError

Speculate = Literal["auto", "off", "model", "lookup", "recycle", "head"]
NEURAL_SOURCES = ("model", "head")  # a bundle's draft is one or the other
LOSSLESS_RULES = ("exact", "rejection")

# The outer bounds only keep the arithmetic finite.
_Count = Annotated[int, Meta(ge=0, description="a whole number, 0 or more")]
_Penalty = Annotated[float, Meta(ge=-1e6, le=1e6, description="a number such as 0.5, or 0 for no penalty")]
_Flag = Annotated[bool, Meta(description="True or False")]
_TokenId = Annotated[int, Meta(ge=0)]
_Bias = Annotated[float, Meta(ge=-100, le=100)]
_Text = Annotated[str, Meta(min_length=1)]
_Accept = Annotated[
    str,
    Meta(
        pattern=r"\A(exact|rejection|typical|top-k:[1-9][0-9]{0,8})\Z",
        description="'exact' or 'rejection', or one that changes the output: 'typical', or 'top-k:N' as in 'top-k:3'",
    ),
]


def _one_of(choices: Any) -> Meta:
    return Meta(description="one of " + ", ".join(map(repr, get_args(choices))))


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """The checked options of a generating call. docs/api.md gives their meanings.

    Each field's description completes the sentence "expected ..." in an error.
    """

    max_tokens: _Count | None = None
    min_tokens: _Count = 0
    ignore_eos: _Flag = False
    temperature: Annotated[float, Meta(ge=0, le=1e9, description="a number, 0 (greedy) or more")]
    top_k: _Count
    top_p: Annotated[float, Meta(gt=0, le=1, description="a number above 0 and at most 1")]
    min_p: Annotated[float, Meta(ge=0, le=1, description="a number from 0 to 1")]
    repetition_penalty: Annotated[
        float, Meta(ge=1e-6, le=1e6, description="a number above 0 such as 1.1, or 1 for no penalty")
    ] = 1.0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: (
        Annotated[dict[_TokenId, _Bias], Meta(description="a dict from token ids to numbers from -100 to 100")] | None
    ) = None
    seed: Annotated[int, Meta(description="a whole number")] | None = None
    stop: Annotated[tuple[_Text, ...], Meta(description="a non-empty string, or a list of them")] = ()
    stop_token_ids: Annotated[tuple[_TokenId, ...], Meta(description="a list of token ids")] = ()
    speculate: Annotated[Speculate, _one_of(Speculate)] = "auto"
    draft_tokens: _Count | None = None
    accept: _Accept = "exact"
    prediction: Annotated[str, Meta(description="a string")] | None = None
    logprobs: _Count | None = None
    prompt_logprobs: _Count | None = None
    tools: Annotated[list[dict[str, Any]], Meta(description="a list of dicts, one for each tool")] | None = None
    template_variables: Annotated[dict[str, Any], Meta(description="a dict with string keys")] | None = None
    json_schema: Annotated[dict[str, Any], Meta(description='a dict such as {"type": "object"}')] | None = None
    regex: Annotated[str, Meta(min_length=1, description="a regular expression, as a string")] | None = None
    choices: Annotated[tuple[_Text, ...], Meta(min_length=1, description="a list of non-empty strings")] | None = None
    allow_special_tokens: _Flag = False
    continue_final_message: _Flag = False
    separate_reasoning: _Flag = False
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024, description="1 to 1024 characters")] | None = None

    @property
    def lossless(self) -> bool:
        return self.accept in LOSSLESS_RULES


def _without_none(hint: Any) -> Any:
    return get_args(hint)[0] if type(None) in get_args(hint) else hint


_TYPES = {name: _without_none(hint) for name, hint in get_type_hints(Options, include_extras=True).items()}


def parse_options(
    given: Mapping[str, object], sampling: SamplingDefaults, generation: GenerationDefaults | None = None
) -> Options:
    """Validate the `given` options, and fill in the rest from the defaults. None counts as not given."""
    values = msgspec.structs.asdict(sampling)
    if generation:
        values |= {name: value for name, value in msgspec.structs.asdict(generation).items() if name in _TYPES}
    for name, value in given.items():
        if name not in _TYPES:
            close = difflib.get_close_matches(name, _TYPES, n=1)
            remedy = f"Did you mean {close[0]}?" if close else f"The options are: {', '.join(_TYPES)}."
            raise ForedraftError(f"There is no option {name!r}. {remedy}")
        if value is not None:
            values[name] = _convert(name, value)
    options = Options(**values)
    if given.get("max_tokens") is not None and options.min_tokens > (options.max_tokens or 0):
        raise OptionError(
            "min_tokens", f"min_tokens={options.min_tokens} is more than max_tokens={options.max_tokens}. Lower it."
        )
    return options


def _convert(name: str, value: object) -> object:
    plain = value.item() if isinstance(value, np.generic) else value
    if name == "stop" and isinstance(plain, str):
        plain = [plain]
    try:
        if name == "logit_bias" and isinstance(plain, Mapping):  # in JSON, its keys are strings
            plain = {str(token): bias for token, bias in plain.items()}
        if name in ("prediction", "regex", "choices"):
            msgspec.json.encode(plain)  # encoding refuses lone surrogates
        return msgspec.convert(plain, _TYPES[name], str_keys=True)
    except (msgspec.ValidationError, OverflowError, RecursionError, TypeError, ValueError):
        expected = get_args(_TYPES[name])[1].description
        raise OptionError(name, f"{name}={reprlib.repr(value)} is not valid: expected {expected}.") from None
