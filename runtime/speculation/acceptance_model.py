"""Merging several drafters' candidates into one probability of acceptance for each token."""

from collections.abc import Sequence
from math import exp

from ..options import NEURAL_SOURCES
from ..sampling.candidates import Candidates

# The weights that learning starts from: a base, and each source's bias and slope. Fitted to SmolLM2-1.7B's answers.
_WITHOUT_MODEL = (-1.5, {"lookup": (0.7, 1.1), "recycle": (-0.9, 0.15)})
_WITH_MODEL = (-2.8, {"lookup": (0.3, 0.2), "recycle": (0.1, 0.0), **dict.fromkeys(NEURAL_SOURCES, (1.2, 1.1))})

_BIAS_RATE = 0.03
_SLOPE_RATE = 0.003  # scores are about 3, and the step grows with their square
_LEAST_SLOPE = 1e-6  # a source's own order always stands

Ranking = list[tuple[float, int]]  # (probability, token), likeliest first


class AcceptanceModel:
    """A multinomial logistic model, learned one outcome at a time.

    A token's log odds are the base, plus a bias and a multiple of its score from each source that has it as a
    candidate. The outcome that none of them is right has log odds of 0.
    """

    def __init__(self, sources: Sequence[str]) -> None:
        self._base, priors = _WITH_MODEL if set(NEURAL_SOURCES) & set(sources) else _WITHOUT_MODEL
        self._weights = [priors[source] for source in sources]
        self._sources = sources

    def rank(self, by_source: Sequence[Candidates]) -> Ranking:
        """`by_source` is in the order of the sources."""
        odds: dict[int, float] = {}
        base = exp(self._base)
        weights = self._weights
        for source, candidates in enumerate(by_source):
            bias, slope = weights[source]
            for token, score in candidates:
                odds[token] = odds.get(token, base) * exp(bias + slope * score)
        total = 1 + sum(odds.values())
        ranking = []
        for token, value in odds.items():
            ranking.append((value / total, token))
        ranking.sort(reverse=True)
        return ranking

    def source_of(self, by_source: Sequence[Candidates], token: int) -> str:
        """Of the sources that have `token` as a candidate, the one that adds most to its log odds."""
        scores = {
            source: bias + slope * score
            for source, (bias, slope), candidates in zip(self._sources, self._weights, by_source, strict=False)
            for guess, score in candidates
            if guess == token
        }
        return max(scores, key=scores.__getitem__)

    def observe(self, by_source: Sequence[Candidates], ranking: Ranking, chosen: int) -> None:
        excess = {token: prob for prob, token in ranking}  # of each probability over what happened
        if chosen in excess:
            excess[chosen] -= 1
        self._base -= _BIAS_RATE * sum(excess.values())
        for source, candidates in enumerate(by_source):
            bias, slope = self._weights[source]
            for token, score in candidates:
                bias -= _BIAS_RATE * excess[token]
                slope -= _SLOPE_RATE * excess[token] * score
            self._weights[source] = (bias, max(slope, _LEAST_SLOPE))
