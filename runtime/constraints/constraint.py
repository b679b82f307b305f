"""What a call's output is held to, and the grammar for that."""

import json
from collections.abc import Callable
from typing import NamedTuple

from ...errors import OptionError, SchemaError
from ..options import Options
from ..parsing.markers import REASONING_FORMATS, ReasoningFormat
from ..parsing.tools import ToolUse
from .call_grammar import tool_calls
from .lark import SPACE, Lark
from .schema_limits import LARGEST_SCHEMA, check_schema

_KINDS = ("json_schema", "regex", "choices")
_TOOLS = "The tools' schema"


class Constraint(NamedTuple):
    options: Options
    tools: ToolUse | None  # a call may stand in the answer's place, or must

    @staticmethod
    def applies(options: Options, tools: ToolUse | None) -> bool:
        return bool(_given(options) or (tools and tools.required))

    @classmethod
    def of(cls, options: Options, tools: ToolUse | None) -> "Constraint | None":
        """None if the output is free. Raises ForedraftError for one that is too large."""
        given = _given(options)
        if len(given) > 1:
            raise OptionError(given[0], f"{' and '.join(given)} can't be used together. Give one of them.")
        if not cls.applies(options, tools):
            return None
        if options.json_schema is not None:
            check_schema(options.json_schema, "json_schema")
        elif given and (size := len(json.dumps(options.regex or options.choices))) > LARGEST_SCHEMA:
            raise SchemaError(f"{given[0]} has {size} bytes, and the limit is {LARGEST_SCHEMA}. Shorten it.")
        if tools:
            check_schema({"anyOf": [function.parameters for function in tools.functions]}, _TOOLS)
        return cls(options, tools)

    @property
    def name(self) -> str:
        """For errors."""
        if self.tools and self.tools.required:
            return _TOOLS
        (answer,) = _given(self.options)
        return f"{_TOOLS} or {answer}" if self.tools else answer

    def with_json_calls(self) -> "Constraint":
        """With calls in JSON between the model's own markers, which takes a much smaller grammar."""
        assert self.tools
        formats = [each._replace(syntax="json") for each in self.tools.formats]
        return self._replace(tools=self.tools._replace(formats=formats))

    def write(self, lark: Lark, opened: ReasoningFormat | None, escape: Callable[[str], str]) -> str:
        """The start rule. It leaves reasoning free: what the prompt has `opened`, or what is asked for apart.

        `escape` makes a regular expression fit between slashes.
        """
        answers = [tool_calls(lark, self.tools)] if self.tools else []
        if not (self.tools and self.tools.required):
            answers.append(self._answer(lark, escape))
        answer = lark.either(answers)
        if opened:
            return f"{lark.until(opened.closer)} {SPACE} {answer}"
        if not self.options.separate_reasoning:
            return answer
        reasoning = lark.either(f"{lark.marker(each.opener)} {lark.until(each.closer)}" for each in REASONING_FORMATS)
        return f"({reasoning} {SPACE})? {answer}"

    def _answer(self, lark: Lark, escape: Callable[[str], str]) -> str:
        options = self.options
        if options.json_schema is not None:
            return lark.json(options.json_schema)
        if options.regex is not None:
            return lark.pattern(escape(options.regex))
        return lark.one_of(options.choices or ())


def _given(options: Options) -> list[str]:
    return [kind for kind in _KINDS if getattr(options, kind) is not None]
