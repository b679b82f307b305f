"""What the scheduler learns as it goes: the cost of a pass on this device, and how often drafts are right."""

import math

import numpy as np

# Standard deviations, in log seconds.
_TIMING_NOISE = 0.08  # of one pass
_LEVEL_DRIFT = 0.03  # from one pass to the next
_SLOPE_SPREAD = 0.1  # of the cost of an extra row, between devices
_STEP_SPREAD = 0.05  # of one row's extra cost around that slope: kernels take rows in groups
_RELAXATION = 0.001  # share of what was learned about the steps that each pass forgets
_OPTIMISM = 0.3  # standard deviations

_CONFIDENCE_BINS = 10
_PRIOR_RATE = 0.7


class CostCurve:
    """Seconds for a target pass of each width, from noisy timings taken at different moments.

    A Kalman filter on log seconds. The state is a level, which drifts with context length and machine load,
    and the extra cost of each further row, which hardly changes. Similar rows are assumed to cost alike, so
    timing one width informs the others.
    """

    def __init__(self, widest: int) -> None:
        self._terms = np.tri(widest)  # row w - 1 sums the state into the cost of width w
        self._state = np.zeros(widest)
        self._prior = np.zeros((widest, widest))
        self._prior[1:, 1:] = _SLOPE_SPREAD**2 + _STEP_SPREAD**2 * np.eye(widest - 1)
        self._covariance = self._prior.copy()
        self.passes = 0

    def unsettle(self) -> None:
        """The level may have jumped, as it does with a new prompt."""
        self._covariance[0, 0] += 1

    def observe(self, width: int, seconds: float) -> None:
        if width > len(self._state):
            return
        terms, measured = self._terms[width - 1], math.log(max(seconds, 1e-9))
        if not self.passes:
            self._state[0] = measured
            self.unsettle()
        self.passes += 1
        self._covariance += _RELAXATION * (self._prior - self._covariance)
        self._covariance[0, 0] += _LEVEL_DRIFT**2
        spread = self._covariance @ terms
        variance = terms @ spread + _TIMING_NOISE**2
        limit = 2 * math.sqrt(variance)  # one stalled pass must not condemn its width
        self._state += spread / variance * min(max(measured - terms @ self._state, -limit), limit)
        self._covariance -= np.outer(spread, spread) / variance

    def seconds(self) -> list[float]:
        """By width, from 1. Each extra row is priced hopefully while its cost is unsure, so that it gets tried."""
        steps = np.maximum(self._state - _OPTIMISM * np.sqrt(self._covariance.diagonal()), 0)
        steps[0] = self._state[0]
        curve: list[float] = np.exp(steps.cumsum()).tolist()
        return curve


class _Rate:
    """The success rate over about `memory` observations. The prior counts as `weight` of them."""

    def __init__(self, prior: float, weight: int, memory: int) -> None:
        self.value = prior
        self._weight = weight
        self._memory = memory

    def observe(self, hit: bool) -> None:
        self._weight = min(self._weight + 1, self._memory)
        self.value += (hit - self.value) / self._weight


class Acceptance:
    """The chance that a guess is accepted, given that those before it were."""

    def __init__(self) -> None:
        self._overall = _Rate(_PRIOR_RATE, weight=4, memory=40)
        self._bins = [
            _Rate((index + 0.5) / _CONFIDENCE_BINS, weight=10, memory=60) for index in range(_CONFIDENCE_BINS)
        ]

    @property
    def overall(self) -> float:
        """For a guess not yet made."""
        return self._overall.value

    def given(self, confidence: float) -> float:
        return self._bin(confidence).value

    def observe(self, confidence: float, accepted: bool) -> None:
        self._overall.observe(accepted)
        self._bin(confidence).observe(accepted)

    def _bin(self, confidence: float) -> _Rate:
        return self._bins[min(int(confidence * _CONFIDENCE_BINS), _CONFIDENCE_BINS - 1)]
