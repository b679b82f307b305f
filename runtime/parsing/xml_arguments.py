"""Reading Qwen's `<parameter=key>` elements. Their values have no quotes, so the tool's schema gives the types."""

import json
import re
from typing import Any

from .cursor import Cursor, Emit, Mismatch, Reading
from .literals import inside_string, parse_value
from .markers import END_OF_FUNCTION, END_OF_PARAMETER, FUNCTION, HERMES, MARKS, PARAMETER, unmarked
from .parameter_types import ParameterTypes, type_of
from .tools import Function, is_free_text, listed_strings

_KEY = re.compile(r"[^>\n]*")
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?", re.ASCII)  # as JSON writes one
_TAGS = (END_OF_PARAMETER, PARAMETER, END_OF_FUNCTION, FUNCTION)
_POSSIBLE_ENDS = (*_TAGS, *(f"\n{spelling}" for tag in _TAGS for spelling in (tag, MARKS[tag])))


def read_parameters(cursor: Cursor, emit: Emit, function: Function, follows_grammar: bool) -> Reading[None]:
    """Read a call's `<parameter=key>` elements and its `</function>`, and emit the arguments as a JSON object."""
    emit("{")
    given: set[str] = set()
    while (yield from cursor.expect(PARAMETER, END_OF_FUNCTION)) == PARAMETER:
        key = unmarked((yield from cursor.run(_KEY)))
        yield from cursor.expect(">")
        yield from cursor.take("\n")
        emit(f"{', ' if given else ''}{json.dumps(key)}: ")
        given.add(key)
        # A grammar takes an unclosed value for one that goes on, and so would not check the next.
        may_follow = set() if follows_grammar else function.properties.keys() - given
        schemas = function.alternatives(key)
        if all(is_free_text(schema) or listed_strings(schema) for schema in schemas):
            emit('"')
            yield from _read_text(cursor, lambda text: emit(inside_string(text)), function, may_follow)
            emit('"')
        else:
            pieces: list[str] = []
            yield from _read_text(cursor, pieces.append, function, may_follow)
            quotes_strings = follows_grammar and not any(map(is_free_text, schemas))
            types = ParameterTypes(function.parameters or {}, key)
            emit(json.dumps(_typed(unmarked("".join(pieces)), types, quotes_strings)))
    emit("}")


def _read_text(cursor: Cursor, emit: Emit, function: Function, may_follow: set[str]) -> Reading[None]:
    """Read and emit one parameter's value, and pass its closing tag.

    A model may leave that tag out before the end of the call, or before a parameter whose key is in `may_follow`.
    """
    while (yield from cursor.pass_until(emit, *_POSSIBLE_ENDS)):
        start = cursor.at
        starts_line = bool((yield from cursor.take("\n"))) or cursor.text[start - 1] == "\n"
        tag = yield from cursor.take(*_TAGS)
        if tag == END_OF_PARAMETER:
            return
        after_tag = cursor.at
        if tag == END_OF_FUNCTION:
            yield from cursor.skip_space()
            is_end = bool((yield from cursor.take(HERMES.closer)))
        else:
            key = yield from cursor.run(_KEY)
            is_end = tag == PARAMETER and key in may_follow
            if not is_end and (starts_line or (tag == PARAMETER and key in function.properties)):
                raise Mismatch  # there is no telling whether it belongs to the value
        if is_end:
            cursor.at = start
            return
        cursor.at = after_tag
        emit(cursor.text[start:after_tag])
    raise Mismatch


def _typed(text: str, types: ParameterTypes, quotes_strings: bool) -> Any:
    """The value that `text` spells, if the parameter may have its type. Otherwise the text itself."""
    if text in types.listed_strings:
        return text
    try:
        value = parse_value(text)
    except Mismatch:
        return text
    kind = type_of(value)
    if kind == "string":
        return value if quotes_strings or value in types.listed_strings else text
    if kind in ("integer", "number") and types.allows("string") and not _NUMBER.fullmatch(text.strip()):
        return text  # such as 007, or +44
    return value if types.allows(kind) else text
