"""Converting Anthropic's content blocks to chat messages."""

import base64
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal

from msgspec import Struct

from ...errors import ApiError
from ..body import unsupported_type
from ..messages import Message, joined
from ..reply import Json

_SIGNED = "foredraft:"  # starts a signature that holds its block's thinking
# Claude Code's first system block labels the client. It may change with each request, and would end all reuse.
_LABEL = "x-anthropic-billing-header:"
_WITHOUT_TEXT = ("redacted_thinking", "tool_addition", "tool_removal")


class _Source(Struct):
    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""
    content: "Content" = ""


class Block(Struct):
    """A content block of a request. This one struct has the fields of all the block types that the server reads."""

    type: str
    text: str = ""
    source: _Source | str | None = None
    title: str | None = None
    context: str | None = None
    thinking: str = ""
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] = {}
    tool_use_id: str | None = None
    content: "str | list[Block] | dict[str, Any] | None" = None
    is_error: bool | None = None
    tool_name: str = ""
    tool: Json = {}


Content = str | list[Block]


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: Content


def signature_holding(thinking: str) -> str:
    """Return a thinking block's signature with `thinking` encoded in it, in base64 and not encrypted.

    A client that did not ask to see the thinking still sends the signature back, so the next prompt can include it.
    """
    return _SIGNED + base64.b64encode(thinking.encode()).decode()


def as_messages(system: Content, turns: Sequence[Turn]) -> list[Message]:
    instructions = _content([block for block in _blocks(system) if not block.text.startswith(_LABEL)])
    messages: list[Message] = [{"role": "system", "content": instructions}] if instructions else []
    for turn in turns:
        blocks = _blocks(turn.content)
        if turn.role == "assistant":
            messages.append(_answer(blocks))
            continue
        results = [_result(block) for block in blocks if block.type == "tool_result"]
        content = _content([block for block in blocks if block.type != "tool_result"])
        is_needless = not content and (results or turn.role == "system")
        messages += [*results, *([] if is_needless else [{"role": turn.role, "content": content}])]
    if not messages:
        raise ApiError(400, "messages has no content. Give a message from the user.", "messages")
    return messages


def _answer(blocks: Sequence[Block]) -> Message:
    said = [block for block in blocks if block.type not in ("thinking", "tool_use")]
    answer: Message = {"role": "assistant", "content": _content(said, between="")}
    if reasoning := "\n\n".join(_thinking(block) for block in blocks if block.type == "thinking"):
        answer["reasoning_content"] = reasoning
    calls = [
        {"id": block.id, "type": "function", "function": {"name": block.name, "arguments": block.input}}
        for block in blocks
        if block.type == "tool_use"
    ]
    return answer | {"tool_calls": calls} if calls else answer


def _thinking(block: Block) -> str:
    if not block.thinking and block.signature and block.signature.startswith(_SIGNED):
        with suppress(ValueError):
            return base64.b64decode(block.signature.removeprefix(_SIGNED)).decode()
    return block.thinking


def _result(block: Block) -> Message:
    content = joined("Error: " if block.is_error else "", _content(_blocks(block.content)))
    return {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}


def _blocks(content: Content | Json | None) -> list[Block]:
    if isinstance(content, dict):
        raise ApiError(400, "A block's content must be a text or a list of blocks.", "messages")
    return content if isinstance(content, list) else [Block("text", content or "")]


def _content(blocks: Sequence[Block], between: str = "\n\n") -> str | list[Json]:
    """Convert blocks to a chat message's content, with `between` inserted between consecutive texts."""
    parts: list[str | list[Json]] = []
    for part in filter(None, _parts(blocks)):
        if parts and isinstance(part, str) and isinstance(parts[-1], str):
            parts.append(between)
        parts.append(part)
    return joined(*parts)


def _parts(blocks: Sequence[Block]) -> Iterator[str | list[Json]]:
    for block in blocks:
        source = block.source
        if block.type == "text":
            yield block.text
        elif block.type == "image" and isinstance(source, _Source):
            url = f"data:{source.media_type};base64,{source.data}" if source.type == "base64" else source.url
            yield [{"type": "image_url", "image_url": {"url": url}}]
        elif block.type == "document" and isinstance(source, _Source):
            if source.type not in ("text", "content"):
                raise ApiError(400, "A PDF or a stored file is not read. Send the document's text.", "messages")
            yield from (block.title or "", block.context or "", source.data, *_parts(_blocks(source.content)))
        elif block.type == "search_result" and isinstance(source, str):
            yield from (block.title or "", source, *_parts(_blocks(block.content)))
        elif block.type == "tool_reference":
            yield f"The tool {block.tool_name} can now be called."
        elif block.type not in _WITHOUT_TEXT:
            remedy = "Send text, images and text documents, each with its source, thinking, calls and their results."
            raise unsupported_type("In this place, a block", block.type, remedy, "messages")
