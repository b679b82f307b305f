"""What generation returns."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class TokenLogprob:
    """The log probabilities of one token and of the likeliest tokens at its position.

    They are natural logarithms, from the target's raw logits, before penalties, temperature and filters.
    """

    token_id: int
    logprob: float
    top: list[tuple[int, float]]  # (token id, logprob), likeliest first


@dataclass(frozen=True)
class Stats:
    prompt_tokens: int
    reused_tokens: int  # prompt tokens that were already in the target's cache
    new_tokens: int
    target_steps: int  # target passes after the prefill
    drafted: int  # tokens offered to the target
    accepted: int  # drafted tokens that are in the output
    prefill_seconds: float  # from the call to the first new token
    decode_seconds: float  # from the first new token to the last, drafting included
    lossless: bool  # False under a relaxed acceptance rule
    reasoning_tokens: int = 0  # new tokens up to the reasoning's end, where that is kept out of the text
    accepted_prediction_tokens: int = 0  # tokens of `prediction` that appeared in the output
    rejected_prediction_tokens: int = 0  # tokens of `prediction` that did not appear in the output


@dataclass(frozen=True)
class Result:
    text: str  # without the end token or the stop string
    token_ids: list[int]  # new tokens only, up to the end token or the one that completed a stop string
    finish_reason: FinishReason
    logprobs: list[TokenLogprob] | None
    stats: Stats
    reasoning: str = ""  # filled only with `separate_reasoning`
    prompt_logprobs: list[TokenLogprob | None] | None = None  # one for each prompt token; None for the first


@dataclass(frozen=True)
class Chunk:
    """The output that one decoding step added to a stream. Joined, the chunks of a stream equal the `Result`."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None
    finish_reason: FinishReason | None = None  # on the last chunk only
    stats: Stats | None = None  # on the last chunk only
    reasoning: str = ""
    prompt_logprobs: list[TokenLogprob | None] | None = None  # on the first chunk only
    stop_string: str | None = None  # on the last chunk, if one ended the output
