"""Ways to restate calls and results, for a chat template that would refuse them or leave them out."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...parsing.markers import CallFormat
from ...text.chat_template import as_token
from .messages import Message, joined, text_of

# The format is the one in which the model writes calls.
Rewrite = Callable[[Sequence[Message], CallFormat], Iterator[Message]]

# Given only the result, a small model makes the same call again.
_BEFORE_RESULT = "The tool returned: "
_AFTER_RESULT = "\nNow answer me in plain words, unless you need another tool."
_SHORT_ID = re.compile(r"[a-zA-Z0-9]{9}")


def short_ids(messages: Sequence[Message], form: CallFormat) -> Iterator[Message]:
    """Replace call ids with ids of nine letters and digits, the only kind that Mistral's templates take."""

    def short(given: object) -> str:
        return str(given) if _SHORT_ID.fullmatch(str(given)) else hashlib.sha256(ascii(given).encode()).hexdigest()[:9]

    for message in messages:
        if message["role"] == "tool":
            yield message | {"tool_call_id": short(message.get("tool_call_id"))}
        else:
            yield _with_calls(message, lambda call: call | {"id": short(call.get("id"))})


def arguments_as_text(messages: Sequence[Message], form: CallFormat) -> Iterator[Message]:
    def as_text(call: Message) -> Message:
        return call | {"function": call["function"] | {"arguments": _as_json(call["function"]["arguments"])}}

    return (_with_calls(message, as_text) for message in messages)


def text_before_calls(messages: Sequence[Message], form: CallFormat) -> Iterator[Message]:
    """Move the text beside tool calls into a message of its own, before the calls.

    Gemma 4's template would otherwise put that text after the results, and end the turn there.
    """
    for message in messages:
        if message.get("tool_calls") and message["content"]:
            yield {key: value for key, value in message.items() if key != "tool_calls"}
            yield {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}
        else:
            yield message


def no_text_beside_calls(messages: Sequence[Message], form: CallFormat) -> Iterator[Message]:
    return (message | {"content": ""} if message.get("tool_calls") else message for message in messages)


def one_call_a_turn(messages: Sequence[Message], form: CallFormat) -> Iterator[Message]:
    """Split a message with several tool calls into one message for each, followed by that call's result.

    Llama's templates take only one call in a message.
    """
    for turn in _turns(messages):
        first, *results = turn
        calls = first.get("tool_calls", ())
        if len(calls) < 2:
            yield from turn
            continue
        by_call: dict[str, list[Message]] = {}
        for result in results:
            by_call.setdefault(str(result.get("tool_call_id")), []).append(result)
        for index, call in enumerate(calls):
            yield ({"role": "assistant", "content": ""} if index else first) | {"tool_calls": [call]}
            yield from by_call.pop(str(call.get("id")), ())
        for unclaimed in by_call.values():
            yield from unclaimed


def calls_in_content(messages: Sequence[Message], form: CallFormat) -> Iterator[Message]:
    """Write tool calls into their message's content, in the format in which the model writes them.

    SmolLM3's, Granite 3's and LFM2's templates render nothing of a message but its content.
    """
    for message in messages:
        if calls := message.get("tool_calls"):
            written = [_written(call["function"], form) for call in calls]
            bodies = [f"[{', '.join(written)}]"] if form.listed else written
            framed = (form.padding.join([as_token(form.opener), body, as_token(form.closer)]) for body in bodies)
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            yield rest | {"content": text_of(message) + form.padding.join(framed)}
        else:
            yield message


def results_from_user(messages: Sequence[Message], form: CallFormat) -> Iterator[Message]:
    for message in messages:
        if message["role"] == "tool":
            yield {"role": "user", "content": joined(_BEFORE_RESULT, message["content"], _AFTER_RESULT)}
        else:
            yield message


# In the order in which they are applied, and preferred.
IN_PLAIN_WORDS: tuple[Rewrite, ...] = (calls_in_content, results_from_user)
REWRITES: tuple[Rewrite, ...] = (
    short_ids,
    arguments_as_text,
    text_before_calls,
    one_call_a_turn,
    no_text_beside_calls,
    *IN_PLAIN_WORDS,
)


def _turns(messages: Sequence[Message]) -> list[list[Message]]:
    """Group messages into turns: each is a message that is not a tool's result, and the results that follow it."""
    turns: list[list[Message]] = []
    for message in messages:
        if message["role"] == "tool" and turns:
            turns[-1].append(message)
        else:
            turns.append([message])
    return turns


def _with_calls(message: Message, change: Callable[[Message], Message]) -> Message:
    return message | {"tool_calls": [*map(change, message["tool_calls"])]} if "tool_calls" in message else message


def _written(function: Message, form: CallFormat) -> str:
    if form.syntax != "python" or isinstance(function["arguments"], str):
        return _as_json(function)
    arguments = (f"{key}={_as_json(value)}" for key, value in function["arguments"].items())
    return f"{function['name']}({', '.join(arguments)})"


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
