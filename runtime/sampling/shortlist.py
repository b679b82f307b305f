"""What a graph's top logits prove about a draw that `whole_row.py` defines.

The tokens outside the candidates are unknown, but none is above the last candidate, and the row's log-sum-exp
bounds their total weight. So each filter's cutoff is known to lie in a range, and most draws come out the same
anywhere in it.
"""

import math
from bisect import bisect_left
from itertools import accumulate
from math import exp

import msgspec

from ..options import Options
from .noise import Noise
from .whole_row import TAIL, race

_ROUNDING = 1e-9  # far more than float64 sums differ by, when they are taken in another order
_FLOAT32_ROUNDING = 2.0**-24
_FAR = 50.0  # an edge this far below the log-sum-exp is lost in its rounding


class TopLogits(msgspec.Struct):
    """The tokens above a row's last top logit, after penalties and grammar, and what is known of the rest."""

    ids: list[int]
    logits: list[float]  # descending
    ceiling: float  # no other token has more
    others: int  # how many other tokens there are
    raw: list[float]  # the logits above the edge, as the graph gave them
    edge: float  # the graph's last top logit
    logsumexp: float | None  # of the raw row. None if it is unknown, or if a penalty may have raised the others
    altered: bool = False  # by penalties or a grammar

    def tail_mass(self, temperature: float) -> tuple[float, float]:
        """The least and the most that the other tokens can weigh together, where the best candidate weighs 1."""
        others = self.others
        unit = exp((self.ceiling - self.logits[0]) / temperature)
        if self.logsumexp is None or self.logsumexp - self.edge > _FAR:
            return 0.0, others * unit
        # At temperature 1, and where a token at the edge weighs 1. A float32 sum may round once for each term.
        total = exp(self.logsumexp - self.edge)
        error = total * _FLOAT32_ROUNDING * (others + len(self.raw) + 4 * abs(self.logsumexp) + 256)
        rest = total - sum([exp(logit - self.edge) for logit in self.raw])
        least = min(max(rest - error, 0.0), others)
        most = min(max(rest + error, 0.0), others)
        # At another temperature, the extremes are to pack that into tokens at the edge, and to spread it evenly.
        least = min(least, others * (least / others) ** (1 / temperature))
        most = max(most, others * (most / others) ** (1 / temperature))
        return 0.0 if self.altered else least * unit, most * unit


class Shortlist(msgspec.Struct):
    """The candidates that may pass the filters, best first."""

    ids: list[int]
    weights: list[float]  # as in `whole_row.Survivors`
    sure: int  # the first so many pass for certain
    tail_mass: float | None  # at most. None if no other token can pass

    @property
    def is_exact(self) -> bool:
        """These are the survivors."""
        return self.tail_mass is None and self.sure == len(self.ids)

    def draw(self, noise: Noise) -> int | None:
        """The winner of the race, if that is settled. Unless `tail_mass` is None, all leaders must be candidates."""
        if self.tail_mass is None and len(self.ids) == 1:
            return self.ids[0]
        best, token = race(self.ids, self.weights, noise)
        if self.tail_mass and math.log(self.tail_mass) + noise[TAIL] + _ROUNDING > best:
            return None
        return token if self.ids.index(token) < self.sure else None


def shortlist(candidates: TopLogits, options: Options) -> Shortlist:
    """Applies top-k, temperature, top-p and min-p. The best candidate must be above the ceiling."""
    logits = candidates.logits
    ceiling = candidates.ceiling
    temperature = options.temperature
    count = sure = len(logits)
    ranked = count  # the first so many have the same rank in the whole row
    while logits[ranked - 1] <= ceiling:
        ranked -= 1
    has_tail = candidates.others > 0

    if options.top_k:
        if options.top_k <= count:
            count = _with_ties(logits, options.top_k)
            has_tail = has_tail and count > ranked
        sure = min(count, ranked)

    best = logits[0]
    weights = [(logit - best) / temperature for logit in logits[:count]]
    least_tail, most_tail = candidates.tail_mass(temperature) if has_tail else (0.0, 0.0)

    if options.top_p < 1:
        masses = list(accumulate(map(exp, weights)))
        least_total = masses[sure - 1] + (0.0 if options.top_k else least_tail)
        first_cut = bisect_left(masses, options.top_p * least_total * (1 - _ROUNDING)) + 1
        last_cut = bisect_left(masses, options.top_p * (masses[-1] + most_tail) * (1 + _ROUNDING)) + 1
        if last_cut <= count:
            count = _with_ties(logits, last_cut)
            has_tail = has_tail and count > ranked
        sure = min(sure, ranked, _with_ties(logits, first_cut))

    if options.min_p:
        floor = math.log(options.min_p)
        while weights[count - 1] < floor:
            count -= 1
        sure = min(sure, count)
        has_tail = has_tail and (ceiling - best) / temperature >= floor

    return Shortlist(candidates.ids[:count], weights[:count], sure, most_tail if has_tail else None)


def _with_ties(descending: list[float], count: int) -> int:
    """`count`, and those after it that equal the last one counted."""
    while count < len(descending) and descending[count] == descending[count - 1]:
        count += 1
    return count
