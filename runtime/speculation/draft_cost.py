"""A costly drafter, with what its passes take here and when they are afforded. Times are in plain target passes."""

from collections import deque
from collections.abc import Callable

from ...engines.backend import Scores
from ..decoding.draft import CostlyDrafter
from ..decoding.sampler import Path
from .draft_budget import Allowance
from .verify_cost import Load

_SHORT_BACKLOG = 16  # tokens; about what one step can leave
_REMEMBERED_GUESSES = 7
_PROBES_A_PROMPT = 3
_PROBE_RESERVE = 0.5
_MOST_PROBE_READING = 0.2  # a longer backlog waits for the next prompt

# Until they are measured:
_PRIOR_GUESS = 0.1
_PRIOR_ROW = 0.02


class ModelTimings:
    """What the lanes of one draft model have in common."""

    def __init__(self) -> None:
        self.probes = Allowance(0.004, opening=_PROBE_RESERVE)  # for asking it while it seems not to pay
        # Seconds, with those of a plain pass at the time, so that the machine's load cancels, and its requests.
        self.guesses: deque[tuple[float, float, int]] = deque(maxlen=_REMEMBERED_GUESSES)
        self.row_seconds: deque[float] = deque(maxlen=3)  # the first is measured before any plain pass


class TimedDrafter:
    def __init__(self, drafter: CostlyDrafter, load: Load, timings: ModelTimings) -> None:
        self.drafter = drafter
        self.guess_cost = _PRIOR_GUESS
        self.extra_work = 0  # counts the passes that are no part of a usual step
        self.guessing_seconds = 0.0  # in all
        self._load = load
        self._guessed = (0, 0)  # the step of the last guess
        self._probes, self._guesses, self._row_seconds = timings.probes, timings.guesses, timings.row_seconds

    def price_guess(self) -> None:
        """Update `guess_cost` for the pass that is being drafted."""
        load = self._load
        if not self._guesses or not load.passes:
            self.guess_cost = _PRIOR_GUESS * load.prior_scale
            return
        now = load.plain_seconds
        costs = sorted([seconds / (then if count == load.requests else now) for seconds, then, count in self._guesses])
        self.guess_cost = costs[len(costs) // 3]  # below the median: the slow ones also read a backlog, or met a stall

    def prices(self, has_guessed: bool = False) -> tuple[float, float]:
        """Of the next guess in a step, and of each after that."""
        later = 0.0 if self.drafter.guesses_at_once else self.guess_cost
        return later if has_guessed else self.guess_cost, later

    def read_prompt(self, tokens: list[int], saving: float) -> None:
        """If that costs less than the `saving` which it opens up, or if enough has been saved up for probes."""
        backlog = self.drafter.backlog(tokens) or 0
        if backlog <= _SHORT_BACKLOG:  # the first guess's own pass will do
            return
        price = self._reading_cost(backlog)
        if price >= saving:
            if self._probes.balance < price + _PROBES_A_PROMPT * self.guess_cost:
                return
            self._probes.spend(price)
        started, cold = self._load.clock(), self.drafter.cold_passes
        self.drafter.catch_up(tokens)
        self._observe(backlog, self._load.clock() - started, cold)

    def plan_step(self, tokens: list[int], saving: Callable[[], float], in_use: bool) -> tuple[bool, bool]:
        """Whether it may be asked where that pays, and whether it is to be asked once in any case, as a probe."""
        if (backlog := self.drafter.backlog(tokens)) is None:
            return False, False
        reading = self._reading_cost(backlog)
        may_ask = backlog <= _SHORT_BACKLOG or reading < saving()
        self._probes.earn()
        if in_use:
            self._probes.spend(0, keep_at_most=_PROBE_RESERVE)
        elif reading <= _MOST_PROBE_READING and self._probes.balance >= reading + self.guess_cost:
            self._probes.spend(reading + self.guess_cost)
            return may_ask, True
        return may_ask, False

    def scores(self, tokens: list[int], path: Path) -> Scores | None:
        backlog, started, cold = self.drafter.backlog(tokens), self._load.clock(), self.drafter.cold_passes
        scores = self.drafter.scores(tokens, path)
        seconds = self._load.clock() - started
        self.guessing_seconds += seconds
        if scores and backlog and not (self.drafter.guesses_at_once and self._guessed == (id(tokens), len(tokens))):
            self._observe(backlog, seconds, cold)
        self._guessed = id(tokens), len(tokens)
        return scores

    def depth_scores(self, tokens: list[int], paths: list[Path]) -> Scores | None:
        """As `scores`, with a row for each path. A pass has one price, however many they are."""
        drafter = self.drafter
        backlog, started, cold = drafter.backlog(tokens), self._load.clock(), drafter.cold_passes
        scores = drafter.tree.scores(tokens, paths) if drafter.tree else None
        seconds = self._load.clock() - started
        self.guessing_seconds += seconds
        if scores and backlog:
            self._observe(backlog, seconds, cold)
        return scores

    def _reading_cost(self, backlog: int) -> float:
        if not self._row_seconds or not self._load.passes:
            return backlog * _PRIOR_ROW * self._load.prior_scale
        return backlog * min(self._row_seconds) / self._load.plain_seconds

    def _observe(self, backlog: int, seconds: float, cold_before: int) -> None:
        if self.drafter.cold_passes > cold_before:
            self.extra_work += 1
        elif backlog > _SHORT_BACKLOG:
            self.extra_work += 1
            self._row_seconds.append(seconds / backlog)
        elif self._load.passes:
            self._guesses.append((seconds, self._load.plain_seconds, self._load.requests))
            if len(self._guesses) < _REMEMBERED_GUESSES:  # from then on, once a step is enough
                self.price_guess()
