"""Following the text that a caller expects the answer to resemble, through insertions and deletions."""

from collections.abc import Sequence

import numpy as np

_SURE_RUN = 8  # matched tokens, after which the output has certainly reached this place in the prediction
_COUNTED_RUN = 4  # a shorter match is taken for chance
_LONGEST_SOUGHT = 16  # tokens that a search compares
_NEARBY = 4  # tokens that an edit may skip, for a match after them to be trusted more
_NEARBY_BONUS = 2  # tokens of match that this is worth
# A match's score falls by this much for each doubling of its distance from the last sure place.
_AHEAD_PENALTY = 0.4
_BEHIND_PENALTY = 0.8
# By the bit length of a run: the chance that its next token matches too, and how many tokens that prior counts as.
_PRIORS = ((0.0, 1), (0.15, 8), (0.5, 8), (0.8, 8), (0.93, 16), (0.975, 40), (0.99, 100))


class Prediction:
    """One request's place in its prediction. It depends only on the output so far, and not on how that was drafted."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = tokens
        self._array = np.array(tokens, np.int64)
        self._output: list[int] = []
        self._next = 0  # the place of the token that should come next
        self._run = _NEARBY_BONUS  # how many tokens up to there have matched, with any bonus. 0 if none has
        self._uncounted = 0  # of those, the last so many have yet to be counted as accepted
        self._counted_to = 0  # in the output
        self._anchor = 0  # the place after the last sure run
        self._appeared = np.zeros(len(tokens), np.bool_)
        self._hits = [chance * weight for chance, weight in _PRIORS]
        self._trials = [weight for _, weight in _PRIORS]

    @property
    def accepted(self) -> int:
        """How many of its tokens have appeared in the output."""
        return int(self._appeared.sum())

    @property
    def rejected(self) -> int:
        return len(self._tokens) - self.accepted

    def ahead(self, most: int) -> tuple[Sequence[int], list[float]]:
        """The tokens that should come next, and for each, the chance that all up to it do."""
        tokens = self._tokens[self._next : self._next + most] if self._run else ()
        chances = []
        chance = 1.0
        for run in range(self._run, self._run + len(tokens)):
            bucket = _bucket(run)
            chance *= self._hits[bucket] / self._trials[bucket]
            chances.append(chance)
        return tokens, chances

    def commit(self, token: int) -> None:
        self._output.append(token)
        is_expected = False
        if self._run and self._next < len(self._tokens):
            is_expected = token == self._tokens[self._next]
            self._hits[_bucket(self._run)] += is_expected
            self._trials[_bucket(self._run)] += 1
        if is_expected:
            self._next += 1
            self._run += 1
            self._uncounted += 1
        else:
            self._search()
        if self._run >= _SURE_RUN:
            self._anchor = self._next
        if self._run >= min(_COUNTED_RUN, len(self._tokens) + _NEARBY_BONUS):
            self._appeared[self._next - self._uncounted : self._next] = True
            self._uncounted = 0
            self._counted_to = len(self._output)

    def _search(self) -> None:
        """Moves to the best match of the output's end: a long one, and soon after the last sure place."""
        ends = np.flatnonzero(self._array == self._output[-1])
        if not len(ends):
            self._run = self._uncounted = 0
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
        length = lengths.item(best)
        is_nearby = 0 <= distances.item(best) < length + _NEARBY
        self._next = ends.item(best) + 1
        self._run = length + _NEARBY_BONUS * is_nearby
        self._uncounted = min(length, len(self._output) - self._counted_to)


def _bucket(run: int) -> int:
    return min(run.bit_length(), len(_PRIORS) - 1)
