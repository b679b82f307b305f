"""A tool's parameters for a chat template that reads each one's `type`, and knows no `$ref` or `anyOf`."""

from typing import Any

from .tools import DEFINITIONS, Function, Schema

_MOST_SCHEMAS = 2000  # that are written out for one tool. References to references multiply
_DEEPEST = 8
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def with_plain_types(function: Function) -> Schema | None:
    """Return a function's parameter schema with references and alternatives written out as plain `type` fields.

    Where a value may have several types, its `type` names them all, as in `string|integer`.
    """
    return function.parameters and _Writer(function).written(function.parameters, 0)


class _Writer:
    def __init__(self, function: Function) -> None:
        self._function = function
        self._left = _MOST_SCHEMAS

    def written(self, schema: Any, depth: int) -> Schema:
        found = self._alternatives(schema, set())
        kinds = [each for each in found if each.get("type") != "null"] or found
        plain: Schema = {}
        for each in reversed(kinds):
            plain |= each
        if names := dict.fromkeys(filter(None, map(_type_of, kinds))):
            plain["type"] = "|".join(names)
        values = [_values_of(each) for each in kinds]
        plain.pop("enum", None)
        if all(values):
            plain["enum"] = [value for own in values for value in own]
        if len(kinds) < len(found):
            plain["nullable"] = True

        properties, items = plain.get("properties"), plain.get("items")
        goes_on = depth < _DEEPEST and self._left > 0
        if isinstance(properties, dict):
            plain["properties"] = {name: self.written(each, depth + 1) for name, each in properties.items() if goes_on}
        if isinstance(items, dict):
            plain["items"] = self.written(items, depth + 1) if goes_on else {}
        return {keyword: value for keyword, value in plain.items() if keyword not in (*DEFINITIONS, "const")}

    def _alternatives(self, schema: Any, within: set[int]) -> list[Schema]:
        """Expand a schema's `$ref`, combination or list of types into a flat list of alternatives.

        Each alternative also has the keywords that stood beside the one that was expanded.
        """
        self._left -= 1
        if not isinstance(schema, dict) or id(schema) in within:
            return [{}]
        inner: object = None
        keyword = next((each for each in ("$ref", "anyOf", "oneOf", "allOf") if each in schema), "type")
        if keyword == "$ref":
            inner = [self._function.defined(schema["$ref"])]
        elif keyword != "type":
            inner = schema[keyword]
        elif isinstance(schema.get("type"), list):
            inner = [{"type": kind} for kind in schema["type"]]
        if not (isinstance(inner, list) and inner) or (within and self._left <= 0):
            return [schema]
        beside = {name: value for name, value in schema.items() if name != keyword}
        return [found | beside for each in inner for found in self._alternatives(each, within | {id(schema)})]


def _values_of(schema: Schema) -> list[Any]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def _type_of(schema: Schema) -> str | None:
    if isinstance(kind := schema.get("type"), str):
        return kind
    if values := _values_of(schema):
        return _TYPES.get(type(values[0]))
    return "object" if "properties" in schema else None
