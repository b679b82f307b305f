"""Estimates that are learned from a stream of noisy observations."""

import math
from itertools import accumulate

import numpy as np

_PRIOR_POWER = 0.2  # of the width, as a pass's cost, until something is measured

# Standard deviations, in log seconds.
_TIMING_NOISE = 0.12  # of one pass
_LEVEL_DRIFT = 0.03  # from one pass to the next
_POWER_SPREAD = 0.5  # of the power of the width: 0 where rows are free, 1 where each costs a whole pass
_SLOPE_SPREAD = 0.05  # of a share that every row adds
_STEP_SPREAD = 0.06  # of what one row adds besides, since kernels take rows in groups
_SECOND_ROW_SPREAD = 0.2  # a lone row often has a kernel of its own

# Updating the filter takes a share of a GPU's pass. So once a width is well known, it is updated only now and then.
_WELL_KNOWN = 16  # timings since the level last jumped
_UPDATE_INTERVAL = 0.05  # seconds of passes of that width

_OUTLIER = 2.0  # standard deviations
_OPTIMISM = 2.0  # standard deviations
_RELAXATION = 0.003  # how fast certainty about each row's cost fades, a pass


class CostCurve:
    """Seconds for a target pass of each width, from noisy timings taken at different moments.

    A Kalman filter on log seconds. Its state is a level, which drifts with context length and machine load,
    and a step for each further row, which hardly changes. The steps are assumed to follow a smooth trend,
    so that timing one width informs the others.
    """

    def __init__(self, widest: int, first: int = 1) -> None:
        """Cover the widths from 1 to `widest`. Width 1 is a pass without drafts, which has `first` rows."""
        self._terms = list(np.tri(widest)[:, None])  # item w - 1 sums the state into the cost of width w
        # The covariance with the state beside it, so that one call to numpy serves both. Calls are what costs here.
        self._belief = np.zeros((widest, widest + 1))
        self._covariance = self._belief[:, :-1]
        self._state = self._belief[:, -1]
        self._wander = np.zeros_like(self._belief)
        np.fill_diagonal(self._wander, [_LEVEL_DRIFT**2] + [_RELAXATION * _STEP_SPREAD**2] * (widest - 1))
        self._rows = np.arange(first, first + widest)
        log_ratios = np.diff(np.log(self._rows))
        self._shares: list[float] | None = None
        self._state[1:] = _PRIOR_POWER * log_ratios
        power = _POWER_SPREAD * log_ratios
        self._covariance[1:, 1:] = np.outer(power, power) + _SLOPE_SPREAD**2 + _STEP_SPREAD**2 * np.eye(widest - 1)
        self._covariance[1, 1] += _SECOND_ROW_SPREAD**2
        self._timings = [0] * widest  # by width from 1, as are the next two
        self._skipped_seconds = [0.0] * widest
        self._last_shares = [math.inf] * widest  # as they were timed
        self.passes = 0
        self.widest_timed = 1
        self.plain_seconds = 1.0
        self._further_row: Mean | None = None  # what each row beyond `widest` adds, in plain passes

    def assume_arithmetic(self, row_cost: float) -> None:
        """Set the prior, before any timing, so that each row of a pass costs at least `row_cost` plain passes."""
        by_power = (self._rows / self._rows[0]) ** _PRIOR_POWER
        self._state[1:] = np.diff(np.log(np.maximum(by_power, row_cost * self._rows)))

    def unsettle(self) -> None:
        """Make the level uncertain again, because it may have jumped, as it does with a new prompt."""
        self._covariance[0, 0] += 0.1
        self._timings = [0] * len(self._timings)

    def observe(self, width: int, seconds: float) -> None:
        if width > len(self._state):
            self._observe_wider(width, seconds)
            return
        self._timings[width - 1] += 1
        self._skipped_seconds[width - 1] += seconds
        if self._timings[width - 1] > _WELL_KNOWN and self._skipped_seconds[width - 1] < _UPDATE_INTERVAL:
            self.passes += 1
            return
        self._skipped_seconds[width - 1] = 0.0
        self._shares = None
        measured = math.log(max(seconds, 1e-9))
        if not self.passes:
            self._state[0] = measured - self._state[1:width].sum()
            self._covariance[0, 0] = 10.0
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
        self._last_shares[width - 1] = seconds / self.plain_seconds

    def relative_costs(self, exploring: bool = False) -> list[float]:
        """Return the cost of a pass of each width from 1, in plain passes.

        With `exploring`, the costs are optimistic: up to half is taken off a row, the more the less is known of it. A
        width's last timing is then believed too, since the filter spreads a jump in cost over the narrower widths,
        which would otherwise never be tried again.
        """
        steps = self._state
        if exploring:
            hoped = _costs(np.maximum(steps - _OPTIMISM * np.sqrt(self._covariance.diagonal()), steps / 2).tolist())
            return list(accumulate(map(min, hoped[1:], self._last_shares[1:]), max, initial=1.0))
        if self._shares is None:
            self._shares = _costs(steps.tolist())
        return self._shares

    @property
    def further_row_cost(self) -> float:
        """What a row beyond the widest adds, in plain passes. Until one is timed, as much as the others on average."""
        if self._further_row:
            return self._further_row.value
        costs = self.relative_costs()
        return (costs[-1] - costs[0]) / len(costs)

    def _observe_wider(self, width: int, seconds: float) -> None:
        """Learn the cost of a further row from a pass that is wider than the widest width.

        A pass that is only a little wider is ignored, since it says too little about each row.
        """
        costs = self.relative_costs()
        further = width - len(costs)
        if self.passes and 2 * further >= len(costs):
            self._further_row = self._further_row or Mean(self.further_row_cost, weight=3, memory=12)
            self._further_row.observe(max(seconds / self.plain_seconds - costs[-1], 0.0) / further)


def _costs(state: list[float]) -> list[float]:
    """Convert the filter's state to the cost of each width from 1, in plain passes.

    A wider pass is never taken to be cheaper. If one seems so, the narrower ones were timed at a bad moment, and the
    rows after it are priced against it.
    """
    logs = list(accumulate(state[1:], initial=0.0))
    cheapest = logs.index(min(logs))
    return [1.0] * cheapest + [math.exp(log - logs[cheapest]) for log in accumulate(logs[cheapest:], max)]


class Mean:
    """The mean of about the last `memory` observations. The prior counts as `weight` of them."""

    def __init__(self, prior: float, weight: int, memory: int) -> None:
        self.value = prior
        self._weight = weight
        self._memory = memory

    def observe(self, value: float) -> None:
        if self._weight < self._memory:
            self._weight += 1
        self.value += (value - self.value) / self._weight
