"""The grammar of tool calls whose arguments meet their schemas, in the formats that a model knows."""

import json
import re
from collections.abc import Sequence
from itertools import product

from ..parsing.markers import (
    ARGUMENTS,
    BARE_JSON,
    END_OF_FUNCTION,
    END_OF_PARAMETER,
    FUNCTION,
    PARAMETER,
    CallFormat,
)
from ..parsing.tools import ANNOTATIONS, DEFINITIONS, Function, Schema, ToolUse, is_free_text, listed_strings
from .lark import ANY_TEXT, SPACE, Lark, literal

_OF_PLAIN_OBJECTS = ANNOTATIONS | {"type", "properties", "required", "additionalProperties", *DEFINITIONS}
_ARGUMENT_KEYS = ("arguments", "parameters")  # Llama writes the second
_PLAIN_KEY = re.compile(r"[\w.$-]+")
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_PYTHON_STRING = r"""/"([^"\\\n]|\\.)*"/ | /'([^'\\\n]|\\.)*'/"""
_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")
_PYTHON_CONSTANTS = {"boolean": ("True", "False"), "null": ("None",)}


def tool_calls(lark: Lark, tools: ToolUse) -> str:
    """Return the grammar of an answer that is nothing but tool calls, in the model's formats or in bare JSON.

    A required call comes alone, since a small model might otherwise never stop.
    """
    several = tools.parallel and not tools.required
    options = []
    for form in dict.fromkeys([*tools.formats, BARE_JSON]):
        opener = form.opener and f"{lark.marker(form.opener)} {SPACE}"
        framed = lark.rule(f"{opener} {_FormatGrammar(lark, form).after_opener(tools, several)}")
        options.append(f'{framed} (";"? {SPACE} {framed})*' if several and not form.listed else framed)
    return lark.either(options)


def text_with_calls(lark: Lark, tools: ToolUse) -> str:
    """Return the grammar of free text that may have tool calls in it.

    A call's marker must go on to a call, and so must JSON that starts with a strict tool's name.
    """
    tools = tools._replace(functions=[each if each.strict else _loosened(each) for each in tools.functions])
    options = [
        f"{lark.until(form.opener)} {SPACE} {_FormatGrammar(lark, form).after_opener(tools, tools.parallel)}"
        for form in tools.formats
        if form.opener
    ]
    key = lark.one_of(f', "{each}": ' for each in _ARGUMENT_KEYS)
    for function in tools.strict_functions:
        start = lark.until(f'{{"name": {literal(function.name)}')
        options.append(f'{start} {key} {lark.json(_arguments_schema(function))} "}}"')
    return f"{lark.either(options)}* {ANY_TEXT}"


class _FormatGrammar:
    def __init__(self, lark: Lark, form: CallFormat) -> None:
        self._lark = lark
        self._form = form

    def after_opener(self, tools: ToolUse, several: bool) -> str:
        """Return the grammar of what follows the opening marker: a call, any brackets, and the closing marker.

        With `several`, a format that lists its calls may have more than one.
        """
        lark = self._lark
        form = self._form
        if form.syntax == "json":
            keys = _ARGUMENT_KEYS if BARE_JSON in tools.formats else _ARGUMENT_KEYS[:1]
            body = lark.json(json_calls(tools.functions, keys))
        else:
            body = lark.either(map(self.call, tools.functions))
        if form.listed:
            more = f'("," " " {body})*' if several else ""
            body = f'"[" {body} {more} "]"'
        return f"{body} {SPACE} {lark.marker(form.closer)}" if form.closer else body

    def call(self, function: Function) -> str:
        """Return the grammar of one call of `function`, in a syntax other than JSON.

        Arguments that can't be checked one by one are written as a JSON object, which the parser reads in every syntax.
        """
        lark = self._lark
        syntax = self._form.syntax
        name = literal(function.name)
        if syntax == "mistral":
            return f"{name} {lark.marker(ARGUMENTS)} {lark.json(_arguments_schema(function))}"
        is_plain = _has_plain_parameters(function)
        whole = "" if is_plain else lark.json(_arguments_schema(function))
        if syntax == "xml":
            arguments = whole or self._parameters(function, "")
            return f'{lark.marker(FUNCTION)} {name} ">" "\\n" {arguments} {lark.marker(END_OF_FUNCTION)}'
        if syntax == "python":
            arguments = self._parameters(function, literal(", ")) if is_plain else f'"*" "*" {whole}'
            return f'{name} "(" {arguments} ")"'
        arguments = whole or f'"{{" {self._parameters(function, literal(","))} "}}"'
        return f"{literal('call:')} {name} {arguments}"

    def _parameters(self, function: Function, separator: str) -> str:
        """Return the grammar of a function's parameters, in the order in which the model is shown them.

        The rules are built from the last parameter to the first.
        """
        lark = self._lark
        keys = sorted(function.properties) if self._form.syntax == "gemma" else list(function.properties)
        required = set((function.parameters or {}).get("required", ()))
        as_first = as_later = '""'
        for key in reversed(keys):
            given = lark.rule(f"{self._parameter(function, key)} {as_later}")
            if key in required:
                as_first = given
                as_later = f"{separator} {given}"
            else:
                as_first = lark.either([given, as_first])
                as_later = lark.either([f"{separator} {given}", as_later])
        return as_first

    def _parameter(self, function: Function, key: str) -> str:
        lark = self._lark
        schemas = function.alternatives(key) or [{}]
        if self._form.syntax != "xml":
            assignment = "=" if self._form.syntax == "python" else ":"
            return f"{literal(key + assignment)} {lark.either(self._value(function, each) for each in schemas)}"
        start = f'{lark.marker(PARAMETER)} {literal(key)} ">" "\\n"'
        if any(is_free_text(each) or each.keys() <= ANNOTATIONS for each in schemas):
            return f'{start} {lark.until(END_OF_PARAMETER)} "\\n"'
        value = lark.either(self._value(function, each) for each in schemas)
        return f'{start} {value} "\\n" {lark.marker(END_OF_PARAMETER)} "\\n"'

    def _value(self, function: Function, schema: Schema) -> str:
        """Return the grammar of one value. Strings and constants follow the syntax's own way, and all else is JSON."""
        lark = self._lark
        syntax = self._form.syntax
        quote = lark.marker(self._form.quote)
        if is_free_text(schema):
            return _PYTHON_STRING if syntax == "python" else f"{quote} {lark.until(self._form.quote)}"
        if strings := listed_strings(schema):
            if syntax == "python":
                return lark.one_of(spell(text) for text in strings for spell in (repr, literal))
            return f"{quote} {lark.one_of(strings)} {quote}"
        constants: tuple[str, ...] = ()
        if syntax != "gemma" and schema.keys() - ANNOTATIONS == {"type"}:
            constants = _PYTHON_CONSTANTS.get(str(schema["type"]), ())
        if '"$ref"' in json.dumps(schema):
            schema = schema | {
                name: value for name, value in (function.parameters or {}).items() if name in DEFINITIONS
            }
        return " | ".join([lark.json(schema), *map(literal, constants)])


def _loosened(function: Function) -> Function:
    """Return `function` with only the names and plain types of its parameters.

    This serves tools that are not strict, whose own schemas may be impossible to enforce.
    """

    def plain(key: str) -> Schema:
        kinds = [each.get("type") for each in function.alternatives(key)]
        return {"type": kinds} if kinds and all(kind in _TYPES for kind in kinds) else {}

    properties = {key: plain(key) for key in function.properties}
    return Function(function.name, None, {"properties": properties, "additionalProperties": True})


def _has_plain_parameters(function: Function) -> bool:
    """Whether the function's schema is simple enough that each parameter can be checked by itself."""
    schema = function.parameters or {}
    required = schema.get("required", [])
    return (
        schema.keys() <= _OF_PLAIN_OBJECTS
        and isinstance(required, list)
        and all(isinstance(key, str) and key in function.properties for key in required)
        and all(_PLAIN_KEY.fullmatch(key) and value is not False for key, value in function.properties.items())
        and not (schema.get("additionalProperties") and not function.properties)
        and not _OTHER_REFERENCE.search(json.dumps(schema))
    )


def _arguments_schema(function: Function) -> Schema:
    return {"type": "object", **(function.parameters or {"additionalProperties": False})}


def json_calls(functions: Sequence[Function], keys: Sequence[str] = _ARGUMENT_KEYS[:1]) -> Schema:
    """Return the JSON schema of a call of any of `functions`, with its arguments under one of `keys`.

    The arguments' schema gets an `$id`, so that its own references still find its `$defs`.
    """
    calls: list[Schema] = []
    for function, key in product(functions, keys):
        arguments = _arguments_schema(function) | {"$id": f"urn:tool:{len(calls)}"}
        fields = {"name": {"const": function.name}, key: arguments}
        calls.append({"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False})
    return {"anyOf": calls}
