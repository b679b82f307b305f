"""What a target usually writes after a token or two, from its own text at export. `recycle` starts from it."""

import msgspec

from ...errors import ForedraftError
from ..sampling.candidates import SURE, Candidates
from ..sampling.sampler import Branch

# By the length of a context: what a score counts for, and what is added to it. Fitted to SmolLM2-1.7B's answers.
_WEIGHTS = {0: (0.85, 0.85), 1: (0.7, 0.35), 2: (1.0, 0.0)}

# By the last two tokens, the last one, or none.
WarmTable = dict[Branch, Candidates]


class Entry(msgspec.Struct, array_like=True):
    """The likeliest tokens after one context. A bundle's warm table is a JSON list of these entries."""

    context: Branch
    tokens: list[int]
    logprobs: list[float]


def read_warm_table(content: str, vocabulary: int, source: str) -> WarmTable:
    table: WarmTable = {}
    try:
        for entry in msgspec.json.decode(content, type=list[Entry]):
            if len(entry.context) not in _WEIGHTS or not 0 <= min(entry.tokens) <= max(entry.tokens) < vocabulary:
                raise ValueError("an entry has tokens that the model lacks, or too many")
            weight, extra = _WEIGHTS[len(entry.context)]
            scores = [weight * (logprob + SURE) + extra for logprob in entry.logprobs]
            table[entry.context] = tuple(zip(entry.tokens, scores, strict=True))
    except (msgspec.DecodeError, ValueError) as error:
        raise ForedraftError(f"{source} is damaged ({error}). Copy the bundle again, or export it again.") from None
    return table
