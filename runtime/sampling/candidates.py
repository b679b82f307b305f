"""A drafter's candidates for one place in a draft, and how its logits become those."""

from collections.abc import Mapping, Sequence
from math import exp, log

from ..options import Options

# Tokens that may come next, best first, each with a score: the log of its probability by some evidence, plus `SURE`.
Candidates = Sequence[tuple[int, float]]
DraftProbs = Mapping[int, float]  # the probabilities that a guess was drawn with, by token

SURE = 3.0  # the score of a probability of 1. With it, a candidate of middling worth scores about 0
NUM_CANDIDATES = 4  # from one set of logits
NUM_WEIGHED = 6  # top logits, which stand for the whole row
_LEAST_SCORE = -3.0
_LEAST_WEIGHT = -5.0  # beyond a draft's first few tokens, one with less log weight is left out


def best_candidates(ids: Sequence[int], descending: Sequence[float], least: float = _LEAST_SCORE) -> Candidates:
    """Convert the top logits, in `descending` order, to candidates: best first, down to the `least` score.

    The probabilities behind the scores are a softmax over all of `descending`.
    """
    best = descending[0]
    total = 0.0
    for logit in descending:
        total += exp(logit - best)
    shift = SURE - log(total)
    candidates = []
    for rank, logit in enumerate(descending):
        score = logit - best + shift
        if score < least or rank == NUM_CANDIDATES:
            break
        candidates.append((ids[rank], score))
    return candidates


def noisy_candidates(ids: list[int], logits: list[float], noise: Mapping[int, float], temperature: float) -> Candidates:
    """Convert top logits to candidates, best first, after adding the noise that the target will give each token."""
    ranked = []
    for rank, token in enumerate(ids):
        ranked.append((logits[rank] + temperature * noise[token], token))
    ranked.sort(reverse=True)
    descending, tokens = zip(*ranked)  # noqa: B905  # all are pairs, and a keyword makes this call three times slower
    return best_candidates(tokens, descending)


def likely_masses(descending: list[float], options: Options) -> list[float]:
    """Return the unnormalized probabilities of a draft's first few logits: the likely ones that pass the filters.

    This serves only a guess, so the mass of all other tokens is ignored.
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
