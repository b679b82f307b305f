"""What another row costs in the target's next pass, given the requests that share it.

Costs are relative: 1 is the time that an accepted token saves its request. For a lone request that is a pass without
a draft. In a batch it is about one request's share of such a pass, so the fuller the batch, the more a row costs.
"""

from collections import defaultdict
from functools import partial

from ..decoding.passes import Clock, OwnClock
from .estimators import CostCurve, Mean

_WIDEST_CHOSEN = 16  # rows of one request: a GPU's bucket, and about as many as Python can choose without holding it up
_WIDEST_SHARED = 32  # drafted rows of a whole batch
# A token saves less than its share of a pass, since the others' passes go on after its request has left.
_UNSAVED_FOR_EACH_OTHER = 0.1
_LEAST_SAVED = 0.6
# `auto` times plain decoding, the figure to beat, on its first passes and then at doubling intervals.
_OPENING_PASSES = 3
_LONGEST_PLAIN_INTERVAL = 128
_WIDE_PREFILL = 32  # rows. A prefill this wide shows what a row's arithmetic takes
_LOGITS_FACTOR = 1.15  # a row that is verified also has logits


class VerifyCost:
    """The target's latency by batch size and width, learned from its own passes."""

    def __init__(self, widest_pass: int, clock: Clock) -> None:
        self.clock = clock
        self.widest = min(_WIDEST_CHOSEN, widest_pass)
        # By batch size: the latencies, and the count of timed passes at which a plain one is due again.
        self.curves = {1: CostCurve(self.widest)}
        self.plain_due: dict[int, int] = {}
        self.usual_rows: dict[int, Mean] = defaultdict(partial(Mean, 0.0, weight=1, memory=6))  # of one request's draft
        self.row_seconds: float | None = None  # the least time for a row in any wide prefill
        self._last_size = 1

    def begin_pass(self, batch_size: int, prefilling: bool) -> "PassCost":
        if batch_size not in self.curves:
            self.curves[batch_size] = CostCurve(_WIDEST_SHARED, first=batch_size)
        if batch_size != self._last_size:
            self.curves[batch_size].unsettle()
            self._last_size = batch_size
        return PassCost(self, batch_size, prefilling)


class PassCost:
    """The costs of one pass, for the requests that share it.

    They draft side by side. Each expects those that have not chosen yet to draft their usual number of rows.
    """

    def __init__(self, learned: VerifyCost, batch_size: int, prefilling: bool) -> None:
        self.clock = OwnClock(learned.clock)
        self.batch_size = batch_size
        self.is_explored = False  # one of its requests drafts more than seems to pay, which is enough
        self._learned = learned
        self._curve = learned.curves[batch_size]
        self._prefilling = prefilling
        self._drafted = 0  # rows, by the requests that have chosen so far
        self._undecided = batch_size
        self._usual_rows = learned.usual_rows[batch_size]
        saved = max(1 - _UNSAVED_FOR_EACH_OTHER * (batch_size - 1), _LEAST_SAVED)
        self.units_in_a_pass = batch_size / saved
        # A prefill has no width to spare.
        self.wants_plain = prefilling or self._curve.passes >= learned.plain_due.get(batch_size, 0)

    @property
    def timed_passes(self) -> int:
        """How many passes of this batch size have been timed."""
        return self._curve.passes

    @property
    def unit_seconds(self) -> float:
        """The time that has a relative cost of 1."""
        return self._curve.plain_seconds / self.units_in_a_pass

    @property
    def reach(self) -> int:
        """The most rows that a request may try. Little is known of untimed widths, so this grows by doubling."""
        return max(2 * self._curve.widest_timed - self._others, 1)

    @property
    def _others(self) -> int:
        """The rows that the other requests are expected to draft."""
        return self._drafted + round(self._usual_rows.value * max(self._undecided - 1, 0))

    def relative_costs(self, exploring: bool = False) -> list[float]:
        """Return the cost of the pass to the next request, for each number of its rows from 1.

        A request pays for all that its rows add to the pass.
        """
        whole = self._curve.relative_costs(exploring)
        if self.batch_size == 1:
            return whole
        left = whole[min(self._others, len(whole) - 2) :][: self._learned.widest]
        return [1 + self.units_in_a_pass * (cost - left[0]) for cost in left]

    def lasting_costs(self) -> list[float]:
        """Return the cost to a request for each number of its rows from 1, if every request drafted as many.

        This suits decisions that outlast the pass, since a row that is free now is free for only one request.
        """
        each = self._curve.relative_costs()[:: self.batch_size]
        return [1 + self.units_in_a_pass * (cost - 1) / self.batch_size for cost in each]

    def long_costs(self, rows: int) -> list[float]:
        """Return the cost to the next request for each number of its rows from 1 to `rows`.

        This extends `relative_costs` beyond the widest pass that a tree is ever given.
        """
        costs = self.relative_costs()[:rows]
        each = self._curve.further_row_cost * self.units_in_a_pass
        return costs + [costs[-1] + each * further for further in range(1, rows - len(costs) + 1)]

    def add_draft(self, rows: int) -> None:
        """Record that a request has drafted `rows` rows for this pass. Call it once for each request."""
        self._drafted += rows
        self._undecided -= 1

    def expect_a_jump(self) -> None:
        """Tell the cost model that passes may suddenly get slower or faster, as they do with a new prompt."""
        self._curve.unsettle()

    def observe(self, seconds: float, rows: int) -> None:
        """Learn from the time that the pass took."""
        learned = self._learned
        if rows >= _WIDE_PREFILL and not self._drafted:
            learned.row_seconds = min(seconds / rows, learned.row_seconds or seconds)
        if self._prefilling:
            return
        if learned.row_seconds and not self.timed_passes and not self._drafted:
            self._curve.assume_arithmetic(_LOGITS_FACTOR * learned.row_seconds / seconds)
        self._curve.observe(1 + self._drafted, seconds)
        self._curve.relative_costs()  # now, while a GPU may be busy, and not when the next draft waits for them
        if not self.wants_plain:
            self._usual_rows.observe(self._drafted / self.batch_size)

        # Beside a request that always drafts, the others would wait for a plain pass for good.
        counts_as_plain = not self._drafted or (self.wants_plain and self.batch_size > 1)
        passes = self.timed_passes
        if counts_as_plain and passes >= _OPENING_PASSES:
            learned.plain_due[self.batch_size] = passes + min(passes, _LONGEST_PLAIN_INTERVAL)
