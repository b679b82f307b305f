"""A costly drafter, with what its passes take here and when they are afforded. Times are in plain target passes."""

from collections import deque
from collections.abc import Callable

from ...engines.backend import Scores
from ..decoding.draft import NeuralDrafter
from ..decoding.sampler import Branch
from .draft_budget import ExplorationBudget
from .verify_cost import VerifyCost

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
        self.probes = ExplorationBudget(0.004, opening=_PROBE_RESERVE)  # for asking it while it seems not to pay
        # Seconds, with those of a plain pass at the time, so that the machine's load cancels, and its requests.
        self.guesses: deque[tuple[float, float, int]] = deque(maxlen=_REMEMBERED_GUESSES)
        self.row_seconds: deque[float] = deque(maxlen=3)  # the first is measured before any plain pass


class DraftCost:
    def __init__(self, drafter: NeuralDrafter, verify_cost: VerifyCost, timings: ModelTimings) -> None:
        self.drafter = drafter
        self.guess_cost = _PRIOR_GUESS
        self.extra_work = 0  # counts the passes that are no part of a usual step
        self.guessing_seconds = 0.0  # in all
        self._verify_cost = verify_cost
        self._guessed = (0, 0)  # the step of the last guess
        self._probes, self._guesses, self._row_seconds = timings.probes, timings.guesses, timings.row_seconds

    def price_guess(self) -> None:
        """Update `guess_cost` for the pass that is being drafted."""
        verify_cost = self._verify_cost
        if not self._guesses or not verify_cost.passes:
            self.guess_cost = _PRIOR_GUESS * verify_cost.prior_scale
            return
        now = verify_cost.plain_seconds
        costs = sorted(
            [seconds / (then if count == verify_cost.requests else now) for seconds, then, count in self._guesses]
        )
        self.guess_cost = costs[len(costs) // 3]  # below the median: the slow ones also read a backlog, or met a stall

    def prices(self, has_guessed: bool = False) -> tuple[float, float]:
        """Of the next guess in a step, and of each after that."""
        later = 0.0 if self.drafter.guesses_at_once else self.guess_cost
        return later if has_guessed else self.guess_cost, later

    def read_prompt(self, tokens: list[int], saving: float) -> None:
        """If that costs less than the `saving` which it opens up, or if enough has been saved up for probes."""
        num_uncached = self.drafter.num_uncached(tokens) or 0
        if num_uncached <= _SHORT_BACKLOG:  # the first guess's own pass will do
            return
        price = self._reading_cost(num_uncached)
        if price >= saving:
            if self._probes.balance < price + _PROBES_A_PROMPT * self.guess_cost:
                return
            self._probes.spend(price)
        started, cold = self._verify_cost.clock(), self.drafter.cold_passes
        self.drafter.prefill(tokens)
        self._observe(num_uncached, self._verify_cost.clock() - started, cold)

    def plan_step(self, tokens: list[int], saving: Callable[[], float], in_use: bool) -> tuple[bool, bool]:
        """Whether it may be asked where that pays, and whether it is to be asked once in any case, as a probe."""
        if (num_uncached := self.drafter.num_uncached(tokens)) is None:
            return False, False
        reading = self._reading_cost(num_uncached)
        may_ask = num_uncached <= _SHORT_BACKLOG or reading < saving()
        self._probes.earn()
        if in_use:
            self._probes.spend(0, keep_at_most=_PROBE_RESERVE)
        elif reading <= _MOST_PROBE_READING and self._probes.balance >= reading + self.guess_cost:
            self._probes.spend(reading + self.guess_cost)
            return may_ask, True
        return may_ask, False

    def scores(self, tokens: list[int], path: Branch) -> Scores | None:
        num_uncached, started, cold = (
            self.drafter.num_uncached(tokens),
            self._verify_cost.clock(),
            self.drafter.cold_passes,
        )
        scores = self.drafter.scores(tokens, path)
        seconds = self._verify_cost.clock() - started
        self.guessing_seconds += seconds
        if (
            scores
            and num_uncached
            and not (self.drafter.guesses_at_once and self._guessed == (id(tokens), len(tokens)))
        ):
            self._observe(num_uncached, seconds, cold)
        self._guessed = id(tokens), len(tokens)
        return scores

    def depth_scores(self, tokens: list[int], paths: list[Branch]) -> Scores | None:
        """As `scores`, with a row for each path. A pass has one price, however many they are."""
        drafter = self.drafter
        num_uncached, started, cold = drafter.num_uncached(tokens), self._verify_cost.clock(), drafter.cold_passes
        scores = drafter.tree.scores(tokens, paths) if drafter.tree else None
        seconds = self._verify_cost.clock() - started
        self.guessing_seconds += seconds
        if scores and num_uncached:
            self._observe(num_uncached, seconds, cold)
        return scores

    def _reading_cost(self, num_uncached: int) -> float:
        if not self._row_seconds or not self._verify_cost.passes:
            return num_uncached * _PRIOR_ROW * self._verify_cost.prior_scale
        return num_uncached * min(self._row_seconds) / self._verify_cost.plain_seconds

    def _observe(self, num_uncached: int, seconds: float, cold_before: int) -> None:
        if self.drafter.cold_passes > cold_before:
            self.extra_work += 1
        elif num_uncached > _SHORT_BACKLOG:
            self.extra_work += 1
            self._row_seconds.append(seconds / num_uncached)
        elif self._verify_cost.passes:
            self._guesses.append((seconds, self._verify_cost.plain_seconds, self._verify_cost.requests))
            if len(self._guesses) < _REMEMBERED_GUESSES:  # from then on, once a step is enough
                self.price_guess()
