"""Drafting with a model that has another tokenizer, by way of the text."""

import copy
from bisect import bisect_left
from collections import defaultdict

import numpy as np

from ...engines.backend import Floats, Ids, PassScores, Scores
from ...engines.bundle.graph_io import LEFT_OUT
from ..decoding.draft import Draft
from ..decoding.model_runner import ModelRunner
from ..decoding.passes import Passes
from ..sampling.sampler import Branch, largest, softmax
from ..text.tokenizer import Tokenizer
from .retokenizer import Retokenizer

_CANDIDATES = 16  # of the draft's likeliest tokens, from each row
_OPEN_IDS = 3  # last ids that further text may split differently, besides two for each guess
_LAST_CHARACTER = "\U0010ffff"


class CrossTokenizerDrafter:
    """Drafts with a model that has another tokenizer, by converting its guesses to the target's tokens.

    It gives a distribution over the target's tokens, so both acceptance rules treat it as any other draft's. Each of
    the draft's likely tokens counts for the longest target token that its text starts with. The text so far may also
    end inside one of the draft's tokens, as " 19" does inside " 1984", whose rest then counts in the same way.

    Each guess is one pass. A second, for target tokens that the draft spells in two, would add one hit in a hundred.
    """

    name = "model"
    guesses_at_once = False
    tree = None

    def __init__(self, model: ModelRunner, draft: Tokenizer, target: Tokenizer, vocabulary: int) -> None:
        self._model = model
        self._vocabulary = vocabulary
        self._retokenizer = Retokenizer(target, draft)
        self._pieces = dict(enumerate(draft.pieces()[: model.limits.vocabulary]))
        self._target_ids = {piece: token for token, piece in enumerate(target.pieces()[:vocabulary]) if piece}
        # The target writes only these in parts. Sorted, those with one beginning lie together.
        split = sorted((piece, token) for token, piece in self._pieces.items() if piece not in self._target_ids)
        self._split_pieces = [piece for piece, _ in split]
        self._split_ids = np.array([token for _, token in split], np.int64)
        self._latest: tuple[list[int], Floats] | None = None  # some ids, and the probabilities of the next

    @property
    def cold_passes(self) -> int:
        return self._model.cold_passes

    def on(self, model: ModelRunner) -> "CrossTokenizerDrafter":
        """Return a drafter that runs on `model`, and shares this one's tables for the same two tokenizers."""
        other = copy.copy(self)
        other._model = model
        other._retokenizer = copy.copy(self._retokenizer)
        other.forget()
        return other

    def as_read(self, tokens: list[int]) -> list[int]:
        return self._ids(tokens)

    def num_to_run(self, tokens: list[int]) -> int | None:
        ids = self._ids(tokens)
        return len(ids) - self._model.reusable(ids) if ids else None

    def prefill(self, tokens: list[int]) -> Passes[None]:
        if ids := self._ids(tokens):
            yield from self._model.prefill(ids)

    def scores(self, tokens: list[int], path: Branch) -> Passes[Scores | None]:
        if not (ids := self._ids(tokens, path)):
            return None
        self._model.expect_changes_from(len(ids) - 2 * len(path) - _OPEN_IDS)
        chances: dict[int, float] = defaultdict(float)
        for text, chance in (yield from self._continuations(ids)):
            while text and text not in self._target_ids:
                text = text[:-1]
            if text and chance:
                chances[self._target_ids[text]] += chance
        return _as_scores(chances, self._vocabulary) if chances else None

    def forget(self) -> None:
        self._latest = None
        self._retokenizer.forget()
        self._model.forget()

    def _ids(self, tokens: list[int], path: Branch = ()) -> list[int]:
        """Return the draft's ids for the text of `tokens` and then `path`, or none if they exceed its context."""
        ids = self._retokenizer.ids(tokens, path)
        return ids if len(ids) <= self._model.limits.context else []

    def _continuations(self, ids: list[int]) -> Passes[list[tuple[str, float]]]:
        """Return texts that may follow the draft's `ids`, each with a weight in proportion to its probability."""
        ending = self._pieces.get(ids[-1], "")
        longer = self._starting_with(ending) if len(ids) > 1 and ending else self._split_ids[:0]
        before, after = yield from self._run(ids, both=len(longer) > 0)
        found = []
        ended = 1.0
        if before is not None:
            likely = longer[largest(before[longer], _CANDIDATES)].tolist()
            found = [(self._pieces[token][len(ending) :], before.item(token)) for token in likely]
            ended = max(before.item(ids[-1]), 1e-30)  # a trimmed head may not cover it
        return found + [
            (self._pieces.get(token, ""), ended * after.item(token)) for token in largest(after, _CANDIDATES).tolist()
        ]

    def _starting_with(self, text: str) -> Ids:
        first, last = (bisect_left(self._split_pieces, text + more) for more in ("\0", _LAST_CHARACTER))
        return self._split_ids[first:last]

    def _run(self, ids: list[int], both: bool) -> Passes[tuple[Floats | None, Floats]]:
        """From one pass, the probabilities after `ids`, and with `both` those before the last of them too."""
        before = self._latest[1] if both and self._latest and self._latest[0] == ids[:-1] else None
        if both and before is None:
            last = Draft.chain(ids[-1:])
            scores = yield from self._model.score(ids[:-1], last)
            before = softmax(scores.logits(0))
            after = softmax(scores.logits(1))
            self._model.keep(last, [0])
        else:
            after = softmax((yield from self._model.score(ids)).logits(0))
        self._latest = ids, after
        return before, after


def _as_scores(chances: dict[int, float], vocabulary: int) -> Scores:
    ids = np.array([sorted(chances, key=chances.__getitem__, reverse=True)], np.int64)
    top = np.log([sorted(chances.values(), reverse=True)]).astype(np.float32)

    def logits(row: int) -> Floats:
        whole = np.full(vocabulary, LEFT_OUT, np.float32)
        whole[ids[row]] = top[row]
        return whole

    return PassScores(ids, top, finite=True, cold=False, fetch=logits)
