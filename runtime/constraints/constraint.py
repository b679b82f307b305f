"""What a call's output is held to, and the grammar for that."""

import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...errors import OptionError, SchemaError
from ..options import Options
from ..parsing.markers import REASONING_FORMATS, ReasoningFormat
from ..parsing.tools import ToolUse
from .call_grammar import text_with_calls, tool_calls
from .lark import SPACE, Lark
from .schema_limits import LARGEST_SCHEMA, check_schema

_KINDS = ("json_schema", "regex", "choices")
_TOOLS = "The tools' schema"


class Constraint(NamedTuple):
    options: Options
    tools: ToolUse | None  # a call may stand in the answer's place, or must
    # The formats that the model may begin, if its reasoning is separated.
    reasoning: Sequence[ReasoningFormat] = REASONING_FORMATS

    @property
    def is_whole(self) -> bool:
        """Whether the whole answer is constrained. If not, only the calls of strict tools are held to their schemas."""
        return bool(_given(self.options) or (self.tools and self.tools.required))

    @classmethod
    def of(cls, options: Options, tools: ToolUse | None) -> "Constraint | None":
        """Return the constraint that a call's options and tools ask for, or None if the output is free.

        Raises `ForedraftError` if the constraint is too large, or if the options give more than one.
        """
        given = _given(options)
        if len(given) > 1:
            raise OptionError(given[0], f"{' and '.join(given)} can't be used together. Give one of them.")
        constraint = cls(options, tools)
        if not (constraint.is_whole or (tools and tools.strict_functions)):
            return None
        if options.json_schema is not None:
            check_schema(options.json_schema, "json_schema")
        elif given and (size := len(json.dumps(options.regex or options.choices))) > LARGEST_SCHEMA:
            raise SchemaError(f"{given[0]} has {size} bytes, and the limit is {LARGEST_SCHEMA}. Shorten it.")
        if tools:
            enforced = tools.functions if constraint.is_whole else tools.strict_functions
            check_schema({"anyOf": [function.parameters for function in enforced]}, _TOOLS)
        return constraint

    @property
    def name(self) -> str:
        """What error messages call this constraint."""
        if self.tools and (self.tools.required or not self.is_whole):
            return _TOOLS
        (answer,) = _given(self.options)
        return f"{_TOOLS} or {answer}" if self.tools else answer

    def with_json_calls(self) -> "Constraint":
        """Return this constraint with calls in JSON between the model's own markers, for a much smaller grammar."""
        assert self.tools
        formats = [each._replace(syntax="json") for each in self.tools.formats]
        return self._replace(tools=self.tools._replace(formats=formats))

    def write(self, lark: Lark, opened: ReasoningFormat | None, escape: Callable[[str], str]) -> str:
        """Write the constraint's rules into `lark`, and return the start rule.

        Reasoning is left unconstrained, if the prompt has `opened` it or the caller asked to have it separated.
        `escape` makes a regular expression fit between slashes.
        """
        answers = [(tool_calls if self.is_whole else text_with_calls)(lark, self.tools)] if self.tools else []
        if self.is_whole and not (self.tools and self.tools.required):
            answers.append(self._answer(lark, escape))
        answer = lark.either(answers)
        space = SPACE if self.is_whole else ""  # free text takes any
        if opened:
            return f"{lark.until(opened.closer)} {space} {answer}"
        if not self.reasoning or (self.is_whole and not self.options.separate_reasoning):
            return answer
        reasoning = lark.either(f"{lark.marker(each.opener)} {lark.until(each.closer)}" for each in self.reasoning)
        return f"({reasoning} {space})? {answer}"

    def _answer(self, lark: Lark, escape: Callable[[str], str]) -> str:
        options = self.options
        if options.json_schema is not None:
            return lark.json(options.json_schema)
        if options.regex is not None:
            return lark.pattern(escape(options.regex))
        return lark.one_of(options.choices or ())


def _given(options: Options) -> list[str]:
    return [kind for kind in _KINDS if getattr(options, kind) is not None]
