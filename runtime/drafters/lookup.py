"""Drafting what followed the longest earlier match of the text's end, in the prompt or the output."""

import math
from itertools import islice

from ...engines.backend import Scores
from ..decoding.draft import Draft
from ..decoding.token_sequence import Bookmark
from ..sampling.candidates import Candidates
from ..sampling.sampler import Branch, Sampler

_MOST_CANDIDATES = 2
_SUREST_LENGTH = 32  # a longer match is no more likely to go on


class SuffixIndex:
    """A suffix automaton. Adding a token takes constant time on average, and at most two states.

    A state stands for the runs of tokens that end at the same places. State 0 is the empty run.
    """

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.followers: list[dict[int, int]] = [{}]  # the next token -> its state, the latest to be matched last
        self._longest = [0]  # the length of a state's longest run
        self._shorter = [-1]  # the state of its longest suffix that ends at more places
        self._whole = 0

    def add(self, token: int) -> None:
        followers = self.followers
        longest = self._longest
        shorter = self._shorter
        state = self._whole
        new = len(longest)
        self.tokens.append(token)
        self._whole = new
        followers.append({})
        longest.append(len(self.tokens))
        shorter.append(0)
        while state >= 0 and token not in followers[state]:
            followers[state][token] = new
            state = shorter[state]
        if state < 0:
            return
        followers[state][token] = matched = followers[state].pop(token)
        if longest[matched] == longest[state] + 1:
            shorter[new] = matched
            return
        # Only the shorter runs of `matched` end here too, so they become a state of their own.
        split = len(longest)
        followers.append(followers[matched].copy())
        longest.append(longest[state] + 1)
        shorter.append(shorter[matched])
        shorter[matched] = shorter[new] = split
        while state >= 0 and followers[state].get(token) == matched:
            followers[state][token] = split
            state = shorter[state]

    def match(self) -> tuple[int, int]:
        """The state and length of the longest suffix that has occurred with a token after it."""
        return self._followed(self._whole, len(self.tokens))

    def extend(self, match: tuple[int, int], token: int) -> tuple[int, int]:
        """`match`, as it would be after one more token. The index is left as it is."""
        state, length = match
        while state and token not in self.followers[state]:
            state = self._shorter[state]
            length = self._longest[state]
        if token not in self.followers[state]:
            return 0, 0
        return self._followed(self.followers[state][token], length + 1)

    def _followed(self, state: int, length: int) -> tuple[int, int]:
        if state and not self.followers[state]:  # only the text's very end has nothing after it
            state = self._shorter[state]
            return state, self._longest[state]
        return state, length


class LookupDrafter:
    def __init__(self) -> None:
        self._index = SuffixIndex()
        self._indexed: Bookmark | None = Bookmark()  # None while the index is being changed
        self._matches: dict[Branch, tuple[int, int]] = {}

    def candidates(self, tokens: list[int], path: Branch, sampler: Sampler) -> Candidates:
        if path:
            match = self._index.extend(self._matches[path[:-1]], path[-1])
        else:
            self._read(tokens)
            self._matches = {}
            match = self._index.match()
        state, length = self._matches[path] = match
        if not length:
            return ()
        followers = self._index.followers[state]
        score = math.log(min(length, _SUREST_LENGTH) / len(followers))
        if len(followers) == 1:
            return ((next(iter(followers)), score),)
        return [(token, score) for token in islice(reversed(followers), _MOST_CANDIDATES)]

    def learn(self, tokens: list[int], draft: Draft, scores: Scores) -> None:
        """The text is all that it needs."""

    def forget(self) -> None:
        self._indexed = None

    def _read(self, tokens: list[int]) -> None:
        bookmark = self._indexed
        self._indexed = None
        held = self._index.tokens
        if bookmark is None or not (bookmark.place_in(tokens) or tokens[: len(held)] == held):
            self._index = SuffixIndex()
        for token in tokens[len(self._index.tokens) :]:
            self._index.add(token)
        self._indexed = Bookmark(tokens, len(tokens))
