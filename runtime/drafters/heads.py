"""Drafting with a head, whose graph reads the target's hidden states from the target's KV cache.

The states of every token but the last are there whenever a head is asked, so its prefill is like a draft model's.
"""

from abc import ABC, abstractmethod

import numpy as np

from ...engines.backend import Floats, Ids, PassScores, Scores
from ...engines.bundle.graph_io import LEFT_OUT, split_branches
from ...engines.bundle.held_file import TokenTable
from ...engines.bundle.manifest import Head
from ..decoding.head_runner import HeadRunner
from ..decoding.model_runner import common_prefix
from ..decoding.passes import Passes
from ..decoding.token_sequence import Bookmark
from ..sampling.sampler import Branch
from .draft_model import ModelDrafter


class _HeadDrafter(ModelDrafter):
    name = "head"
    runner: HeadRunner

    def __init__(self, runner: HeadRunner, head: Head, table: TokenTable | None) -> None:
        """`table` has DFlash 2's codebooks."""
        super().__init__(runner)
        self._head = head
        self._table = table
        if not head.takes_trees:
            self.tree = None


class Eagle3Drafter(_HeadDrafter):
    def scores(self, tokens: list[int], path: Branch) -> Passes[Scores | None]:
        if len(tokens) < 2:  # the first token has no state before it
            return None
        return (yield from super().scores(tokens, path))


class _ParallelDrafter(_HeadDrafter, ABC):
    """A head that scores every depth of a draft in one pass, whatever the tokens before each turn out to be."""

    guesses_at_once = True
    _guessed: tuple[Bookmark, Scores] | None = None  # where the text ended, and the guesses from there

    def prefill(self, tokens: list[int]) -> Passes[None]:
        self._guessed = None
        return super().prefill(tokens)

    def scores(self, tokens: list[int], path: Branch) -> Passes[Scores | None]:
        depth = len(path)
        if len(tokens) < 2 or depth >= self._num_guesses(tokens):
            return None
        if self._guessed is None or self._guessed[0].place_in(tokens) != len(tokens):
            self._guessed = None  # an interrupt below must not leave a stale match
            self._guessed = (Bookmark(tokens, len(tokens)), (yield from self._guess(tokens)))
        every = self._guessed[1]
        row = slice(depth, depth + 1)
        features = None if every.features is None else every.features[row]
        return PassScores(
            every.top_ids[row], every.top_logits[row], True, False, lambda _: every.logits(depth), features=features
        )

    def forget(self) -> None:
        self._guessed = None
        super().forget()

    def _num_guesses(self, tokens: list[int]) -> int:
        return min(self._head.guesses, self._context - len(tokens))

    @abstractmethod
    def _guess(self, tokens: list[int]) -> Passes[Scores]:
        """Run the head once after `tokens`, and return scores with a row for each depth."""


class DFlashDrafter(_ParallelDrafter):
    def scores(self, tokens: list[int], path: Branch) -> Passes[Scores | None]:
        """Score the token after `tokens` and then `path`.

        DFlash 2 keeps only a few candidates, and adds to each one's logit how well it follows the token before.
        """
        scores = yield from super().scores(tokens, path)
        if scores is None or scores.features is None or self._table is None:
            return scores
        rank = scores.features.shape[1]
        ids = scores.top_ids[0, : self._head.candidates]
        codes = self._table.rows([path[-1] if path else tokens[-1], *ids.tolist()]).astype(np.float32)
        logits = scores.top_logits[0, : len(ids)] + codes[1:, rank:] @ (codes[0, :rank] * scores.features[0])
        order = np.argsort(-logits, kind="stable")
        return self._among(ids[order], logits[order])

    def _among(self, ids: Ids, logits: Floats) -> Scores:
        """Return one row of scores in which only the tokens `ids` are possible. They must be sorted best first."""

        def whole(row: int) -> Floats:
            every = np.full(self.runner.limits.vocabulary, LEFT_OUT, np.float32)
            every[ids] = logits
            return every

        return PassScores(ids[None], logits[None], True, False, whole)

    def _guess(self, tokens: list[int]) -> Passes[Scores]:
        guesses = self._num_guesses(tokens)
        masks = [self._head.mask_token] * (guesses - self._head.guesses_from_anchor)
        return self.runner.score_block(tokens, [tokens[-1], *masks], guesses)


class DSparkDrafter(DFlashDrafter):
    """Drafts with DSpark, which adds to each depth's logits a bias that depends on the previous token.

    Its graph adds that bias along a few branches. Off those branches, a row has no bias.
    """

    _branches: tuple[list[list[int]], Ids, Floats]  # of the last pass: see `split_branches`

    def scores(self, tokens: list[int], path: Branch) -> Passes[Scores | None]:
        unbiased = yield from super().scores(tokens, path)
        if unbiased is None:
            return None
        ends, ids, logits = self._branches
        depth = len(path)
        previous = path[-1] if path else tokens[-1]
        if previous not in ends[depth]:
            return unbiased
        branch = ends[depth].index(previous)
        return self._among(ids[depth, branch], logits[depth, branch])

    def _guess(self, tokens: list[int]) -> Passes[Scores]:
        scores = yield from super()._guess(tokens)
        assert scores.features is not None
        ends, ids, logits = split_branches(scores.features, self._head.branches)
        self._branches = ends.tolist(), ids, logits
        return scores


class _WithoutPrefill(_HeadDrafter):
    """A head that has no KV cache, and so needs no prefill."""

    def as_read(self, tokens: list[int]) -> list[int]:
        return []

    def num_to_run(self, tokens: list[int]) -> int | None:
        return 1

    def prefill(self, tokens: list[int]) -> Passes[None]:
        yield from ()


class MedusaDrafter(_WithoutPrefill, _ParallelDrafter):
    def _guess(self, tokens: list[int]) -> Passes[Scores]:
        return self.runner.score_rows(len(tokens) - 2, [0] * self._head.guesses)


class AssistantDrafter(_WithoutPrefill):
    _run: tuple[Bookmark, Branch] = (Bookmark(), ())  # where the text ended, and the rows that have run from there

    def scores(self, tokens: list[int], path: Branch) -> Passes[Scores | None]:
        if len(tokens) < 2 or len(tokens) + len(path) > self._context:
            return None
        rows = (tokens[-1], *path)
        end, earlier = self._run
        first = common_prefix(earlier, rows[:-1]) if end.place_in(tokens) == len(tokens) else 0
        self._run = (Bookmark(), ())  # an interrupt below must not leave a stale match
        for depth in range(first, len(rows)):  # each reads the state that the one before it left
            scores = yield from self.runner.score_rows(len(tokens) - 1 + depth, [rows[depth]], int(depth > 0))
        self._run = (Bookmark(tokens, len(tokens)), rows)
        return scores

    def forget(self) -> None:
        self._run = (Bookmark(), ())
        super().forget()


HEAD_DRAFTERS: dict[str, type[_HeadDrafter]] = {
    "assistant": AssistantDrafter,
    "dflash": DFlashDrafter,
    "dspark": DSparkDrafter,
    "eagle3": Eagle3Drafter,
    "medusa": MedusaDrafter,
    "mtp": Eagle3Drafter,
}
