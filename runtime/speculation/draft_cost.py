"""What a draft model's or a head's passes cost on this device. Costs are relative, as in `verify_cost.py`."""

from collections import deque
from typing import NamedTuple

from ...engines.backend import Scores
from ..decoding.draft import NeuralDrafter
from ..decoding.passes import SHORT_PREFILL, Passes
from ..sampling.sampler import Branch
from .draft_budget import ExplorationBudget
from .verify_cost import PassCost

_REMEMBERED_GUESSES = 7
_PROBES_A_PROMPT = 3
_PROBE_RESERVE = 0.5
_MOST_PROBE_PREFILL = 0.2  # a probe that needs a dearer prefill waits for the next prompt

# Until they are measured. A first pass is often slow, and a drafter that seems dear is hardly timed again. So it takes
# several timings to raise these.
_CONVINCING_GUESSES = 3
_CONVINCING_PREFILLS = 2
_PRIOR_GUESS = 0.1
_PRIOR_ROW = 0.02


class _Timing(NamedTuple):
    seconds: float  # of one guess
    unit_seconds: float  # of the target at the time, so that the machine's load cancels
    batch_size: int


class DraftCost:
    """The drafter's recent latencies, and the budget for probing it while it seems not to pay."""

    def __init__(self) -> None:
        self._guesses: deque[_Timing] = deque(maxlen=_REMEMBERED_GUESSES)
        self._row_seconds: deque[float] = deque(maxlen=3)  # in a prefill
        self._probes = ExplorationBudget(0.004, opening=_PROBE_RESERVE)

    @property
    def is_settled(self) -> bool:
        """True once so many guesses have been timed that one more hardly changes their cost."""
        return len(self._guesses) == _REMEMBERED_GUESSES

    def of_guess(self, cost: PassCost) -> float:
        if not self._guesses or not cost.timed_passes:
            return _PRIOR_GUESS
        now = cost.unit_seconds
        costs = sorted([seconds / (then if size == cost.batch_size else now) for seconds, then, size in self._guesses])
        if len(costs) < _CONVINCING_GUESSES:
            return min(costs[0], _PRIOR_GUESS)
        return costs[(len(costs) - 1) // 3]  # the slower ones also had tokens to prefill, or met a stall

    def of_prefill(self, num_tokens: int, cost: PassCost) -> float:
        prior = _PRIOR_ROW * cost.units_in_a_pass
        if not self._row_seconds or not cost.timed_passes:
            return num_tokens * prior
        measured = min(self._row_seconds) / cost.unit_seconds
        return num_tokens * (min(measured, prior) if len(self._row_seconds) < _CONVINCING_PREFILLS else measured)

    def observe(self, num_tokens: int, num_paths: int, seconds: float, cost: PassCost) -> None:
        """Record the time of a drafter's pass that ran `num_tokens` of the text and scored `num_paths` paths."""
        if num_tokens > SHORT_PREFILL:
            self._row_seconds.append(seconds / num_tokens)
        elif cost.timed_passes:
            seconds = max(seconds - (num_paths - 1) * min(self._row_seconds, default=0.0), seconds / num_paths)
            self._guesses.append(_Timing(seconds, cost.unit_seconds, cost.batch_size))

    def afford_prefill(self, prefill_cost: float, guess_cost: float) -> bool:
        """Pays for a prompt's prefill from the probes' budget, if that leaves enough for a few probes."""
        if self._probes.balance < prefill_cost + _PROBES_A_PROMPT * guess_cost:
            return False
        self._probes.spend(prefill_cost)
        return True

    def afford_probe(self, prefill_cost: float, guess_cost: float, in_use: bool) -> bool:
        """Decide whether to probe the drafter with one guess in this step, and if so charge that to the budget.

        Call it once a step. There is no probe if the drafter is `in_use` anyway, or if the budget doesn't allow one.
        """
        self._probes.earn()
        if in_use:
            self._probes.spend(0, keep_at_most=_PROBE_RESERVE)
            return False
        if prefill_cost > _MOST_PROBE_PREFILL or self._probes.balance < prefill_cost + guess_cost:
            return False
        self._probes.spend(prefill_cost + guess_cost)
        return True


class TimedDrafter:
    """Wraps a neural drafter for one step, and reports the time of each of its passes to `DraftCost`."""

    def __init__(self, drafter: NeuralDrafter, learned: DraftCost, cost: PassCost) -> None:
        self.drafter = drafter
        self.guess_cost = learned.of_guess(cost)
        self.row_cost = learned.of_prefill(1, cost)  # of each further path in a pass
        self.seconds = 0.0  # of all its passes
        self.did_extra_work = False  # such as compiling or a long prefill, which a usual step doesn't have
        self._learned = learned
        self._cost = cost
        self._has_guessed = False

    @property
    def later_guess_cost(self) -> float:
        """The cost of each guess after a step's first."""
        return 0.0 if self.drafter.guesses_at_once else self.guess_cost

    def prefill(self, tokens: list[int]) -> Passes[None]:
        before = self._before(tokens)
        yield from self.drafter.prefill(tokens)
        self._after(*before, num_paths=1)

    def scores(self, tokens: list[int], path: Branch) -> Passes[Scores | None]:
        before = self._before(tokens)
        scores = yield from self.drafter.scores(tokens, path)
        is_free = self._has_guessed and self.drafter.guesses_at_once
        self._after(*before, num_paths=int(scores is not None and not is_free))
        self._has_guessed = True
        return scores

    def tree_scores(self, tokens: list[int], paths: list[Branch]) -> Passes[Scores | None]:
        """Score the token after `tokens` and each of `paths` in one timed pass, with a row for each path."""
        assert self.drafter.tree
        before = self._before(tokens)
        scores = yield from self.drafter.tree.scores(tokens, paths)
        self._after(*before, num_paths=0 if scores is None else len(paths))
        return scores

    def _before(self, tokens: list[int]) -> tuple[int | None, int, float]:
        return self.drafter.num_to_run(tokens), self.drafter.cold_passes, self._cost.clock()

    def _after(self, num_tokens: int | None, cold_passes: int, started: float, num_paths: int) -> None:
        seconds = self._cost.clock() - started
        self.seconds += seconds
        if not num_paths or not num_tokens:
            return
        if self.drafter.cold_passes > cold_passes:
            self.did_extra_work = True
            return
        self._learned.observe(num_tokens, num_paths, seconds, self._cost)
        if num_tokens > SHORT_PREFILL:
            self.did_extra_work = True
        elif not self._learned.is_settled:
            self.guess_cost = self._learned.of_guess(self._cost)
