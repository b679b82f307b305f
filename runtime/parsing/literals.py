"""Reading a value as JSON, Python or Gemma writes it, and emitting it as JSON while it arrives."""

import json
import re
from contextlib import suppress
from typing import Any

from .cursor import Cursor, Emit, Mismatch, Reading
from .markers import CALL_FORMATS, MARKS, unmarked

_DEEPEST = 64
_RAW_QUOTES = tuple(each.quote for each in CALL_FORMATS if each.quote)  # nothing is escaped between these
_QUOTES = ('"', "'", '"""', "'''", *_RAW_QUOTES)
_BRACKETS = {"[": "]", "(": ")"}
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_ESCAPES = dict(zip("bfnrt\"'\\/", "\b\f\n\r\t\"'\\/", strict=True)) | {"\n": ""}
_HEX_DIGITS = {letter: re.compile(f"[0-9a-fA-F]{{0,{count}}}") for letter, count in (("x", 2), ("u", 4), ("U", 8))}
_ATOM = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(f"""[^\\s:=,(){{}}\\[\\]"'{"".join(MARKS.values())}]*""")


def read_value(cursor: Cursor, emit: Emit, depth: int = 0) -> Reading[None]:
    if depth > _DEEPEST:
        raise Mismatch
    yield from cursor.skip_space()
    opener = yield from cursor.take("{", *_BRACKETS, *_QUOTES)
    if opener == "{":
        yield from read_members(cursor, emit, ":", "}", depth)
    elif opener in _BRACKETS:
        yield from _read_items(cursor, emit, _BRACKETS[opener], depth)
    elif opener:
        yield from _read_string(cursor, emit, opener)
    else:
        emit(_atom((yield from cursor.run(_ATOM))))


def read_whole_value(cursor: Cursor) -> Reading[Any]:
    """Returns it, as `json.loads` would."""
    pieces: list[str] = []
    yield from read_value(cursor, pieces.append)
    return json.loads("".join(pieces))


def parse_value(text: str) -> Any:
    """Raises Mismatch unless `text` is one value."""
    cursor = Cursor()
    found = []

    def read() -> Reading[None]:
        found.append((yield from read_whole_value(cursor)))

    cursor.feed(read(), text.strip(), is_last=True)
    if cursor.at < len(cursor.text):
        raise Mismatch
    return found[0]


def read_members(cursor: Cursor, emit: Emit, assignment: str, closer: str, depth: int = 0) -> Reading[None]:
    """The rest of an object, or of a list of keyword arguments, after its opening bracket."""
    emit("{")
    separator = ""
    while (yield from has_more(cursor, closer, is_first=not separator)):
        key = yield from _read_key(cursor)
        yield from cursor.expect(assignment)
        emit(f"{separator}{key}: ")
        yield from read_value(cursor, emit, depth + 1)
        separator = ", "
    emit("}")


def has_more(cursor: Cursor, closer: str, is_first: bool) -> Reading[bool]:
    """Passes the comma before the next item, or else `closer`."""
    if not is_first and (yield from cursor.expect(",", closer)) == closer:
        return False
    yield from cursor.skip_space()
    return not (yield from cursor.take(closer))


def inside_string(text: str) -> str:
    """As it is written between JSON's quotes."""
    return json.dumps(unmarked(text))[1:-1]


def _read_items(cursor: Cursor, emit: Emit, closer: str, depth: int) -> Reading[None]:
    emit("[")
    separator = ""
    while (yield from has_more(cursor, closer, is_first=not separator)):
        emit(separator)
        yield from read_value(cursor, emit, depth + 1)
        separator = ", "
    emit("]")


def _read_key(cursor: Cursor) -> Reading[str]:
    """Returns it as JSON."""
    if quote := (yield from cursor.take(*_QUOTES)):
        pieces: list[str] = []
        yield from _read_string(cursor, pieces.append, quote)
        return "".join(pieces)
    if key := (yield from cursor.run(_BARE_KEY)):
        return json.dumps(key)
    raise Mismatch


def _read_string(cursor: Cursor, emit: Emit, quote: str) -> Reading[None]:
    stops = (quote,) if quote in _RAW_QUOTES else (quote, "\\")
    emit('"')
    while (yield from cursor.pass_until(lambda text: emit(inside_string(text)), *stops)):
        if (yield from cursor.take(*stops)) != quote:
            emit(json.dumps((yield from _read_escape(cursor)))[1:-1])
        elif quote in _RAW_QUOTES or (yield from _ends_value(cursor)):
            emit('"')
            return
        else:  # LFM2.5's template shows its model quotes that are not escaped
            emit(inside_string(quote))
    raise Mismatch


def _ends_value(cursor: Cursor) -> Reading[bool]:
    """True if what comes next can follow a value or a key. It passes nothing."""
    start = cursor.at
    yield from cursor.skip_space()
    following = yield from cursor.peek()
    cursor.at = start
    return following in ",:=)]}"


def _read_escape(cursor: Cursor) -> Reading[str]:
    """What follows a backslash. As in Python, an unknown escape keeps the backslash."""
    letter = yield from cursor.take(*_ESCAPES, *_HEX_DIGITS)
    if letter not in _HEX_DIGITS:
        return _ESCAPES.get(letter, "\\")
    written = "\\" + letter + (yield from cursor.run(_HEX_DIGITS[letter]))
    try:
        return written.encode().decode("unicode_escape")
    except UnicodeDecodeError:
        return written


def _atom(text: str) -> str:
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    for number in (int, float):
        with suppress(ValueError):
            return json.dumps(number(text), allow_nan=False)
    raise Mismatch
