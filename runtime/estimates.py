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
        self._terms = np.tri(widest)  # row w - 1 sums the state into the cost of width w
        self._state = np.zeros(widest)
        self._wander = np.diag([_LEVEL_DRIFT**2] + [_RELAXATION * _STEP_SPREAD**2] * (widest - 1))
        power = _POWER_SPREAD * np.diff(np.log(np.arange(1, widest + 1)))
        self._covariance = np.zeros((widest, widest))
        self._covariance[1:, 1:] = np.outer(power, power) + _SLOPE_SPREAD**2 + _STEP_SPREAD**2 * np.eye(widest - 1)
        self._covariance[1, 1] += _SECOND_ROW_SPREAD**2
        self.passes = 0
        self.widest_timed = 1

    @property
    def plain_seconds(self) -> float:
        return math.exp(self._state[0])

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
        self._covariance += self._wander

        terms = self._terms[width - 1]
        surprise = measured - terms @ self._state
        spread = self._covariance @ terms
        variance = terms @ spread + _TIMING_NOISE**2
        # An outlier counts as a noisier timing, so that one stalled pass doesn't condemn its width.
        variance *= max(1, abs(surprise) / (_OUTLIER * math.sqrt(variance)))
        self._state += spread * surprise / variance
        self._covariance -= np.outer(spread, spread) / variance

    def seconds(self, hopeful: bool = False) -> list[float]:
        """By width, from 1. `hopeful` prices each row lower the less is known of it."""
        steps = self._state - hopeful * _OPTIMISM * np.sqrt(self._covariance.diagonal())
        steps[0] = self._state[0]
        curve: list[float] = np.maximum.accumulate(np.exp(steps.cumsum())).tolist()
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
