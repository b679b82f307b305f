"""Token Recycling: drafting what the target itself ranked highest, when it last saw the same token or two."""

from collections.abc import Sequence

from ...engines.backend import Scores
from ..decoding.draft import Draft
from ..sampling.candidates import NUM_CANDIDATES, NUM_WEIGHED, Candidates, best_candidates
from ..sampling.sampler import Branch
from .warm_table import WarmTable

CAPACITY = 12000  # entries in each of two generations, of about 300 bytes each

_LEAST_SCORE = -0.7  # a less likely candidate would not repay the time of weighing it
_ANY = -2  # in a context, it stands for whichever token came last

# The last two tokens, or the last one -> the top ids and their logits.
_Table = dict[int | Branch, tuple[list[int], list[float]]]


class RecycleDrafter:
    """Drafts from a table of the tokens that the target ranked highest after the same token or two.

    It learns from every row of every pass, rejected ones too, and keeps that from call to call of one scope. A full
    table becomes the older generation, which is still read. So only entries that have long gone unwritten are dropped.
    """

    kinds = ("recycle", "recycle, warm", "recycle, sibling")

    def __init__(self, warm: WarmTable | None = None) -> None:
        self._warm = warm or {}
        self._commonest = self._warm.get((), ())
        self._table: _Table = {}
        self._older: _Table = {}

    def candidates(self, tokens: list[int], path: Branch) -> Sequence[Candidates]:
        table = self._table
        pair = path[-2:] if len(path) > 1 else (tokens[-1], path[0]) if path else _last_two(tokens)
        entry = table.get(pair) or self._older.get(pair) or table.get(pair[1]) or self._older.get(pair[1])
        # Where the target has just corrected a guess, what would have followed that guess often still does.
        sibling = None if path else table.get((pair[0], _ANY))
        return (
            best_candidates(*entry, _LEAST_SCORE) if entry else (),
            self._warm.get(pair) or self._warm.get(pair[1:]) or self._commonest,
            best_candidates(*sibling, _LEAST_SCORE) if sibling and sibling is not entry else (),
        )

    def learn(self, tokens: list[int], draft: Draft, scores: Scores) -> None:
        rows = [tokens[-1], *draft.tokens]
        if len(self._table) + 3 * len(rows) > CAPACITY:
            self._older = self._table
            self._table = {}
        table = self._table
        top_ids = scores.top_ids[:, :NUM_CANDIDATES].tolist()
        top_logits = scores.top_logits[:, :NUM_WEIGHED].tolist()
        parents = draft.parents
        for row in range(len(rows) - 1, -1, -1):  # the earlier a row, the likelier it is to be real text
            before = rows[parents[row - 1] + 1] if row else _last_two(tokens)[0]
            table[before, rows[row]] = table[rows[row]] = table[before, _ANY] = top_ids[row], top_logits[row]

    def forget(self) -> None:
        self._table = {}
        self._older = {}


def _last_two(tokens: list[int]) -> Branch:
    return tokens[-2] if len(tokens) > 1 else -1, tokens[-1]
