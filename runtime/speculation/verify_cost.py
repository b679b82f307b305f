"""What another row costs in the target's next pass, given the requests that share it.

Times are in plain passes. In a batch, a plain pass is what a token saves, about one request's share of a pass
without drafts. So the fuller the batch, the dearer a row and a draft model's guess become.
"""

import time
from collections import deque
from collections.abc import Callable

from .estimators import CostCurve

_WIDEST_CHOSEN = 16  # rows of one request: a GPU's bucket, and about as many as Python can choose without holding it up
_WIDEST_SHARED = 32  # drafted rows of a whole batch
_TELLING_PROMPT = 16  # rows; a pass with fewer says little of what one costs
_PRIOR_SHARING = 0.6  # a lone request's plain pass is the number of requests to this power, until that is measured
# A token saves less than its share of a pass, since the others' passes go on after its request has left.
_UNSAVED_FOR_EACH_OTHER, _LEAST_SAVED = 0.1, 0.6
# `auto` times plain decoding, the figure to beat, on its first passes and then at doubling intervals.
_OPENING_PASSES = 3
_LONGEST_PLAIN_INTERVAL = 128


class VerifyCost:
    def __init__(self, widest_pass: int) -> None:
        self.clock: Callable[[], float] = time.perf_counter
        self._widest = min(_WIDEST_CHOSEN, widest_pass)
        self._curves = {1: CostCurve(self._widest)}  # by the number of requests
        self._plain_due = {1: 0}  # the count of timed passes at which to time a plain one again
        self._curve = self._curves[1]
        self._row_seconds: deque[float] = deque(maxlen=5)  # in prompts
        self.requests = 1
        self.begin_pass(1, reading=False)

    @property
    def passes(self) -> int:
        """Those timed with this many requests."""
        return self._curve.passes

    @property
    def plain_seconds(self) -> float:
        return self._curve.plain_seconds / self._parts

    @property
    def prior_scale(self) -> float:
        scale: float = self.requests**_PRIOR_SHARING
        return scale

    @property
    def reach(self) -> int:
        """The rows that a request may try. Little is known of widths not yet timed, so they grow by doubling."""
        return max(2 * self._curve.widest_timed - self.drafted, 1)

    def begin_pass(self, requests: int, reading: bool) -> None:
        """A pass that is `prefill_chunk` a prompt has no width to spare."""
        self._plain_due.setdefault(requests, 0)
        if requests not in self._curves:
            self._curves[requests] = CostCurve(_WIDEST_SHARED, first=requests)
        if self._curve is not self._curves[requests]:
            self._curve = self._curves[requests]
            self.unsettle()
        self.requests = requests
        self._parts = requests / max(1 - _UNSAVED_FOR_EACH_OTHER * (requests - 1), _LEAST_SAVED)
        self.drafted = 0  # rows, by the requests that have chosen so far
        self.wants_plain = reading or self.passes >= self._plain_due[requests]

    def relative_costs(self, hopeful: bool = False) -> list[float]:
        """By the next request's rows, from 1. It pays all that they add to the pass."""
        whole = self._curve.relative_costs(hopeful)
        if self.requests == 1:
            return whole
        left = whole[min(self.drafted, len(whole) - 2) :][: self._widest]
        return [1 + self._parts * (cost - left[0]) for cost in left]

    def observe_prefill(self, rows: int, seconds: float) -> None:
        if rows >= _TELLING_PROMPT:
            self._row_seconds.append(seconds / rows)

    def observe(self, seconds: float) -> None:
        if not self.passes and self.requests > 1 and self._row_seconds and seconds > 0:
            # A batch has used up the cheap rows, so another costs about what a prompt's does.
            self._curve.assume(min(min(self._row_seconds) * (self.requests + self.drafted) / seconds, 1.0))
        self._curve.observe(1 + self.drafted, seconds)
        # Beside a request that always drafts, the others would wait for a plain pass for good.
        if (not self.drafted or (self.wants_plain and self.requests > 1)) and self.passes >= _OPENING_PASSES:
            self._plain_due[self.requests] = self.passes + min(self.passes, _LONGEST_PLAIN_INTERVAL)

    def unsettle(self) -> None:
        self._curve.unsettle()
