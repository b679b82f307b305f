"""A drafter's candidates for one place in a draft, and how its logits become those."""

from collections.abc import Mapping, Sequence
from math import exp

from ..options import Options

# Tokens that may come next, best first, each with a score: the log of its odds as its drafter sees them.
Candidates = Sequence[tuple[int, float]]
DraftProbs = Mapping[int, float]  # the probabilities that a guess was drawn with, by token

NUM_CANDIDATES = 3  # from one set of logits
_STRONGEST = 12.0
_LEAST_WEIGHT = -5.0  # beyond a draft's first few tokens, one with less log weight is left out


def best_candidates(ids: Sequence[int], descending: Sequence[float], extra: float = 0.0) -> Candidates:
    """A token's score is its lead over the best that is no candidate, plus `extra`."""
    floor = descending[0] - _STRONGEST
    if len(descending) > NUM_CANDIDATES and descending[NUM_CANDIDATES] > floor:
        floor = descending[NUM_CANDIDATES]
    floor -= extra
    candidates = []
    for place, logit in enumerate(descending):
        if place == NUM_CANDIDATES or logit < floor:
            break
        candidates.append((ids[place], logit - floor))
    return candidates


def noisy_candidates(
    ids: list[int], logits: list[float], noise: Mapping[int, float], temperature: float, extra: float = 0.0
) -> Candidates:
    """As `best_candidates`, once each token has the noise that the target will give it."""
    ranked = []
    for place, token in enumerate(ids):
        ranked.append((logits[place] + temperature * noise[token], token))
    ranked.sort(reverse=True)
    descending, tokens = zip(*ranked)  # noqa: B905  # all are pairs, and a keyword makes this call three times slower
    return best_candidates(tokens, descending, extra)


def likely_masses(descending: list[float], options: Options) -> list[float]:
    """The masses of the first few of a draft's logits: those that are likely, and would pass the filters.

    It is only a guess, so the mass of all other tokens is ignored.
    """
    best = descending[0]
    temperature = options.temperature
    masses: list[float] = []
    for logit in descending[: options.top_k or None]:
        weight = (logit - best) / temperature
        if weight < _LEAST_WEIGHT and len(masses) > NUM_CANDIDATES:
            break
        masses.append(exp(weight))
    left = options.top_p * sum(masses)
    for place, mass in enumerate(masses):
        if place and (left <= 0 or mass < options.min_p):
            return masses[:place]
        left -= mass
    return masses
