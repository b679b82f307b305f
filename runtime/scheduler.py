"""Choosing how much to draft at each step, for the most tokens a second."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from ..errors import ForedraftError
from .drafts import Draft, Drafter
from .estimates import Acceptance, CostCurve
from .options import Options
from .request import Request
from .sampling import Guess

_LONGEST_CHOSEN = 11
_UNMEASURED_LENGTH = 3  # when there are no timings to go by, or the tokens must not depend on them
_OPENING_PASSES = 3  # plain ones, with which `auto` times the figure to beat
_PROBE_SHARE = 0.02  # of plain decoding's time, spent on finding out whether drafting pays again


@dataclass(frozen=True)
class Proposal:
    draft: Draft
    guesses: Sequence[Guess] = ()  # all that were made: the draft, and any not worth verifying


@dataclass(frozen=True)
class _Economy:
    """Prices one step. A token is worth the time that decoding takes, on average, to produce one."""

    pass_seconds: list[float]  # by number of drafted tokens
    guess_seconds: float
    acceptance: Acceptance

    def best_fixed(self, shortest: int) -> tuple[int, float]:
        """The best length to draft blindly, and the seconds a token that it gives."""
        tokens, chance, costs = 0.0, 1.0, []
        for length, seconds in enumerate(self.pass_seconds):
            tokens += chance
            chance *= self.acceptance.overall
            costs.append((seconds + length * self.guess_seconds) / tokens)
        best = min(range(shortest, len(costs)), key=costs.__getitem__)
        return best, costs[best]

    def best_length(self, guesses: Sequence[Guess], shortest: int, longest: int, token_seconds: float) -> int:
        """The draft length with the most profit. Guesses made are paid for, and further ones are average."""
        gain, chance, profits = 0.0, 1.0, [-self.pass_seconds[0]]
        for node in range(longest):
            if node < len(guesses):
                chance *= self.acceptance.given(guesses[node].confidence)
            else:
                chance *= self.acceptance.overall
                gain -= self.guess_seconds
            gain += chance * token_seconds
            profits.append(gain - self.pass_seconds[node + 1])
        return max(range(shortest, longest + 1), key=profits.__getitem__)


class Scheduler:
    """Owns the drafters, and what has been learned about them and the target across calls."""

    def __init__(
        self,
        drafters: Mapping[str, Drafter],
        widest_pass: int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.clock = clock
        self._drafters = drafters
        self._longest = widest_pass - 1
        self._costs = CostCurve(1 + _LONGEST_CHOSEN)
        self._guess_seconds: deque[float] = deque(maxlen=15)
        self._acceptance: dict[str, Acceptance] = defaultdict(Acceptance)  # by the sampler's mode
        self._probe_credit = 0.0

    def check(self, options: Options) -> None:
        if options.speculate not in ("auto", "off", *self._drafters):
            raise ForedraftError(
                f"speculate={options.speculate!r} needs a draft model, and this bundle has none. Export it again "
                "with `--draft`, or leave speculate at 'auto'."
            )
        if (options.draft_tokens or 0) > self._longest:
            raise ForedraftError(
                f"draft_tokens={options.draft_tokens} is more than one pass can verify: use {self._longest} or fewer."
            )

    def begin(self, request: Request) -> None:
        """The drafter's share of prompt processing."""
        self._costs.unsettle()
        if drafter := self._drafter(request):
            if request.sampler.needs_fixed_drafts:
                drafter.forget()  # a draft model's last bits depend on how its cache was filled
            drafter.prepare(request.tokens)

    def propose(self, request: Request) -> Proposal:
        drafter = self._drafter(request)
        if drafter is None:
            return Proposal(Draft())
        if request.options.draft_tokens is not None:
            return self._draft(drafter, request, request.options.draft_tokens)
        if request.sampler.needs_fixed_drafts:
            return self._draft(drafter, request, _UNMEASURED_LENGTH)
        if request.options.speculate == "auto":
            if self._costs.passes < _OPENING_PASSES:
                return Proposal(Draft())
            if self._economy(request).best_fixed(shortest=0)[0] == 0:
                return self._probe(drafter, request)
        if not self._costs.passes:
            return self._draft(drafter, request, _UNMEASURED_LENGTH)
        return self._draft(drafter, request, _LONGEST_CHOSEN, self._economy(request))

    def observe(self, request: Request, proposal: Proposal, tokens: Sequence[int], seconds: float | None) -> None:
        """Learn from a step that yielded `tokens`. `seconds` is the pass's, or None if it also had a backlog."""
        if seconds is not None:
            self._costs.observe(1 + len(proposal.draft.guesses), seconds)
        for guess, token in zip(proposal.guesses, tokens, strict=False):
            self._acceptance[request.sampler.mode].observe(guess.confidence, guess.token == token)

    def _drafter(self, request: Request) -> Drafter | None:
        options = request.options
        if options.draft_tokens == 0 or request.room < 2:  # the last token is always the target's own
            return None
        return self._drafters.get("model" if options.speculate == "auto" else options.speculate)

    def _economy(self, request: Request) -> _Economy:
        return _Economy(
            self._costs.seconds(),
            median(self._guess_seconds or [0.0]),
            self._acceptance[request.sampler.mode],
        )

    def _probe(self, drafter: Drafter, request: Request) -> Proposal:
        """Decode plainly, but make one guess whenever its cost, catching up included, has been saved up."""
        plain_seconds, drafted_seconds = self._costs.seconds()[:2]
        self._probe_credit += _PROBE_SHARE * plain_seconds
        if self._probe_credit < 0:
            return Proposal(Draft())
        started = self.clock()
        proposal = self._draft(drafter, request, 1)
        self._probe_credit = -(self.clock() - started + max(drafted_seconds - plain_seconds, 0))
        return proposal

    def _draft(self, drafter: Drafter, request: Request, longest: int, economy: _Economy | None = None) -> Proposal:
        """Draft `longest` tokens, or with an `economy` as many as pay, and at least one."""
        longest = length = min(longest, self._longest, request.room - 1)
        token_seconds = economy.best_fixed(shortest=1)[1] if economy else 0.0
        drafter.prepare(request.tokens)
        guesses: list[Guess] = []
        started = self.clock()
        for guess in drafter.guesses(request.tokens, request.sampler):
            self._guess_seconds.append(self.clock() - started)
            guesses.append(guess)
            if guess.token in request.end_tokens:
                length = longest = len(guesses)
            if economy:
                # Dropping a drawn token for being unlikely would bias the rejection rule.
                shortest = len(guesses) if request.sampler.by_rejection else 1
                length = economy.best_length(guesses, shortest, longest, token_seconds)
            if length <= len(guesses):
                break
            started = self.clock()
        return Proposal(Draft.chain(guesses[:length]), guesses)
