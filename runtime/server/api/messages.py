"""OpenAI's messages as chat templates expect them."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ...text.chat_template import is_image_part, is_text_part
from ..errors import ApiError
from . import custom_tools

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")


def normalized(messages: Sequence[Message]) -> list[Message]:
    """Validate OpenAI's messages, and return copies in the form that chat templates expect.

    The role `developer` becomes `system`, and tool-call arguments become objects. An assistant's message always has
    content, and a tool's result gets the name of the tool that was called.
    """
    found = [_normalized(message) for message in messages]
    names: dict[str, str] = {}
    for message in found:
        names |= {str(call.get("id")): call["function"]["name"] for call in message.get("tool_calls", ())}
        if message["role"] == "tool" and (name := names.get(str(message.get("tool_call_id")))):
            message.setdefault("name", name)
    return found


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    if has_only_text(content):
        return "".join(part["text"] for part in content)
    raise ApiError(400, "A message's content must be text, or a list of text parts.", "messages")


def joined(*contents: Any) -> str | list[Any]:
    """Concatenate message contents. The result is a string, or a list of parts if any content has an image."""
    parts = [part for each in contents for part in (each if isinstance(each, list) else [_text_part(each)])]
    return parts if any(map(is_image_part, parts)) else text_of({"content": parts})


def _text_part(text: object) -> dict[str, object]:
    return {"type": "text", "text": text or ""}


def _normalized(message: Message) -> Message:
    message = {key: value for key, value in message.items() if value is not None}
    role = message.get("role")
    if role not in _ROLES:
        raise ApiError(400, "A message's role must be system, developer, user, assistant or tool.", "messages")
    content = message.get("content")
    if isinstance(content, list) and any(is_image_part(part) and part["type"] != "image_url" for part in content):
        expected = '{"type": "image_url", "image_url": {"url": "data:image/jpeg;base64,..."}}'
        raise ApiError(400, f"The server reads no file. Send an image as {expected}.", "messages")
    if role == "developer":
        message["role"] = "system"
    if role == "assistant" and isinstance(content, list):
        message["content"] = [_text_part(part.get("refusal")) if _is_refusal(part) else part for part in content]
    if role == "assistant" and (refusal := message.pop("refusal", None)) and not content:
        message["content"] = refusal
    if role in ("assistant", "tool"):
        message.setdefault("content", "")
    if role == "tool" and message["content"] and has_only_text(message["content"]):
        message["content"] = text_of(message)
    if calls := message.pop("tool_calls", None):
        calls = [*map(_as_function_call, calls)] if isinstance(calls, list) else [None]
        if not all(map(_is_call, calls)):
            expected = '{"function": {"name": "f", "arguments": "{}"}}'
            raise ApiError(400, f"Each of a message's tool_calls must be like {expected}.", "messages")
        message["tool_calls"] = [call | {"function": _with_arguments(call["function"])} for call in calls]
    return message


def has_only_text(content: object) -> bool:
    return isinstance(content, list) and all(map(is_text_part, content))


def _is_refusal(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "refusal"


def _as_function_call(call: Any) -> Any:
    if not (isinstance(call, dict) and isinstance(custom := call.get("custom"), dict)):
        return call
    function = {"name": custom.get("name"), "arguments": custom_tools.arguments_for(custom.get("input"))}
    return {"id": call.get("id"), "type": "function", "function": function}


def _is_call(call: object) -> bool:
    function = call.get("function") if isinstance(call, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _with_arguments(function: dict[str, Any]) -> dict[str, Any]:
    """Return a tool call's name and arguments, with the arguments parsed into an object.

    Arguments that are not a JSON object, such as those of a streamed call that was cut short, are kept as they are
    under the key `arguments`.
    """
    given = arguments = function.get("arguments") or {}
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            parsed = json.loads(given)
            json.dumps(parsed, ensure_ascii=False).encode()  # an escape may stand for half a character
            arguments = parsed
    return {"name": function["name"], "arguments": arguments if isinstance(arguments, dict) else {"arguments": given}}
