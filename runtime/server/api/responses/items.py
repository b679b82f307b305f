"""Converting the input items of the Responses API to chat messages."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct

from ...errors import ApiError
from .. import custom_tools
from ..body import invalid, unsupported_type
from ..messages import Message, joined
from ..reply import Json
from .toolbox import SEARCH, Toolbox

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: str | None = None


class Item(Struct):
    """An input item of a request. This one struct has the fields of all the item types that the server reads."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[_Part] | None = None
    summary: list[_Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str = ""
    output: str | list[_Part] | None = None
    tools: list[Json] = []  # tools that this item adds to the request's


def read_items(given: Sequence[Json]) -> list[Item]:
    try:
        return msgspec.convert(given, list[Item])
    except msgspec.ValidationError as error:
        raise invalid(error, "$.input") from None


def as_messages(instructions: str | None, items: Sequence[Item], toolbox: Toolbox) -> list[Message]:
    messages: list[Message] = [{"role": "system", "content": instructions}] if instructions else []
    for item in items:
        if item.type == "message" and item.role == "user":
            messages.append({"role": "user", "content": _with_images(item.content)})
        elif item.type == "message" and item.role:
            _add_message(messages, item.role, _text_of(item.content))
        elif item.type == "reasoning":
            if reasoning := _text_of(item.content or item.summary):
                messages.append({"role": "assistant", "content": "", "reasoning_content": reasoning})
        elif item.type in ("function_call", "custom_tool_call") and item.name:
            arguments = item.arguments if item.type == "function_call" else custom_tools.arguments_for(item.input)
            _add_call(messages, item.call_id, toolbox.function_name(item.name, item.namespace), arguments)
        elif item.type == "tool_search_call":
            _add_call(messages, item.call_id, SEARCH, item.arguments)
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _with_images(item.output)})
        elif item.type == "tool_search_output":
            names = ", ".join(function.name for function in Toolbox(item.tools).functions) or "none"
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": f"Tools found: {names}"})
        elif item.type in ("message", "function_call", "custom_tool_call"):
            raise ApiError(400, "In input, a message needs its role, and a call its name.", "input")
        elif item.type != "additional_tools":
            raise unsupported_type("An item", item.type, "Send messages, reasoning, calls and their output.", "input")
    if not messages:
        raise ApiError(400, "input is empty. Give a text, or a list of messages.", "input")
    return messages


def _add_message(messages: list[Message], role: str, text: str) -> None:
    """Append a message's text to `messages`, merging it into the last message where the two belong together.

    The items of one answer make one message, and so do all the instructions at the start.
    """
    last: Message = messages[-1] if messages else {"role": None}
    role = "system" if role == "developer" else role
    if role == last["role"] == "assistant" and (last.get("tool_calls") or not last["content"]):
        last["content"] += text
    elif role == last["role"] == "system" and len(messages) == 1:
        last["content"] += f"\n\n{text}"
    else:
        messages.append({"role": role, "content": text})


def _add_call(messages: list[Message], call_id: str | None, name: str, arguments: object) -> None:
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    messages[-1].setdefault("tool_calls", []).append(call)


def _with_images(content: str | list[_Part] | None) -> str | list[Json]:
    """Convert an item's content, which may include images, to a chat message's content."""

    def in_chat(part: _Part) -> str | list[Json]:
        if part.type != "input_image":
            return _text_of([part])
        if part.image_url is None:
            message = "An image by its file_id is not supported. Send it as a `data:` URL in image_url."
            raise ApiError(400, message, "input")
        return [{"type": "image_url", "image_url": {"url": part.image_url, "detail": part.detail}}]

    return joined(*map(in_chat, content)) if isinstance(content, list) else content or ""


def _text_of(content: str | list[_Part] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    for part in content:
        if part.type not in _TEXT_PARTS:
            raise unsupported_type("A part", part.type, "Send text, and images from the user or a tool.", "input")
    return "".join(part.text or part.refusal or "" for part in content)
