"""Reading Qwen's `<parameter=key>` elements. Their values have no quotes, so the tool's schema gives the types."""

import json
import re
from collections.abc import Sequence
from typing import Any

from .cursor import Cursor, Emit, Mismatch, Reading
from .literals import inside_string, parse_value
from .markers import END_OF_FUNCTION, END_OF_PARAMETER, MARKS, PARAMETER, unmarked
from .tools import Function, Schema, is_free_text, listed_strings

_KEY = re.compile(r"[^>\n]*")
_ENDS = (f"\n{END_OF_PARAMETER}", f"\n{MARKS[END_OF_PARAMETER]}", END_OF_PARAMETER)
_TYPES = {
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("integer", "number"),
    str: ("string",),
    list: ("array",),
    dict: ("object",),
    type(None): ("null",),
}


def read_parameters(cursor: Cursor, emit: Emit, function: Function) -> Reading[None]:
    """Emits them as a JSON object, and passes the end of the function."""
    emit("{")
    separator = ""
    while (yield from cursor.expect(PARAMETER, END_OF_FUNCTION)) == PARAMETER:
        key = unmarked((yield from cursor.run(_KEY)))
        yield from cursor.expect(">")
        yield from cursor.take("\n")
        emit(f"{separator}{json.dumps(key)}: ")
        separator = ", "
        schemas = function.alternatives(key)
        if all(is_free_text(schema) or listed_strings(schema) for schema in schemas):
            emit('"')
            yield from _read_text(cursor, lambda text: emit(inside_string(text)))
            emit('"')
        else:
            pieces: list[str] = []
            yield from _read_text(cursor, pieces.append)
            emit(json.dumps(_typed(unmarked("".join(pieces)), schemas)))
    emit("}")


def _read_text(cursor: Cursor, emit: Emit) -> Reading[None]:
    yield from cursor.pass_until(emit, *_ENDS)
    yield from cursor.take("\n")
    yield from cursor.expect(END_OF_PARAMETER)


def _typed(text: str, schemas: Sequence[Schema]) -> Any:
    """The value that `text` spells, if the parameter may have its type. Otherwise the text itself."""
    if any(text in listed_strings(schema) for schema in schemas):
        return text
    try:
        value = parse_value(text)
    except Mismatch:
        return text
    if isinstance(value, str) and any(map(is_free_text, schemas)):
        return text
    fits = any("type" not in schema or schema["type"] in _TYPES[type(value)] for schema in schemas)
    return value if fits else text
