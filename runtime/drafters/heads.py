"""Drafting with a head, whose graph reads the target's hidden states from the target's cache.

The states of every token but the last are there whenever a head is asked, so catching up is like a draft model's.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

from ...engines.backend import PassScores, Scores
from ...engines.bundle.graph_io import ahead
from ...engines.bundle.manifest import Head
from ..decoding.draft import NeuralDrafter
from ..decoding.model_runner import ModelRunner
from ..decoding.sampler import Branch
from .draft_model import ModelDrafter


class _HeadDrafter(ModelDrafter):
    name = "head"

    def __init__(self, model: ModelRunner, head: Head) -> None:
        super().__init__(model)
        self._head, self._vocabulary = head, model.limits.vocabulary
        if not head.takes_trees:
            self.tree = None


class Eagle3Drafter(_HeadDrafter):
    """A guess is cached under a marked id, so once it is accepted it is read again, with the target's state."""

    def scores(self, tokens: list[int], path: Branch) -> Scores | None:
        if len(tokens) < 2 or len(tokens) + len(path) > self._context:
            return None
        model, marked = self._model, [ahead(token, self._vocabulary) for token in path]
        # Each guess reads what the row before it left, so it needs a pass of its own.
        done = 0 if model.num_uncached(tokens) else model.agreeing(len(tokens) - 1, [tokens[-1], *marked])
        for depth in range(done, len(path)):
            model.score_path(tokens, marked[:depth])
        return model.score_path(tokens, marked)


class _ParallelDrafter(_HeadDrafter, ABC):
    """One pass scores every depth, whatever the tokens before it turn out to be."""

    guesses_at_once = True
    _step: tuple[list[int], int, Scores] | None = None

    def prefill(self, tokens: list[int]) -> None:
        self._step = None
        super().prefill(tokens)

    def scores(self, tokens: list[int], path: Branch) -> Scores | None:
        if len(tokens) < 2 or len(path) >= min(self._head.guesses, self._context - len(tokens)):
            return None
        if self._step is None or self._step[0] is not tokens or self._step[1] != len(tokens):
            self._step = None  # an interrupt below must not leave a stale match
            self._step = tokens, len(tokens), self._guess(tokens)
        every, rows = self._step[2], slice(len(path), len(path) + 1)
        return PassScores(every.top_ids[rows], every.top_logits[rows], True, False, lambda _: every.logits(rows.start))

    def forget(self) -> None:
        self._step = None
        super().forget()

    @abstractmethod
    def _guess(self, tokens: list[int]) -> Scores:
        """A row for each depth."""


class DFlashDrafter(_ParallelDrafter):
    def _guess(self, tokens: list[int]) -> Scores:
        guesses = min(self._head.guesses, self._context - len(tokens))
        block = [tokens[-1], *[self._head.mask_token] * (guesses - self._head.guesses_from_anchor)]
        return self._model.score_ahead(tokens, [ahead(token, self._vocabulary) for token in block], guesses)


class MedusaDrafter(_ParallelDrafter):
    """It has no cache, and so nothing to catch up on."""

    def as_read(self, tokens: list[int]) -> list[int]:
        return []

    def num_uncached(self, tokens: list[int]) -> int | None:
        return 1

    def prefill(self, tokens: list[int]) -> None:
        pass

    def _guess(self, tokens: list[int]) -> Scores:
        return self._model.score_state(len(tokens) - 2, self._head.guesses)


HEAD_DRAFTERS: dict[str, Callable[[ModelRunner, Head], NeuralDrafter]] = {
    "dflash": DFlashDrafter,
    "eagle3": Eagle3Drafter,
    "medusa": MedusaDrafter,
}
