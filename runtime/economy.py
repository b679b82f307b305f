"""What a draft of each length is worth, and what may be spent on finding out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from .estimates import Acceptance
from .sampling import Guess

_LEAST_GAIN = 1.03  # a smaller predicted speed-up is within the error of the estimates
_PROBE_SHARE = 0.01


@dataclass(frozen=True)
class Economy:
    """Prices one step. A token is worth the time that decoding takes, on average, to produce one."""

    pass_seconds: list[float]  # by number of drafted tokens
    guess_seconds: float
    acceptance: Acceptance

    @cached_property
    def token_seconds(self) -> float:
        """The time a token at the best length to draft blindly."""
        tokens, chance, best = 1.0, 1.0, math.inf
        for length in range(1, len(self.pass_seconds)):
            chance *= self.acceptance.overall
            tokens += chance
            best = min(best, (self.pass_seconds[length] + length * self.guess_seconds) / tokens)
        return best

    @property
    def drafting_pays(self) -> bool:
        return self.token_seconds * _LEAST_GAIN < self.pass_seconds[0]

    def best_length(self, guesses: Sequence[Guess], shortest: int, longest: int) -> int:
        """The draft length with the most profit. Guesses made are paid for, and further ones are average."""
        gain, chance, profits = 0.0, 1.0, [-self.pass_seconds[0]]
        for node in range(longest):
            if node < len(guesses):
                chance *= self.acceptance.given(guesses[node].confidence)
            else:
                chance *= self.acceptance.overall
                gain -= self.guess_seconds
            gain += chance * self.token_seconds
            profits.append(gain - self.pass_seconds[node + 1])
        return max(range(shortest, longest + 1), key=profits.__getitem__)


class ProbeBudget:
    """While drafting seems not to pay, allows trial drafts that lose about 1% of decoding time in the long run.

    A trial runs on credit, and the next waits until plain steps have paid off what it lost. Trials lengthen
    for as long as they are accepted whole, since a long draft can pay where a short one doesn't.
    """

    def __init__(self) -> None:
        self._debt = 0.0
        self._length = 1

    def allowed_length(self, plain_seconds: float) -> int:
        self._debt = max(self._debt - _PROBE_SHARE * plain_seconds, 0)
        return 0 if self._debt else self._length

    def settle(self, lost_seconds: float, accepted_whole: bool) -> None:
        self._debt += lost_seconds
        self._length = self._length + 1 if accepted_whole else 1
