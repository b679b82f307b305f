"""The logit bias, and then the repetition, presence and frequency penalties, for a few tokens or for a whole row."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..options import Options


class Penalties:
    """One call's penalties. The tokens of a `path` count as output."""

    def __init__(self, options: Options, prompt: Sequence[int]) -> None:
        self._factor = options.repetition_penalty
        self._presence = options.presence_penalty
        self._frequency = options.frequency_penalty
        self._bias = options.logit_bias or {}
        self._biased_ids = np.fromiter(self._bias, np.int64)
        self._biases = np.fromiter(self._bias.values(), np.float64)
        self._most_bias = float(self._biases.max(initial=0))
        self.may_raise = self._factor < 1 or self._presence < 0 or self._frequency < 0 or self._most_bias > 0  # a logit
        self._prompt = frozenset(prompt)
        self._prompt_ids = np.fromiter(self._prompt, np.int64)
        self._counts: Counter[int] = Counter()
        self._highest_count = 0

    def commit(self, token: int) -> None:
        self._counts[token] += 1
        self._highest_count = max(self._highest_count, self._counts[token])

    def apply(self, ids: Sequence[int], logits: Sequence[float], path: Sequence[int]) -> list[float]:
        """The penalized logits of `ids`, bit for bit as in `apply_to_row`."""
        if self._bias:
            logits = [logit + self._bias.get(token, 0.0) for token, logit in zip(ids, logits, strict=True)]
        penalized = list(logits)
        for place, token in enumerate(ids):
            if token in self._counts or token in path:
                count = self._counts[token] + path.count(token)
                penalized[place] = self._repeated(logits[place]) - (self._presence + self._frequency * count)
            elif token in self._prompt:
                penalized[place] = self._repeated(logits[place])
        return penalized

    def apply_to_row(self, logits: NDArray[np.float64], path: Sequence[int]) -> None:
        logits[self._biased_ids] += self._biases
        output = self._counts.copy()
        output.update(path)
        used = np.fromiter(output, np.int64)
        seen = np.concatenate([self._prompt_ids, used])  # an index that repeats is assigned one value twice
        logits[seen] = np.where(logits[seen] > 0, logits[seen] / self._factor, logits[seen] * self._factor)
        logits[used] -= self._presence + self._frequency * np.fromiter(output.values(), np.float64)

    def ceiling(self, logit: float, path: Sequence[int]) -> float:
        """The most that any token can have after the penalties, if it had at most `logit` before."""
        logit += self._most_bias
        counts = (1, self._highest_count + len(path))
        least_penalty = min(self._presence + self._frequency * count for count in counts)
        repeated = self._repeated(logit)
        return max(logit, repeated, repeated - least_penalty)

    def _repeated(self, logit: float) -> float:
        return logit / self._factor if logit > 0 else logit * self._factor
