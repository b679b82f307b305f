"""Drafting the candidates that the target itself ranked highest, when it last saw the same token or two."""

from collections import OrderedDict

from ..engines.backend import Scores
from .drafts import Draft
from .sampling import OFFERS, Offers, Path, Sampler

CAPACITY = 1 << 14  # entries, of about half a kilobyte each
_PAIR_STRENGTH = 1.0  # added where the last two tokens match, and not only the last


class RecycleDrafter:
    """Learns from every row of every pass, rejected ones too, and keeps that from call to call."""

    def __init__(self) -> None:
        # The last token, or the last two -> the top ids and their logits. The least recently written comes first.
        self._table: OrderedDict[int | tuple[int, int], tuple[list[int], list[float]]] = OrderedDict()

    def offers(self, tokens: list[int], path: Path, sampler: Sampler) -> Offers:
        last = path[-1] if path else tokens[-1]
        before = path[-2] if len(path) > 1 else tokens[-1] if path else _before_last(tokens)
        if entry := self._table.get((before, last)):
            return sampler.offers_among(*entry, path, _PAIR_STRENGTH)
        entry = self._table.get(last)
        return sampler.offers_among(*entry, path) if entry else ()

    def learn(self, tokens: list[int], draft: Draft, scores: Scores) -> None:
        table, rows = self._table, [tokens[-1], *draft.tokens]
        pairs = [(_before_last(tokens), rows[0])]
        pairs += [(rows[parent + 1], token) for parent, token in zip(draft.parents, draft.tokens, strict=True)]
        tops = zip(scores.top_ids[:, : OFFERS + 1].tolist(), scores.top_logits[:, : OFFERS + 1].tolist(), strict=True)
        # Last row first: the earlier a row, the likelier it is to be real text.
        for pair, entry in reversed([*zip(pairs, tops, strict=False)]):
            for key in (pair, pair[1]):
                table[key] = entry
                table.move_to_end(key)
        while len(table) > CAPACITY:
            table.popitem(last=False)

    def forget(self) -> None:
        self._table.clear()


def _before_last(tokens: list[int]) -> int:
    return tokens[-2] if len(tokens) > 1 else -1
