"""Drafting with a head, whose graph reads the target's hidden states from the target's KV cache.

The states of every token but the last are there whenever a head is asked, so its prefill is like a draft model's.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

from ...engines.backend import PassScores, Scores
from ...engines.bundle.manifest import Head
from ..decoding.draft import NeuralDrafter
from ..decoding.head_runner import HeadRunner
from ..decoding.token_sequence import Bookmark
from ..sampling.sampler import Branch
from .draft_model import ModelDrafter


class _HeadDrafter(ModelDrafter):
    name = "head"
    runner: HeadRunner

    def __init__(self, runner: HeadRunner, head: Head) -> None:
        super().__init__(runner)
        self._head = head
        if not head.takes_trees:
            self.tree = None


class Eagle3Drafter(_HeadDrafter):
    def scores(self, tokens: list[int], path: Branch) -> Scores | None:
        if len(tokens) < 2:  # the first token has no state before it
            return None
        return super().scores(tokens, path)


class _ParallelDrafter(_HeadDrafter, ABC):
    """One pass scores every depth, whatever the tokens before it turn out to be."""

    guesses_at_once = True
    _guessed: tuple[Bookmark, Scores] | None = None  # where the text ended, and the guesses from there

    def prefill(self, tokens: list[int]) -> None:
        self._guessed = None
        super().prefill(tokens)

    def scores(self, tokens: list[int], path: Branch) -> Scores | None:
        depth = len(path)
        if len(tokens) < 2 or depth >= self._num_guesses(tokens):
            return None
        if self._guessed is None or self._guessed[0].place_in(tokens) != len(tokens):
            self._guessed = None  # an interrupt below must not leave a stale match
            self._guessed = (Bookmark(tokens, len(tokens)), self._guess(tokens))
        every = self._guessed[1]
        row = slice(depth, depth + 1)
        return PassScores(every.top_ids[row], every.top_logits[row], True, False, lambda _: every.logits(depth))

    def forget(self) -> None:
        self._guessed = None
        super().forget()

    def _num_guesses(self, tokens: list[int]) -> int:
        return min(self._head.guesses, self._context - len(tokens))

    @abstractmethod
    def _guess(self, tokens: list[int]) -> Scores:
        """A row for each depth."""


class DFlashDrafter(_ParallelDrafter):
    def _guess(self, tokens: list[int]) -> Scores:
        guesses = self._num_guesses(tokens)
        masks = [self._head.mask_token] * (guesses - self._head.guesses_from_anchor)
        return self.runner.score_block(tokens, [tokens[-1], *masks], guesses)


class MedusaDrafter(_ParallelDrafter):
    """It has no KV cache, and so no prefill."""

    def as_read(self, tokens: list[int]) -> list[int]:
        return []

    def num_to_run(self, tokens: list[int]) -> int | None:
        return 1

    def prefill(self, tokens: list[int]) -> None:
        pass

    def _guess(self, tokens: list[int]) -> Scores:
        return self.runner.score_state(len(tokens) - 2, self._head.guesses)


HEAD_DRAFTERS: dict[str, Callable[[HeadRunner, Head], NeuralDrafter]] = {
    "dflash": DFlashDrafter,
    "eagle3": Eagle3Drafter,
    "medusa": MedusaDrafter,
    "mtp": Eagle3Drafter,
}
