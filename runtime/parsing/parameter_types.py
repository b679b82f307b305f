"""The types that a tool's schema allows a parameter, however the schema says so."""

import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from .tools import Schema

Types = frozenset[str] | None  # None where the schema says nothing

_DEEPEST = 50  # of references and combinations
_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_ALL = frozenset({*_NAMES.values(), "null"})
_OF_STRINGS = frozenset({"pattern", "minLength", "maxLength", "format"})
_PLAIN_PREFIX = re.compile(r"\^([\w-]*)(\.\*)?")


def type_of(value: object) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else _NAMES.get(type(value), "null")


class ParameterTypes:
    def __init__(self, parameters: Schema, name: str) -> None:
        self.listed_strings: set[str] = set()  # in any of its `enum` or `const`
        self._root = parameters
        self._name = name
        self._found: dict[tuple[int, object], Types] = {}
        self._allowed = self._combined(parameters, self._of_property, 0)

    def allows(self, kind: str) -> bool:
        return self._allowed is None or kind in self._allowed

    def _combined(self, schema: object, own: Callable[[Schema, int], Types], depth: int) -> Types:
        """Return the types that `schema` allows, following its `$ref`, `allOf`, `anyOf` and `oneOf`.

        `own` gives the types that a single schema allows by its other keywords.
        """
        if not isinstance(schema, dict) or depth > _DEEPEST:
            return None
        key = id(schema), own
        if key not in self._found:
            self._found[key] = None  # for a reference to itself
            parts = [self._referred(schema.get("$ref")), *_list(schema.get("allOf"))]
            limits = [own(schema, depth), *(self._combined(part, own, depth + 1) for part in parts)]
            for keyword in ("anyOf", "oneOf"):
                branches = [self._combined(part, own, depth + 1) for part in _list(schema.get(keyword))]
                if said := [each for each in branches if each is not None]:
                    limits.append(frozenset().union(*said))
            said = [each for each in limits if each is not None]
            self._found[key] = _ALL.intersection(*said) if said else None
        return self._found[key]

    def _of_property(self, schema: Schema, depth: int) -> Types:
        declared = _dict(schema.get("properties")).get(self._name)
        for pattern, described in _dict(schema.get("patternProperties")).items():
            # A client's pattern could take any time to match, so only a plain prefix is read.
            if declared is None and (plain := _PLAIN_PREFIX.fullmatch(pattern)) and self._name.startswith(plain[1]):
                declared = described
        return self._combined(
            schema.get("additionalProperties") if declared is None else declared, self._of_value, depth
        )

    def _of_value(self, schema: Schema, depth: int) -> Types:
        found = _named(schema["type"]) if "type" in schema else _ALL
        if "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else _list(schema["enum"])
            self.listed_strings.update(value for value in values if isinstance(value, str))
            found &= frozenset(map(type_of, values))
        elif "type" not in schema and schema.keys() & _OF_STRINGS and not schema.keys() & {"anyOf", "oneOf", "allOf"}:
            found = frozenset({"string"})
        if _dict(schema.get("not")).keys() == {"type"}:
            found -= _named(schema["not"]["type"])
        return found | {"null"} if schema.get("nullable") is True else found

    def _referred(self, reference: object) -> object:
        """Return the schema that a `$ref` names by a JSON pointer within the tool's own schema, or None."""
        if not (isinstance(reference, str) and reference.startswith("#/")):
            return None
        found: Any = self._root
        for step in unquote(reference[2:]).split("/"):
            by_name = (
                {str(index): item for index, item in enumerate(found)} if isinstance(found, list) else _dict(found)
            )
            found = by_name.get(step.replace("~1", "/").replace("~0", "~"))
        return found


def _named(types: object) -> frozenset[str]:
    names = frozenset(str(name).lower() for name in (types if isinstance(types, list) else [types]))
    return names | {"integer"} if "number" in names else names


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
