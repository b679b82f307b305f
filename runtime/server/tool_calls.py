"""Tool calls: telling a model of its tools, and finding the calls in what it writes."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from .protocol import ApiError, ChatBody, Function, Tool

_OPEN = "<tool_call>"
_CLOSE = "</tool_call>"
_BETWEEN_CALLS = re.compile(rf"(?:[\s;,]|{_OPEN}|{_CLOSE})*")
_INSTRUCTIONS = (
    "You have these tools:\n{tools}\nTo use one, answer with nothing but "
    f'{_OPEN}{{{{"name": ..., "arguments": {{{{...}}}}}}}}{_CLOSE}'
)
# Given only the result, a small model makes the same call again.
_RESULT = "The tool returned: {result}\nNow answer me in plain words, unless you need another tool."

_Message = dict[str, Any]


class Call(msgspec.Struct):
    name: str
    arguments: str  # JSON


def frame(body: ChatBody, template_reads_tools: bool) -> tuple[list[_Message], dict[str, Any]]:
    """The prompt, and the options that tools add to it."""
    messages = [_as_templates_expect(message) for message in body.messages]
    tools = offered(body)
    described = [
        {"type": "function", "function": {k: v for k, v in msgspec.structs.asdict(tool).items() if v is not None}}
        for tool in tools
    ]
    options: dict[str, Any] = {}
    if body.tool_choice == "required" or isinstance(body.tool_choice, Tool):
        options["json_schema"] = _call_schema(tools)
    if template_reads_tools:
        return messages, options | {"tools": described or None}
    messages = [_in_plain_words(message) for message in messages]
    if described:
        text = _INSTRUCTIONS.format(tools="\n".join(json.dumps(tool, ensure_ascii=False) for tool in described))
        opening = _text_of(messages.pop(0)) + "\n\n" if messages[0].get("role") == "system" else ""
        messages.insert(0, {"role": "system", "content": opening + text})
    return messages, options


def offered(body: ChatBody) -> list[Function]:
    """The functions that the answer may call."""
    choice = body.tool_choice
    functions = [tool.function for tool in body.tools or ()]
    if isinstance(choice, Tool):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions and choice not in (None, "none", "auto"):
        raise ApiError(400, "tool_choice asks for a tool that is not in `tools`. Add it there.", "tool_choice")
    return [] if choice == "none" else functions


class CallFinder:
    """Passes text through, and holds back what may be calls: all after an opening tag, or an answer that is JSON.

    Bare JSON is how Llama writes a call, and what is left of a tag that is a special token.
    """

    def __init__(self, functions: Sequence[Function]) -> None:
        self._names = {function.name for function in functions}
        self._held = ""
        self._passed_any = False

    def push(self, text: str) -> str:
        text = self._held + text
        if not self._names:
            safe = len(text)
        elif not self._passed_any and text.lstrip()[:1] in ("", "{", "["):
            safe = 0
        elif (safe := text.find(_OPEN)) < 0:
            safe = len(text) - next(n for n in range(len(_OPEN), -1, -1) if text.endswith(_OPEN[:n]))
        if self._names:
            safe = len(text[:safe].rstrip())
        self._held = text[safe:]
        self._passed_any = self._passed_any or safe > 0
        return text[:safe]

    def finish(self) -> tuple[str, list[Call]]:
        """What was held: as calls if it is nothing but calls of known tools, and else as text."""
        found: list[Any] = []
        try:
            at = _skip(self._held, 0)
            while at < len(self._held):
                value, end = json.JSONDecoder().raw_decode(self._held, at)
                found += value if isinstance(value, list) else [value]
                at = _skip(self._held, end)
            calls = [self._call(value) for value in found]
        except (ValueError, RecursionError):
            calls = []
        return ("" if calls else self._held), calls

    def _call(self, value: object) -> Call:
        if not isinstance(value, dict) or not isinstance(name := value.get("name"), str) or name not in self._names:
            raise ValueError("no call")
        arguments = value.get("arguments", value.get("parameters", {}))
        if not isinstance(arguments := json.loads(arguments) if isinstance(arguments, str) else arguments, dict):
            raise ValueError("no arguments")
        return Call(name, json.dumps(arguments, allow_nan=False))


def _skip(text: str, at: int) -> int:
    between = _BETWEEN_CALLS.match(text, at)
    return between.end() if between else at


def _call_schema(functions: Sequence[Function]) -> dict[str, Any]:
    """Each function's parameters get an `$id`, so that their own references still find their own `$defs`."""

    def call(index: int, function: Function) -> dict[str, Any]:
        parameters = function.parameters or {"additionalProperties": False}
        arguments = {"type": "object", **parameters, "$id": f"urn:tool:{index}"}
        fields = {"name": {"const": function.name}, "arguments": arguments}
        return {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}

    return {"anyOf": [call(index, function) for index, function in enumerate(functions)]}


def _as_templates_expect(message: _Message) -> _Message:
    """OpenAI's `developer` is their `system`, and its arguments are JSON where theirs are objects."""
    message = {key: value for key, value in message.items() if value is not None or key == "content"}
    if message.get("role") not in ("system", "developer", "user", "assistant", "tool"):
        raise ApiError(400, "A message's role must be system, developer, user, assistant or tool.", "messages")
    if message["role"] == "developer":
        message["role"] = "system"
    try:
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = [call | {"function": _with_arguments(call["function"])} for call in calls]
    except (TypeError, KeyError, ValueError, RecursionError):
        expected = '{"function": {"name": "f", "arguments": "{}"}}'
        raise ApiError(400, f"Each of a message's tool_calls must be like {expected}.", "messages") from None
    return message


def _with_arguments(function: Mapping[str, Any]) -> dict[str, Any]:
    given = function["arguments"] or {}
    return {"name": function["name"], "arguments": json.loads(given) if isinstance(given, str) else given}


def _in_plain_words(message: _Message) -> _Message:
    """For a template that knows nothing of tools."""
    if message["role"] == "tool":
        return {"role": "user", "content": _RESULT.format(result=_text_of(message))}
    if calls := message.get("tool_calls"):
        written = (f"{_OPEN}{json.dumps(call['function'], ensure_ascii=False)}{_CLOSE}" for call in calls)
        return {"role": message["role"], "content": _text_of(message) + "".join(written)}
    return message


def _text_of(message: _Message) -> str:
    content = message.get("content") or ""
    try:
        return content if isinstance(content, str) else "".join(part["text"] for part in content)
    except (TypeError, KeyError):
        raise ApiError(400, "A message's content must be text, or a list of text parts.", "messages") from None
