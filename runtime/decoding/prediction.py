"""Following the text that a caller expects the answer to resemble, through insertions and deletions.

A run is the output's end as far as it matches the prediction at one place. Its grade says how far it can be trusted:
one more for each doubling of its length, and two more if it took up the prediction about where a sure run left it.
"""

from collections.abc import Sequence

import numpy as np

# By grade: the chance that a run's next token matches too, and how many tokens that prior counts as.
_PRIORS = ((0.0, 1), (0.15, 8), (0.5, 8), (0.8, 8), (0.94, 16), (0.98, 40), (0.99, 100))
_COUNTED_GRADE = 3  # a weaker run is taken for chance
_SURE_GRADE = 4
_NEARBY_GRADES = 2
_NEARBY = 4  # tokens that a nearby run may have skipped
_LONG_EDIT = 24  # tokens since the last sure run, after which only a long run is trusted
_CLOSING_TOKENS = 2  # that may follow it, such as a code fence
_REPLACED_AGAIN = 0.3  # the chance of a token that the output has replaced before, as in a renaming

_LONGEST_SOUGHT = 16  # tokens that a search compares
# A run's score in a search is its length, less this much for each doubling of its distance from the last sure one.
_AHEAD_PENALTY = 0.4
_BEHIND_PENALTY = 0.8


class Prediction:
    """One request's place in its prediction. It depends only on the output so far, and not on how that was drafted."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = tokens
        self._array = np.array(tokens, np.int64)
        self._output: list[int] = []
        self._next = 0  # the place of the token that should come next
        self._length = 0  # of the run that ends there
        self._is_nearby = True
        self._anchor = 0  # the place after the last sure run
        self._sure_at: int | None = None  # the output's length then
        self._counted_to = 0  # the output's tokens before this have been counted, if they are in the prediction
        self._appeared = np.zeros(len(tokens), np.bool_)
        self._hits = [chance * weight for chance, weight in _PRIORS]
        self._trials = [weight for _, weight in _PRIORS]
        self._replaced: set[int] = set()  # tokens that ended a sure run when they were last expected

    @property
    def accepted(self) -> int:
        """How many of its tokens have appeared in the output."""
        return int(self._appeared.sum())

    @property
    def rejected(self) -> int:
        return len(self._tokens) - self.accepted

    @property
    def lost_for(self) -> int | None:
        """How many tokens have come since the last sure run. None if there was none, or it reached the end."""
        if self._sure_at is None or self._anchor == len(self._tokens):
            return None
        return len(self._output) - self._sure_at

    @property
    def has_just_ended(self) -> bool:
        """True if the output has followed it to its end, and so will probably end too."""
        if self._sure_at is None or self._anchor < len(self._tokens):
            return False
        return len(self._output) - self._sure_at <= _CLOSING_TOKENS

    def ahead(self, most: int) -> tuple[Sequence[int], list[float]]:
        """The tokens that should come next, and for each, the chance that all up to it do."""
        is_trusted = self._grade() >= (_SURE_GRADE if self._is_long_lost else 1)
        tokens = self._tokens[self._next : self._next + most] if is_trusted else ()
        chances = []
        chance = 1.0
        for further, token in enumerate(tokens):
            grade = self._grade(further)
            chance *= _REPLACED_AGAIN if token in self._replaced else self._hits[grade] / self._trials[grade]
            chances.append(chance)
        return tokens, chances

    def commit(self, token: int) -> None:
        self._output.append(token)
        if self._goes_on_with(token):
            self._next += 1
            self._length += 1
        else:
            self._search()
        if self._grade() >= _SURE_GRADE:
            self._anchor = self._next
            self._sure_at = len(self._output)
        if self._grade() >= _COUNTED_GRADE and (self._length > 1 or len(self._tokens) == 1):
            uncounted = min(self._length, len(self._output) - self._counted_to)
            self._appeared[self._next - uncounted : self._next] = True
            self._counted_to = len(self._output)

    @property
    def _is_long_lost(self) -> bool:
        return len(self._output) - (self._sure_at or 0) > _LONG_EDIT

    def _grade(self, further: int = 0) -> int:
        """Of the run, once it is so many tokens longer. 0 if there is none."""
        return min((self._length + further).bit_length() + _NEARBY_GRADES * self._is_nearby, len(_PRIORS) - 1)

    def _goes_on_with(self, token: int) -> bool:
        """Whether `token` extends the run, which is also learned from."""
        grade = self._grade()
        if not grade or self._next == len(self._tokens):
            return False
        expected = self._tokens[self._next]
        if expected not in self._replaced:
            self._hits[grade] += token == expected
            self._trials[grade] += 1
        if token == expected:
            self._replaced.discard(expected)
        elif grade >= _SURE_GRADE:
            self._replaced.add(expected)
        return token == expected

    def _search(self) -> None:
        """Moves to the best run: a long one, and soon after the last sure one."""
        ends = np.flatnonzero(self._array == self._output[-1])
        if not len(ends):
            self._length = 0
            self._is_nearby = False
            return
        lengths = np.ones(len(ends), np.int64)
        matching = np.arange(len(ends))
        for back in range(1, min(_LONGEST_SOUGHT, len(self._output))):
            earlier = ends[matching] - back
            matching = matching[(earlier >= 0) & (self._array[earlier.clip(0)] == self._output[-1 - back])]
            if not len(matching):
                break
            lengths[matching] += 1

        distances = ends - self._anchor
        penalties = np.where(distances < 0, _BEHIND_PENALTY, _AHEAD_PENALTY) * np.log2(1 + np.abs(distances))
        best = (lengths - penalties).argmax()
        self._next = ends.item(best) + 1
        self._length = lengths.item(best)
        self._is_nearby = not self._is_long_lost and 0 <= distances.item(best) < self._length + _NEARBY
