"""A backend, with the record of which tokens its cache holds."""

from collections.abc import Sequence

import numpy as np

from ..engines.backend import Backend, Floats, Scores
from ..errors import ForedraftError
from .drafts import Draft

_NO_DRAFT = Draft()


class CachedModel:
    """Callers give the whole sequence each time, and only what the cache lacks is run.

    That one move is prefill, rollback, a drafter's catching up, and recovery after an abandoned call. The
    record is shortened before a pass and extended after it, so it is true wherever an interrupt lands.
    """

    def __init__(self, backend: Backend, role: str) -> None:
        self._backend = backend
        self._role = role
        self._cached: list[int] = []
        self.limits = backend.limits

    def reusable(self, tokens: list[int]) -> int:
        """How many leading tokens need not be run again. The last always is, for its logits."""
        shared = min(len(self._cached), len(tokens) - 1)
        if self._cached[:shared] == tokens[:shared]:
            return shared
        return next(index for index in range(shared) if self._cached[index] != tokens[index])

    def score(self, tokens: list[int], draft: Draft = _NO_DRAFT) -> Scores:
        """Scores the last of `tokens` in row 0, and node n of `draft` in row n + 1."""
        del self._cached[self.reusable(tokens) :]
        widest = self.limits.widest_pass
        while len(tokens) - len(self._cached) + len(draft.guesses) > widest:
            start = len(self._cached)
            self._run(tokens[start : min(start + widest, len(tokens) - 1)], _NO_DRAFT, scored=1)
        return self._run(tokens[len(self._cached) :], draft, scored=1 + len(draft.guesses))

    def keep(self, draft: Draft, nodes: Sequence[int]) -> None:
        """Cache these accepted nodes of the draft just scored. The rest is overwritten by the next pass."""
        if nodes:
            self._backend.keep(len(self._cached), nodes)
            self._cached += [draft.guesses[node].token for node in nodes]

    def all_logits(self, tokens: list[int]) -> Floats:
        self.forget()
        logits = np.empty((len(tokens), self.limits.vocabulary), np.float32)
        for start in range(0, len(tokens), self.limits.widest_pass):
            chunk = tokens[start : start + self.limits.widest_pass]
            scores = self._run(chunk, _NO_DRAFT, scored=len(chunk))
            for row in range(len(chunk)):
                logits[start + row] = scores.logits(row)
        return logits

    def forget(self) -> None:
        self._cached = []

    def _run(self, tokens: list[int], draft: Draft, scored: int) -> Scores:
        parents = [*range(-1, len(tokens) - 1), *(len(tokens) + parent for parent in draft.parents)]
        scores = self._backend.forward(len(self._cached), tokens + draft.tokens, parents, scored)
        if not scores.finite:
            self.forget()  # a NaN spreads through the cache
            raise ForedraftError(
                f"The {self._role} model's logits are not finite: its activations overflowed. Export it again in "
                "a precision with more range (bf16 in place of fp16, else fp32), and check its weights."
            )
        self._cached += tokens
        return scores
