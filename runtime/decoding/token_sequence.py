"""A request's tokens, which only grow, and the bookmarks by which their readers skip what they have seen."""

from typing import NoReturn

import msgspec


class TokenSequence(list[int]):
    """An append-only list. So what a KV cache or a drafter has read of it stays true, however long it grows."""

    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        raise TypeError("a TokenSequence can only be appended to")

    __setitem__ = __delitem__ = __imul__ = insert = pop = remove = clear = reverse = sort = _refuse


class Bookmark(msgspec.Struct, frozen=True):
    """How many tokens of one sequence a reader has dealt with. It makes a step cost the same at any length."""

    sequence: list[int] | None = None
    length: int = 0

    def place_in(self, tokens: list[int]) -> int:
        """How many leading `tokens` are as the reader saw them: none of another sequence, or of a plain list."""
        if tokens is self.sequence and isinstance(tokens, TokenSequence):
            return self.length
        return 0
