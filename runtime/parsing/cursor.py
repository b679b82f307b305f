"""Reading a text that arrives in pieces.

A parser is a generator that yields whenever it needs more text. So it reads like a parser of a whole text, and its
result doesn't depend on how the text was cut.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

from .markers import MARKS

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Emit = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Mismatch(Exception):
    """The text is not what the parser expects."""


class Cursor:
    """Wherever a marker is expected, its mark will do too."""

    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self._is_whole = False

    def feed(self, parser: Reading[None], text: str, is_last: bool) -> None:
        """Adds text, and runs `parser` as far as it gets."""
        self.text += text
        self._is_whole = is_last
        next(parser, None)

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self.at == len(self.text) and not self._is_whole:
            yield
        return self.text[self.at : self.at + 1]

    def take(self, *literals: str) -> Reading[str]:
        """Passes the longest of `literals` that comes next, and returns it. Returns "" if none does."""
        wanted = _compiled(literals)
        while self._may_grow_into(wanted, self.at):
            yield
        found = wanted.pattern.match(self.text, self.at)
        if not found:
            return ""
        self.at = found.end()
        return wanted.by_spelling[found[0]]

    def expect(self, *literals: str) -> Reading[str]:
        """As `take`, after any white space. One of them must be there."""
        yield from self.skip_space()
        found = yield from self.take(*literals)
        if not found:
            raise Mismatch
        return found

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Passes what `characters` matches, and returns it. It must match each start of that too, even the empty."""
        while True:
            found = characters.match(self.text, self.at)
            assert found
            if found.end() < len(self.text) or self._is_whole:
                self.at = found.end()
                return found[0]
            yield

    def skip_space(self) -> Reading[str]:
        return self.run(_SPACE)

    def pass_until(self, emit: Emit, *literals: str) -> Reading[bool]:
        """Emits the text before the first of `literals`, as it arrives. Returns False if none ever comes."""
        wanted = _compiled(literals)
        while True:
            found = wanted.pattern.search(self.text, self.at)
            end = found.start() if found else len(self.text)
            starts = range(max(self.at, len(self.text) - wanted.longest), end)
            safe = next((start for start in starts if self._may_grow_into(wanted, start)), end)
            if safe > self.at:
                emit(self.text[self.at : safe])
                self.at = safe
            if self._is_whole or (found and safe == end):
                return bool(found)
            yield

    def _may_grow_into(self, wanted: "_Literals", start: int) -> bool:
        return not self._is_whole and self.text[start : start + wanted.longest] in wanted.beginnings


class _Literals:
    def __init__(self, literals: tuple[str, ...]) -> None:
        self.by_spelling = {text: text for text in literals if text}
        self.by_spelling |= {MARKS[text]: text for text in literals if text in MARKS}
        longest_first = sorted(self.by_spelling, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self.beginnings = {text[:end] for text in longest_first for end in range(len(text))}
        self.longest = max(map(len, longest_first), default=0)


_compiled = lru_cache(maxsize=256)(_Literals)
