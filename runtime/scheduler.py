"""Choosing how much to draft at each step, for the most tokens a second."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from statistics import median

import msgspec

from ..errors import ForedraftError
from .drafts import Draft, Drafter
from .economy import Economy, ProbeBudget
from .estimates import Acceptance, CostCurve
from .options import Options
from .request import Request
from .sampling import Guess

_LONGEST_CHOSEN = 11
_REPEATABLE_LENGTH = 3  # for calls whose tokens would otherwise depend on timing
# `auto` times plain decoding, the figure to beat, on its first passes and then at doubling intervals.
_OPENING_PASSES = 3
_LONGEST_PLAIN_INTERVAL = 64
_HOPEFUL_INTERVAL = 8  # passes; otherwise a width that once looked dear would never be timed again


class Proposal(msgspec.Struct, frozen=True):
    draft: Draft
    guesses: Sequence[Guess] = ()  # all that were made: the draft, and any not worth verifying
    probe_seconds: float | None = None  # for a trial draft, the expected time of the whole step


PLAIN = Proposal(Draft())


class Scheduler:
    """Owns the drafters, and what has been learned about them and the target across calls."""

    def __init__(self, drafters: Mapping[str, Drafter], widest_pass: int) -> None:
        self.clock: Callable[[], float] = time.perf_counter
        self._drafters = drafters
        self._longest = widest_pass - 1
        self._costs = CostCurve(1 + _LONGEST_CHOSEN)
        self._guess_shares: deque[float] = deque(maxlen=7)  # of a plain pass, so that machine load cancels
        self._acceptance: dict[str, Acceptance] = defaultdict(Acceptance)  # by the sampler's mode
        self._probes = ProbeBudget()
        self._plain_due = 0  # the count of timed passes at which to time a plain one again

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
            return PLAIN
        if request.options.draft_tokens is not None:
            return self._draft(drafter, request, request.options.draft_tokens)
        if request.sampler.needs_fixed_drafts:
            return self._draft(drafter, request, _REPEATABLE_LENGTH)
        auto = request.options.speculate == "auto"
        if auto and self._costs.passes >= self._plain_due:
            return PLAIN
        guess_seconds = median(self._guess_shares or [0.0]) * self._costs.plain_seconds
        acceptance = self._acceptance[request.sampler.mode]
        economy = Economy(self._costs.seconds(), guess_seconds, acceptance)
        if auto and not economy.drafting_pays:
            return self._probe(drafter, request, economy)
        if self._costs.passes % _HOPEFUL_INTERVAL == 0:
            economy = Economy(self._costs.seconds(hopeful=True), guess_seconds, acceptance)
        # Unmeasured rows look free, so drafts lengthen one row at a time.
        return self._draft(drafter, request, min(self._costs.widest_timed, _LONGEST_CHOSEN), economy)

    def observe(self, request: Request, proposal: Proposal, tokens: Sequence[int], seconds: float | None) -> None:
        """Learn from a step that yielded `tokens`. `seconds` is the pass's, or None if it had other work too."""
        if seconds is not None:
            self._costs.observe(1 + len(proposal.draft.guesses), seconds)
            if not proposal.draft.guesses and self._costs.passes >= _OPENING_PASSES:
                self._plain_due = self._costs.passes + min(self._costs.passes, _LONGEST_PLAIN_INTERVAL)
        if proposal.probe_seconds is not None:
            lost = proposal.probe_seconds - len(tokens) * self._costs.plain_seconds
            self._probes.settle(lost, accepted_whole=len(tokens) > len(proposal.guesses) > 0)
        acceptance = self._acceptance[request.sampler.mode]
        for guess, token in zip(proposal.guesses, tokens, strict=False):
            acceptance.observe(guess.confidence, guess.token == token)

    def _drafter(self, request: Request) -> Drafter | None:
        options = request.options
        if options.draft_tokens == 0 or request.room < 2:  # the last token is always the target's own
            return None
        return self._drafters.get("model" if options.speculate == "auto" else options.speculate)

    def _probe(self, drafter: Drafter, request: Request, economy: Economy) -> Proposal:
        length = min(self._probes.allowed_length(economy.pass_seconds[0]), _LONGEST_CHOSEN)
        if not length:
            return PLAIN
        started, cold = self.clock(), drafter.cold_passes  # the drafter's catching up is part of the price
        proposal = self._draft(drafter, request, length)
        if drafter.cold_passes > cold:
            return proposal
        seconds = self.clock() - started + economy.pass_seconds[len(proposal.guesses)]
        return Proposal(proposal.draft, proposal.guesses, seconds)

    def _draft(self, drafter: Drafter, request: Request, longest: int, economy: Economy | None = None) -> Proposal:
        """Draft `longest` tokens, or with an `economy` as many as pay, and at least one."""
        longest = min(longest, self._longest, request.room - 1)
        drafter.prepare(request.tokens)
        guesses: list[Guess] = []
        length: int | None = None
        started, cold = self.clock(), drafter.cold_passes
        for guess in drafter.guesses(request.tokens, request.sampler):
            if self._costs.passes and drafter.cold_passes == cold:
                self._guess_shares.append((self.clock() - started) / self._costs.plain_seconds)
            guesses.append(guess)
            if guess.token in request.end_tokens:
                longest = len(guesses)
            if economy:
                # Dropping a drawn token for being unlikely would bias the rejection rule.
                length = economy.add(guess, not request.sampler.by_rejection, longest)
            if length is not None or len(guesses) >= longest:
                break
            started = self.clock()
        return Proposal(Draft.chain(guesses[:length]), guesses)
