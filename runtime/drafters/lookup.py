"""Drafting what followed the longest earlier match of the text's end: in the prompt, the output, or earlier answers."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import islice

from ...engines.backend import Scores
from ..decoding.draft import Draft
from ..decoding.token_sequence import Bookmark
from ..sampling.candidates import Candidates
from ..sampling.sampler import Branch
from .suffix_index import NO_MATCH, Match, SuffixIndex

REMEMBERED = 16384  # tokens of a scope's earlier answers, of about 400 bytes each

_MOST_CANDIDATES = 2
_SUREST_LENGTH = 32  # a longer match is no more likely to go on
_EARLIER_HANDICAP = 2  # tokens, by which a match in another answer must be longer than one in the text at hand
_BOUNDARY = -1  # between two answers. No text matches it


class EarlierAnswers:
    """An index of one scope's latest answers, for `lookup` to search.

    Their prompts are left out, since a model can't copy from a prompt that it isn't given.
    """

    def __init__(self) -> None:
        self.index = SuffixIndex()

    def add(self, tokens: list[int], prompt_tokens: int) -> None:
        """Index the answer that follows the first `prompt_tokens` of `tokens`.

        The end of the prompt is indexed too, so that the same question finds the start of its answer.
        """
        new = [_BOUNDARY, *tokens[max(prompt_tokens - _SUREST_LENGTH, 0) :][-REMEMBERED // 2 :]]
        if len(self.index.tokens) + len(new) > REMEMBERED:
            new = [*self.index.tokens, *new][-REMEMBERED // 2 :]
            self.forget()
        index, self.index = self.index, SuffixIndex()  # an interrupt must not leave it half changed
        for token in new:
            index.add(token)
        self.index = index

    def forget(self) -> None:
        self.index = SuffixIndex()


class LookupDrafter:
    kinds = ("lookup", "lookup, earlier")

    def __init__(self) -> None:
        self.earlier = EarlierAnswers()  # of the scope of the request that it serves
        self._index = SuffixIndex()
        self._indexed: Bookmark | None = Bookmark()  # None while the index is being changed
        self._matches: dict[Branch, tuple[Match, Match]] = {}  # in the text itself, and in the earlier answers
        self._searched: tuple[SuffixIndex | None, int] = (None, 0)  # the earlier answers, and their length at the time

    def candidates(self, tokens: list[int], path: Branch) -> Sequence[Candidates]:
        if path:
            own, earlier = self._matches[path[:-1]]
            own = self._index.extend(own, path[-1])
            if earlier[1]:
                earlier = self.earlier.index.extend(earlier, path[-1])
            self._matches[path] = own, earlier
        else:
            own, earlier = self._read(tokens)
        return (
            _followers(self._index, *own) if own[1] else (),
            _followers(self.earlier.index, *earlier) if earlier[1] > own[1] + _EARLIER_HANDICAP else (),
        )

    def learn(self, tokens: list[int], draft: Draft, scores: Scores) -> None:
        """Do nothing: lookup needs only the text, and none of the target's scores."""

    def forget(self) -> None:
        self._indexed = None

    def _read(self, tokens: list[int]) -> tuple[Match, Match]:
        """Catches up with the text, and returns the matches of its end."""
        bookmark = self._indexed
        self._indexed = None
        held = self._index.tokens
        if bookmark is None or not (bookmark.place_in(tokens) or tokens[: len(held)] == held):
            self._index = SuffixIndex()
        new = tokens[len(self._index.tokens) :]
        answers = self.earlier.index
        searched = answers, len(answers.tokens)
        earlier = NO_MATCH
        if answers.tokens and self._index.tokens and searched == self._searched and len(new) < _SUREST_LENGTH:
            earlier = reduce(answers.extend, new, self._matches[()][1])
        elif answers.tokens:
            earlier = reduce(answers.extend, tokens[-_SUREST_LENGTH:], NO_MATCH)
        for token in new:
            self._index.add(token)
        self._matches = {(): (self._index.match(), earlier)}
        self._searched = searched
        self._indexed = Bookmark(tokens, len(tokens))
        return self._matches[()]


def _followers(index: SuffixIndex, state: int, length: int) -> Candidates:
    """Return the tokens that followed a match of `length` tokens, as candidates, the most recent first."""
    followers = index.followers[state]
    score = math.log(min(length, _SUREST_LENGTH) / len(followers))
    candidates = []
    for token in islice(reversed(followers), _MOST_CANDIDATES):
        if token != _BOUNDARY:
            candidates.append((token, score))
    return candidates
