"""What the scheduler learns as it goes: the cost of a pass on this device, and how often drafts are right."""

import math

import numpy as np

# Standard deviations, in log seconds.
_TIMING_NOISE = 0.12  # of one pass
_LEVEL_DRIFT = 0.03  # from one pass to the next
_POWER_SPREAD = 0.5  # of the power of the width: 0 where rows are free, 1 where each costs a whole pass
_SLOPE_SPREAD = 0.05  # of a share that every row adds
_STEP_SPREAD = 0.06  # of what one row adds besides, since kernels take rows in groups
_SECOND_ROW_SPREAD = 0.2  # a lone row often has a kernel of its own

_OUTLIER = 2.0  # standard deviations
_OPTIMISM = 2.0  # standard deviations
_RELAXATION = 0.003  # how fast certainty about each row's cost fades, a pass

_CONFIDENCE_BINS = 10
_PRIOR_RATE = 0.7


class CostCurve:
    """Seconds for a target pass of each width, from noisy timings taken at different moments.

    A Kalman filter on log seconds. Its state is a level, which drifts with context length and machine load,
    and a step for each further row, which hardly changes. The steps are assumed to follow a smooth trend,
    so that timing one width informs the others.
    """

    def __init__(self, widest: int) -> None:
        self._terms = list(np.tri(widest)[:, None])  # item w - 1 sums the state into the cost of width w
        # The covariance with the state beside it, so that one call to numpy serves both. Calls are what costs here.
        self._belief = np.zeros((widest, widest + 1))
        self._covariance, self._state = self._belief[:, :-1], self._belief[:, -1]
        self._wander = np.zeros_like(self._belief)
        np.fill_diagonal(self._wander, [_LEVEL_DRIFT**2] + [_RELAXATION * _STEP_SPREAD**2] * (widest - 1))
        power = _POWER_SPREAD * np.diff(np.log(np.arange(1, widest + 1)))
        self._covariance[1:, 1:] = np.outer(power, power) + _SLOPE_SPREAD**2 + _STEP_SPREAD**2 * np.eye(widest - 1)
        self._covariance[1, 1] += _SECOND_ROW_SPREAD**2
        self.passes = 0
        self.widest_timed = 1
        self.plain_seconds = 1.0

    def unsettle(self) -> None:
        """The level may have jumped, as it does with a new prompt."""
        self._covariance[0, 0] += 0.1

    def observe(self, width: int, seconds: float) -> None:
        if width > len(self._state):
            return
        measured = math.log(max(seconds, 1e-9))
        if not self.passes:
            self._state[0], self._covariance[0, 0] = measured, 10.0
        self.passes += 1
        self.widest_timed = max(self.widest_timed, width)
        self._belief += self._wander

        summed = self._terms[width - 1].dot(self._belief)  # [1, widest + 1]: this width's covariances, and its cost
        *spread, predicted = summed.tolist()[0]
        surprise = measured - predicted
        variance = sum(spread[:width]) + _TIMING_NOISE**2
        # An outlier counts as a noisier timing, so that one stalled pass doesn't condemn its width.
        variance *= max(1, abs(surprise) / (_OUTLIER * math.sqrt(variance)))
        summed[0, -1] = -surprise
        self._belief -= summed.T[:-1].dot(summed / variance)
        self.plain_seconds = math.exp(self._state[0])

    def seconds(self, hopeful: bool = False) -> list[float]:
        """By width, from 1. `hopeful` prices each row lower the less is known of it."""
        steps = self._state - _OPTIMISM * np.sqrt(self._covariance.diagonal()) if hopeful else self._state
        cost = self.plain_seconds
        curve = [cost]
        for step in steps.tolist()[1:]:
            cost *= math.exp(step)
            curve.append(cost if cost > curve[-1] else curve[-1])
        return curve


class _Rate:
    """The success rate over about `memory` observations. The prior counts as `weight` of them."""

    def __init__(self, prior: float, weight: int, memory: int) -> None:
        self.value = prior
        self._weight = weight
        self._memory = memory

    def observe(self, hit: bool) -> None:
        if self._weight < self._memory:
            self._weight += 1
        self.value += (hit - self.value) / self._weight


class Acceptance:
    """The chance that a guess is accepted, given that those before it were."""

    def __init__(self) -> None:
        self._overall = _Rate(_PRIOR_RATE, weight=4, memory=40)
        self._bins = [
            _Rate((index + 0.5) / _CONFIDENCE_BINS, weight=10, memory=60) for index in range(_CONFIDENCE_BINS)
        ]
        self._bins.append(self._bins[-1])  # for a confidence of exactly 1

    @property
    def overall(self) -> float:
        """For a guess not yet made."""
        return self._overall.value

    def given(self, confidence: float) -> float:
        return self._bins[int(confidence * _CONFIDENCE_BINS)].value

    def observe(self, confidence: float, accepted: bool) -> None:
        self._overall.observe(accepted)
        self._bins[int(confidence * _CONFIDENCE_BINS)].observe(accepted)
