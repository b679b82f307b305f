"""Writing a grammar in llguidance's Lark syntax. Each method returns an expression, to be used in others."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from .schema_limits import is_plain

# With free white space, a small model may write nothing else until it runs out of tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_STRICT = {"lenient": False, "coerce_one_of": False}  # whatever the schema's own `x-guidance` says
_PLAIN_GRAMMAR = 5000  # characters

SPACE = r"/[ \n]{1,4}/?"
ANY_TEXT = r"/(?s:.*)/"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class TooLarge(Exception):
    """A grammar has passed the size that it was allowed."""


class Lark:
    def __init__(self, marker_tokens: Mapping[str, int], most_characters: int | None = None) -> None:
        """`marker_tokens` are the ids of those markers that llguidance never matches as text."""
        self._marker_tokens = marker_tokens
        self._most_characters = most_characters
        self._rules: dict[tuple[str, str], str] = {}  # (attributes, body) -> name
        self._schemas: dict[str, str] = {}  # JSON -> name
        self._size = 0
        self._has_costly_part = False

    @property
    def is_plain(self) -> bool:
        """Whether the grammar so far is sure to be cheap to compile."""
        return not self._has_costly_part and self._size <= _PLAIN_GRAMMAR

    def definition(self, start: str) -> str:
        """The whole grammar, as llguidance takes it."""
        rules = [f"{name}{attributes}: {body}" for (attributes, body), name in self._rules.items()]
        lark = "\n".join([f"start: {start}", *rules])
        schemas = [f'{{"name": "{name}", "json_schema": {schema}}}' for schema, name in self._schemas.items()]
        grammars = ", ".join([json.dumps({"lark_grammar": lark}), *schemas])
        return f'{{"grammars": [{grammars}]}}'

    def rule(self, body: str, attributes: str = "") -> str:
        self._grow(len(body))
        return self._rules.setdefault((attributes, body), f"rule_{len(self._rules)}")

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(options))

    def json(self, schema: Mapping[str, Any]) -> str:
        own = schema.get("x-guidance")
        settings = (own if isinstance(own, dict) else {}) | _LAYOUT | _STRICT
        self._has_costly_part |= not is_plain(json.dumps(schema))
        text = json.dumps({**schema, "x-guidance": settings})
        self._grow(len(text))
        return "@" + self._schemas.setdefault(text, f"schema_{len(self._schemas)}")

    def pattern(self, escaped: str) -> str:
        """Return an expression for a caller's regex, whose slashes and line breaks must already be escaped."""
        self._has_costly_part = True
        return self.rule(f"/{escaped}/")

    def one_of(self, texts: Iterable[str]) -> str:
        return self.either(map(literal, texts))

    def marker(self, text: str) -> str:
        """Return an expression that matches a marker, as its special token or spelled out.

        It is spelled a character at a time: the lexer never backtracks, so a whole `[THINK]` would rule out `[T`.
        """
        spelled = " ".join(map(literal, text))
        if text not in self._marker_tokens:
            return spelled
        return self.either([f"<[{self._marker_tokens[text]}]>", spelled])

    def until(self, marker: str) -> str:
        """Return an expression that matches any text up to and including the first `marker`."""
        escaped = "".join(f"\\x{{{ord(character):x}}}" for character in marker)
        spelled = self.rule(f"/(?s:.*){escaped}/", "[lazy]")
        if marker not in self._marker_tokens:
            return spelled
        return self.either([f"{ANY_TEXT} <[{self._marker_tokens[marker]}]>", spelled])

    def _grow(self, characters: int) -> None:
        self._size += characters
        if self._most_characters and self._size > self._most_characters:
            raise TooLarge
