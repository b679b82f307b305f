"""Token Recycling: drafting what the target itself ranked highest, when it last saw the same token or two."""

from ...engines.backend import Scores
from ..decoding.draft import Draft
from ..sampling.candidates import NUM_CANDIDATES, Candidates
from ..sampling.sampler import Branch, Sampler

CAPACITY = 9000  # entries in each of two generations, of about half a kilobyte each
_PAIR_STRENGTH = 1.0  # added where the last two tokens match, and not only the last

# The last token, or the last two -> the top ids and their logits.
_Table = dict[int | Branch, tuple[list[int], list[float]]]


class RecycleDrafter:
    """Learns from every row of every pass, rejected ones too, and keeps that from call to call of one scope.

    A full table becomes the older generation, which is still read. So what is dropped has not been written for long.
    """

    def __init__(self) -> None:
        self._table: _Table = {}
        self._older: _Table = {}

    def candidates(self, tokens: list[int], path: Branch, sampler: Sampler) -> Candidates:
        pair = path[-2:] if len(path) > 1 else _last_two([*tokens[-2:], *path])
        if entry := self._table.get(pair) or self._older.get(pair):
            return sampler.candidates_among(entry[0], entry[1], path, _PAIR_STRENGTH)
        if entry := self._table.get(pair[1]) or self._older.get(pair[1]):
            return sampler.candidates_among(entry[0], entry[1], path)
        return ()

    def learn(self, tokens: list[int], draft: Draft, scores: Scores) -> None:
        rows = [tokens[-1], *draft.tokens]
        if len(self._table) + 2 * len(rows) > CAPACITY:
            self._older = self._table
            self._table = {}
        table = self._table
        befores = [_last_two(tokens)[0], *[rows[parent + 1] for parent in draft.parents]]
        top_ids = scores.top_ids[:, : NUM_CANDIDATES + 1].tolist()
        top_logits = scores.top_logits[:, : NUM_CANDIDATES + 1].tolist()
        for row in reversed(range(len(rows))):  # the earlier a row, the likelier it is to be real text
            table[befores[row], rows[row]] = table[rows[row]] = top_ids[row], top_logits[row]

    def forget(self) -> None:
        self._table = {}
        self._older = {}


def _last_two(tokens: list[int]) -> Branch:
    return tokens[-2] if len(tokens) > 1 else -1, tokens[-1]
