"""Telling a model's reasoning from its answer."""

from collections.abc import Callable

from .cursor import Cursor, Emit, Reading
from .markers import CALL_OPENERS, REASONING_FORMATS, ReasoningFormat, unmarked

# Takes the end of an output, from a call's opener on. Returns the index at which the complete calls that end it start,
# or its length if there are none.
FindLastCalls = Callable[[str], int]

_BY_OPENER = {each.opener: each for each in REASONING_FORMATS}


def opened_by(prompt_end: str, continued: str = "") -> ReasoningFormat | None:
    """The reasoning that a prompt leaves open: by its last marker, or in a message that is to be `continued`."""
    for each in REASONING_FORMATS:
        if prompt_end.rstrip().endswith(each.opener + each.label):
            return each
        if continued.lstrip().startswith(each.opener) and each.closer not in continued:
            return each
    return None


def read_reasoning(
    cursor: Cursor, opened: ReasoningFormat | None, emit: Emit, find_calls: FindLastCalls | None = None
) -> Reading[bool]:
    """Passes and emits the reasoning at the start of an output. Returns False, having passed nothing, if it has none.

    `emit` is also called as the reasoning begins, with "". With `find_calls`, reasoning that is never closed ends
    before the calls that the output ends with. So it is held back from a call's opener on.
    """
    yield from cursor.skip_space()
    opener = yield from cursor.take(*_BY_OPENER)
    if opener:
        opened = _BY_OPENER[opener]
        yield from cursor.take(opened.label)
    else:
        cursor.at = 0
    if opened is None:
        return False
    emit("")
    yield from cursor.pass_until(emit, opened.closer, *(CALL_OPENERS if find_calls else ()))
    if find_calls:
        start = cursor.at
        is_closed = yield from cursor.pass_until(lambda text: None, opened.closer)
        end = cursor.at if is_closed else start + find_calls(cursor.text[start:])
        cursor.at = start
        emit(cursor.text[start:end])
        cursor.at = end
    yield from cursor.take(opened.closer)
    return True


class ReasoningSplitter:
    """Splits a streamed output into reasoning and answer.

    The reasoning loses its markers and the white space around it. An output with no reasoning is left as it is.
    """

    def __init__(self, opened: ReasoningFormat | None, find_calls: FindLastCalls | None = None) -> None:
        self._find_calls = find_calls
        self.is_reasoning = opened is not None
        self._cursor = Cursor()
        self._parser = self._read(opened)
        self._reasoning: list[str] = []
        self._answer: list[str] = []
        self._space: str | None = None  # held back after the reasoning so far. None before its first word

    def push(self, text: str, is_last: bool) -> tuple[str, str]:
        """Read the output's next `text`, and return what is newly known to be reasoning, and what to be answer."""
        self._cursor.feed(self._parser, text, is_last)
        found = "".join(self._reasoning), "".join(self._answer)
        self._reasoning.clear()
        self._answer.clear()
        return found

    def _read(self, opened: ReasoningFormat | None) -> Reading[None]:
        if (yield from read_reasoning(self._cursor, opened, self._add_reasoning, self._find_calls)):
            self.is_reasoning = False
            yield from self._cursor.skip_space()
        yield from self._cursor.pass_until(self._answer.append)

    def _add_reasoning(self, text: str) -> None:
        self.is_reasoning = True
        text = unmarked(text)
        text = text.lstrip() if self._space is None else self._space + text
        if text:
            words = text.rstrip()
            self._reasoning.append(words)
            self._space = text[len(words) :]
