"""The tokens that a checkpoint's generation config rules out at each position, as transformers does."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ...engines.bundle.manifest import BanRules


class Bans:
    """One call's bans. The tokens of a `path` count as output."""

    def __init__(self, rules: BanRules, prompt: Sequence[int], vocabulary: int, end_tokens: Collection[int]) -> None:
        self._rules = rules
        self._vocabulary = vocabulary
        self._end_tokens = end_tokens
        self._tokens = list(prompt)
        self._prompt_length = len(prompt)
        self._least_length = len(prompt) + rules.min_new_tokens if rules.min_new_tokens else rules.min_length

        # The tokens that may not follow each run of tokens.
        self._after: dict[tuple[int, ...], set[int]] = defaultdict(set)
        for *run, token in rules.sequences:
            self._after[tuple(run)].add(token)
        self._run_lengths = {len(run) for run in self._after}
        if size := rules.no_repeat_ngram_size:
            self._run_lengths.add(size - 1)
            for *run, token in _ngrams(self._tokens, size):
                self._after[tuple(run)].add(token)

    def commit(self, token: int) -> None:
        self._tokens.append(token)
        size = self._rules.no_repeat_ngram_size
        if 0 < size <= len(self._tokens):
            self._after[tuple(self._tokens[-size:-1])].add(token)

    def allowed(self, path: Sequence[int]) -> NDArray[np.bool_]:
        """[vocabulary]. If every token is banned, none is."""
        mask = np.ones(self._vocabulary, np.bool_)
        mask[[token for token in self._banned(path) if token < self._vocabulary]] = False
        return mask if mask.any() else ~mask

    def _banned(self, path: Sequence[int]) -> Iterator[int]:
        length = len(self._tokens) + len(path)
        if length == self._prompt_length:
            yield from self._rules.at_start
        if length < self._least_length:
            yield from self._end_tokens

        recent = (*_last(self._tokens, max(self._run_lengths, default=0)), *path)
        for count in self._run_lengths:
            yield from self._after.get(_last(recent, count), ())
        if size := self._rules.no_repeat_ngram_size:  # and the n-grams that end within the path
            yield from (ngram[-1] for ngram in _ngrams(recent, size) if ngram[:-1] == _last(recent, size - 1))


def _last(tokens: Sequence[int], count: int) -> tuple[int, ...]:
    return tuple(tokens[max(len(tokens) - count, 0) :])


def _ngrams(tokens: Sequence[int], size: int) -> Iterator[tuple[int, ...]]:
    return (tuple(tokens[start : start + size]) for start in range(len(tokens) - size + 1))
