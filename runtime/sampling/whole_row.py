"""Sampling from a whole row of logits. This defines every draw, and `shortlist.py` finds most with less.

A draw is a Gumbel-max race: the token with the most log weight plus noise wins. The leaders, whose raw logits are above
the row's 64th largest, each run for themselves. All other tokens run as one, the tail, with their summed weight and a
noise of its own. Only if the tail wins do its tokens race each other. Both rounds are exact, and the first needs only
a bound on the tail's weight.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...engines.backend import Floats, Ids
from ..options import Options
from .noise import Noise

Doubles = NDArray[np.float64]

LEADING_RANKS = 64  # part of what a seed means, so it doesn't follow the number of top logits that a graph returns
TAIL = -1  # the token id of the tail's noise
_BLOCK = 12_288  # values. Temporaries of this size stay in the processor's cache, and need no fresh pages
_BINS = 2048
_DEEPEST = 32.0  # the last bin has all log weights that are this far below the best, or further


class Survivors(NamedTuple):
    """The tokens that pass the filters."""

    ids: Ids  # ascending
    weights: Doubles  # log probabilities up to a constant. The largest is 0


def survivors(logits: Floats | Doubles, options: Options) -> Survivors:
    """Applies top-k, temperature, top-p and min-p to penalized `logits`. Ties stay."""
    best = float(logits.max())
    temperature = options.temperature
    floor = float(np.finfo(logits.dtype).min)
    if 0 < options.top_k < len(logits):
        floor = max(floor, nth_largest(logits, options.top_k))
    if options.top_p < 1:
        floor = _nucleus_floor(logits[logits >= floor], best, options)
    if options.min_p:  # a little low, for rounding. The weights decide below
        floor = max(floor, best + temperature * (math.log(options.min_p) - 1))
    ids = np.flatnonzero(logits >= floor)
    weights = _weights(logits if len(ids) == len(logits) else logits[ids], best, temperature)
    if not options.min_p:
        return Survivors(ids, weights)
    passing = weights >= math.log(options.min_p)
    return Survivors(ids[passing], weights[passing])


def draw(found: Survivors, raw: Floats, noise: Noise) -> int:
    """The winner of the race, where `raw` is the row before any penalty. It overwrites the weights of `found`."""
    ids, weights = found
    leaders = _leaders_among(ids, raw)
    best, token = race(ids[leaders].tolist(), weights[leaders].tolist(), noise)
    weights[leaders] = -np.inf
    if _log_total(weights) + noise[TAIL] <= best:
        return token
    for block in _blocks(weights):
        weights[block] += noise.of_many(ids[block])
    return int(ids[weights.argmax()])


def standings(found: Survivors, raw: Floats, noise: Noise) -> Doubles:
    """A score for each survivor, of which `draw` picks the highest. The tail's best has the score of the tail."""
    ids, weights = found
    leaders = _leaders_among(ids, raw)
    scores = weights.copy()
    scores[leaders] = -np.inf
    tail_score = _log_total(scores) + noise[TAIL]
    for block in _blocks(scores):
        scores[block] += noise.of_many(ids[block])
    if (best := scores.max()) > -np.inf:
        scores += tail_score - best
    scores[leaders] = weights[leaders] + [noise[token] for token in ids[leaders].tolist()]
    return scores


def race(ids: Iterable[int], weights: Iterable[float], noise: Noise) -> tuple[float, int]:
    """The best score among these tokens, and whose it is."""
    best = -math.inf
    winner = TAIL
    for token, weight in zip(ids, weights, strict=False):
        score = weight + noise[token]
        if score > best or (score == best and token < winner):
            best = score
            winner = token
    return best, winner


def edge_of(raw: Floats) -> float:
    """The logit that a leader is above."""
    return nth_largest(raw, LEADING_RANKS) if len(raw) > LEADING_RANKS else -math.inf


def nth_largest(values: Floats | Doubles, rank: int) -> float:
    """`rank` counts from 1. Where there are many values, a sample of them first rules out most."""
    stride = math.isqrt(len(values) // rank)
    if stride > 4:
        values = values[values >= np.partition(values[::stride], -rank)[-rank]]
    return float(np.partition(values, -rank)[-rank])


def logsumexp(raw: Floats) -> float:
    """To float32's rounding, as a graph gives it."""
    best = raw.max()
    return float(best) + _log_total(raw - best)


def _leaders_among(ids: Ids, raw: Floats) -> Ids:
    """Their places in `ids`."""
    leaders = np.flatnonzero(raw > edge_of(raw))
    places = np.searchsorted(ids, leaders).clip(max=len(ids) - 1)
    among: Ids = places[ids[places] == leaders]
    return among


def _nucleus_floor(logits: Floats | Doubles, best: float, options: Options) -> float:
    """The logit at which the mass, summed from the largest down, reaches top-p of the total.

    A histogram of the mass finds the bin where that happens, and only that bin is sorted.
    """
    bins = np.empty(len(logits), np.int16)
    masses = np.zeros(_BINS)
    for block in _blocks(logits):
        weights = _weights(logits[block], best, options.temperature)
        bins[block] = np.minimum(-weights, _DEEPEST) * ((_BINS - 1) / _DEEPEST)
        masses += np.bincount(bins[block], np.exp(weights), _BINS)
    totals = masses.cumsum()
    needed = options.top_p * totals[-1]
    last = int(np.searchsorted(totals, needed))
    descending = np.sort(logits[bins == last])[::-1]
    within = np.exp(_weights(descending, best, options.temperature)).cumsum()
    reached = int(np.searchsorted(within, needed - (totals[last - 1] if last else 0.0)))
    return float(descending[min(reached, len(descending) - 1)])


def _weights(logits: Floats | Doubles, best: float, temperature: float) -> Doubles:
    weights = logits.astype(np.float64)
    weights -= best
    with np.errstate(over="ignore"):  # a tiny temperature sends all but the best to -inf, as it should
        weights /= temperature
    return weights


def _log_total(weights: Floats | Doubles) -> float:
    total = sum(float(np.exp(weights[block]).sum()) for block in _blocks(weights))
    return math.log(total) if total else -math.inf


def _blocks(values: Floats | Doubles) -> list[slice]:
    return [slice(start, start + _BLOCK) for start in range(0, len(values), _BLOCK)]
