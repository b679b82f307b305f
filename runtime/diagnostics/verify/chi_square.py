"""Pearson's test of counts against known probabilities, and its power. Both by simulation, with a fixed seed."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

import numpy as np

from ...sampling.sampler import Doubles

LEVEL = 1e-4  # the chance that a right sampler fails
POWER = 0.95
_SIMULATIONS = 200_000
_BATCHES = 20
_FEWEST_EXPECTED = 5  # rarer outcomes are pooled

_Outcome = TypeVar("_Outcome")


@dataclass(frozen=True)
class Fit:
    impossible: int  # samples of an outcome that has no probability
    p_value: float
    distance: float  # in total variation, as observed
    detectable: float  # the distance that fails the test with a chance of POWER, wherever it lies
    outcomes: int  # after pooling


def goodness_of_fit(counts: Counter[_Outcome], probs: Mapping[_Outcome, float]) -> Fit:
    samples = counts.total()
    pools = [[0.0, 0.0]]  # counts: observed, and expected
    for outcome in sorted(probs, key=probs.__getitem__):  # rarest first, so that the last pool is not rare either
        if pools[-1][1] >= _FEWEST_EXPECTED:
            pools.append([0.0, 0.0])
        pools[-1][0] += counts[outcome]
        pools[-1][1] += samples * probs[outcome]
    observed, expected = np.array(pools).T
    impossible = samples - int(observed.sum())

    by_chance, detectable = _simulated(samples, tuple(expected.tolist()))
    worse = np.sum(by_chance >= _statistic(observed, expected))
    return Fit(
        impossible=impossible,
        p_value=0.0 if impossible else float((1 + worse) / (1 + _SIMULATIONS)),
        distance=float(np.abs(observed - expected).sum() + impossible) / (2 * samples),
        detectable=detectable,
        outcomes=len(expected),
    )


def _statistic(tallies: Doubles, expected: Doubles) -> Doubles:
    return np.asarray((np.square(tallies - expected) / expected).sum(axis=-1))


@lru_cache(maxsize=8)  # each acceptance rule is tested against the same probabilities
def _simulated(samples: int, counts: tuple[float, ...]) -> tuple[Doubles, float]:
    """The statistics of a right sampler with these expected counts, and the distance that the test can detect."""
    expected = np.array(counts)
    random = np.random.default_rng(0)
    batches = (
        random.multinomial(samples, expected / expected.sum(), _SIMULATIONS // _BATCHES) for _ in range(_BATCHES)
    )
    by_chance = np.concatenate([_statistic(batch.astype(np.float64), expected) for batch in batches])
    return by_chance, _detectable(float(np.quantile(by_chance, 1 - LEVEL)), len(expected), samples, random)


def _detectable(threshold: float, outcomes: int, samples: int, random: np.random.Generator) -> float:
    """A distance d makes the statistic a chi-square whose noncentrality is at least 4 * samples * d^2."""
    for distance in np.arange(0.001, 1, 0.001).tolist() if outcomes > 1 else ():
        if np.mean(random.noncentral_chisquare(outcomes - 1, 4 * samples * distance**2, 4000) > threshold) >= POWER:
            return round(float(distance), 3)
    return 1.0
