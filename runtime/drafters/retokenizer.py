"""A growing sequence of the target's tokens, as the ids of a draft that has another tokenizer."""

from collections.abc import Sequence

from ...errors import ForedraftError
from ..decoding.model_runner import common_prefix
from ..decoding.token_sequence import Bookmark
from ..text.tokenizer import Tokenizer

# In target tokens. More text can change how the end of a text is split, so that is encoded afresh each time.
_OPEN = 8
_SETTLE_AT = 24
_FORCE_AT = 96  # in a run with no boundary that both tokenizers share
_LEAD = 4  # settled tokens that are encoded again, so that the open ones aren't taken for the start of a text


class Retokenizer:
    """Only the end of a `TokenSequence` is encoded again, so a call costs the same at any length."""

    def __init__(self, target: Tokenizer, draft: Tokenizer) -> None:
        self._target = target
        self._draft = draft
        # The target's turn markers mean nothing to most drafts, which get a line break for them.
        line_break = _encode(target, "\n")[-1:]
        markers = target.special_tokens().items()
        self._stand_ins = {token: line_break for token, text in markers if draft.id_of(text) is None}
        self._opening = _encode(draft, "", special=True)[:1]  # its BOS
        self.forget()

    def forget(self) -> None:
        # Where the settled tokens end, and their ids. One value, so that an interrupt can't split it.
        self._settled: tuple[Bookmark, list[int]] = (Bookmark(), [])

    def ids(self, tokens: list[int], path: Sequence[int] = ()) -> list[int]:
        bookmark, ids = self._settled
        settled = bookmark.place_in(tokens)
        if not settled:
            ids = []
        if len(tokens) - settled >= _SETTLE_AT:
            settled, part = self._settle(tokens, settled)
            ids = ids + part
        self._settled = (Bookmark(tokens, settled), ids)
        found = ids + self._after(tokens, settled, [*tokens[settled:], *path])
        return found if found[:1] == self._opening else self._opening + found

    def _settle(self, tokens: list[int], settled: int) -> tuple[int, list[int]]:
        """A later place where both tokenizers split the text, and the ids up to it."""
        whole = self._after(tokens, settled, tokens[settled:])
        for cut in range(len(tokens) - _OPEN, len(tokens) - 2 * _OPEN, -1):
            part = self._after(tokens, settled, tokens[settled:cut])
            if part + self._after(tokens, cut, tokens[cut:]) == whole:
                return cut, part
        return (cut, part) if len(tokens) - settled >= _FORCE_AT else (settled, [])

    def _after(self, tokens: list[int], start: int, more: list[int]) -> list[int]:
        """The ids that `more` adds to the first `start` of `tokens`."""
        lead = tokens[max(start - _LEAD, 0) : start]
        before = self._translate(lead)
        after = self._translate(lead + more)
        return after[common_prefix(before, after) :]

    def _translate(self, tokens: list[int]) -> list[int]:
        known = [new for token in tokens for new in self._stand_ins.get(token, (token,))]
        return _encode(self._draft, self._target.spell(known))


def _encode(tokenizer: Tokenizer, text: str, special: bool = False) -> list[int]:
    """Text that the draft can't read costs guesses, and must not end the call."""
    try:
        return tokenizer.encode(text, add_special_tokens=special)
    except ForedraftError:
        return []
