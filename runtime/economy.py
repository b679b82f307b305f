"""What a draft of each length is worth, and what may be spent on finding out."""

import math

from .estimates import Acceptance
from .sampling import Guess

_LEAST_GAIN = 1.03  # a smaller predicted speed-up is within the error of the estimates
_PROBE_SHARE = 0.01


class Economy:
    """Prices one step's draft as it grows. A token is worth the time that decoding takes, on average, to make one."""

    def __init__(self, pass_seconds: list[float], guess_seconds: float, acceptance: Acceptance) -> None:
        self.pass_seconds = pass_seconds  # by number of drafted tokens
        self._guess_seconds = guess_seconds
        self._acceptance = acceptance
        self._rate = rate = acceptance.overall
        # The time a token at the best length to draft blindly.
        tokens, chance, best = 1.0, 1.0, math.inf
        for length in range(1, len(pass_seconds)):
            chance *= rate
            tokens += chance
            if (seconds := (pass_seconds[length] + length * guess_seconds) / tokens) < best:
                best = seconds
        self._token_seconds = best
        self.drafting_pays = best * _LEAST_GAIN < pass_seconds[0]

        self._made, self._chance, self._gain = 0, 1.0, 0.0  # of the guesses so far
        self._best_length, self._best_profit = 0, -math.inf

    def add(self, guess: Guess, may_drop: bool, longest: int) -> int | None:
        """Returns the most profitable length of draft, or None if that is longer than what has been guessed.

        Guesses made are paid for, and further ones are average. Unless `may_drop`, all that were made are kept.
        """
        worth, costs = self._token_seconds, self.pass_seconds
        self._made = made = self._made + 1
        self._chance = chance = self._chance * self._acceptance.given(guess.confidence)
        self._gain = gain = self._gain + chance * worth
        if gain - costs[made] > self._best_profit or not may_drop:
            self._best_length, self._best_profit = made, gain - costs[made]
        for length in range(made + 1, longest + 1):
            chance *= self._rate
            gain += chance * worth - self._guess_seconds
            if gain - costs[length] > self._best_profit:
                return None
        return self._best_length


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
