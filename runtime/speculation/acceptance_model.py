"""Merging several drafters' candidates into one probability of acceptance for each token."""

from collections.abc import Mapping, Sequence
from math import exp

from ..options import NEURAL_SOURCES
from ..sampling.candidates import Candidates

# The weights that learning starts from, fitted to SmolLM2-1.7B's answers. For each kind of evidence, which is named
# for its drafter: its bias and slope without a neural drafter's candidates, and with them.
_BASES = (-3.1, -2.45)
_PRIORS = {
    "lookup": ((2.5, 0.9), (0.6, 0.33)),
    "lookup, earlier": ((0.65, 1.4), (0.0, 0.5)),
    "recycle": ((1.0, 0.6), (-0.1, 0.13)),
    "recycle, warm": ((-0.05, 0.95), (0.0, 0.1)),
    "recycle, sibling": ((-0.2, 0.5), (-0.15, 0.07)),
    **dict.fromkeys(NEURAL_SOURCES, ((0.0, 0.0), (1.6, 1.2))),
}
# Where these two offer the same token, both have usually seen it at one place in the answer. This bias keeps that from
# counting twice. Beside a neural drafter, their weights are too small to need it.
_OVERLAPPING = ("lookup", "recycle")
_OVERLAP = -2.0

# Learning is quick at first, since another model or language may be far from those weights.
_FIRST_RATE = 0.2
_LAST_RATE = 0.02
_HALVING = 30  # outcomes, after which the rate is half of the first
_SLOPE_SHARE = 0.15  # of the rate. Scores are about 3, and a slope's step grows with their square
_LEAST_SLOPE = 1e-6  # a source's own order always stands
_MOST_NOISY = 4  # of the likeliest tokens. The others are dropped, since each one's noise takes time
_MEAN_NOISE = 0.577

Ranking = list[tuple[float, int]]  # (probability, token), likeliest first


class AcceptanceModel:
    """Predicts which candidate the target will accept, by a multinomial logistic model that learns from each outcome.

    A token's log odds are the base, plus a bias and a multiple of its score from each kind of evidence that has it as a
    candidate. The outcome that none of them is right has log odds of 0.
    """

    def __init__(self, kinds: Sequence[str]) -> None:
        has_model = not set(NEURAL_SOURCES).isdisjoint(kinds)
        self._base = _BASES[has_model]
        can_overlap = not has_model and set(_OVERLAPPING) <= set(kinds)
        self._overlapping = [kinds.index(kind) for kind in _OVERLAPPING] if can_overlap else []
        self._overlap = _OVERLAP
        self._weights = [_PRIORS[kind][has_model] for kind in kinds]
        self._kinds = kinds
        self._outcomes = 0

    def rank(self, by_kind: Sequence[Candidates]) -> Ranking:
        odds = self._odds(by_kind)
        share = 1 / (1 + sum(odds.values()))
        ranking = []
        for token in odds:
            ranking.append((odds[token] * share, token))
        ranking.sort(reverse=True)
        return ranking

    def rank_with_noise(self, by_kind: Sequence[Candidates], noise: Mapping[int, float], weight: float) -> Ranking:
        """Rank the likeliest candidates of a sampled call, given the `noise` that the target will add to each token.

        `weight` scales how much the noise counts in a token's log odds.
        """
        odds = self._odds(by_kind)
        noisy = []
        total = 1.0
        for token in sorted(odds, key=odds.__getitem__)[-_MOST_NOISY:]:
            value = odds[token] * exp(weight * (noise[token] - _MEAN_NOISE))
            total += value
            noisy.append((value, token))
        noisy.sort(reverse=True)
        return [(value / total, token) for value, token in noisy]

    def source_of(self, by_kind: Sequence[Candidates], token: int) -> str:
        """The drafter of the evidence that adds most to the token's log odds."""
        scores = {
            kind: bias + slope * score
            for kind, (bias, slope), candidates in zip(self._kinds, self._weights, by_kind, strict=False)
            for guess, score in candidates
            if guess == token
        }
        return max(scores, key=scores.__getitem__).partition(",")[0]

    def observe(self, by_kind: Sequence[Candidates], ranking: Ranking, chosen: int) -> None:
        rate = max(_FIRST_RATE * _HALVING / (_HALVING + self._outcomes), _LAST_RATE)
        self._outcomes += 1
        steps = {token: rate * (prob - (token == chosen)) for prob, token in ranking}
        self._base -= sum(steps.values())
        for token in self._offered_twice(by_kind):
            self._overlap -= steps.get(token, 0.0)
        for kind, candidates in enumerate(by_kind[: len(self._kinds)]):
            bias, slope = self._weights[kind]
            for token, score in candidates:
                step = steps.get(token, 0.0)
                bias -= step
                slope -= _SLOPE_SHARE * step * score
            self._weights[kind] = (bias, max(slope, _LEAST_SLOPE))

    def _odds(self, by_kind: Sequence[Candidates]) -> dict[int, float]:
        odds: dict[int, float] = {}
        base = exp(self._base)
        for kind, candidates in enumerate(by_kind):
            if candidates:
                bias, slope = self._weights[kind]
                for token, score in candidates:
                    odds[token] = odds.get(token, base) * exp(bias + slope * score)
        for token in self._offered_twice(by_kind):
            odds[token] *= exp(self._overlap)
        return odds

    def _offered_twice(self, by_kind: Sequence[Candidates]) -> list[int]:
        tokens = []
        if self._overlapping:
            first, second = self._overlapping
            for token, _ in by_kind[first]:
                for other, _ in by_kind[second]:
                    if other == token:
                        tokens.append(token)
        return tokens
