"""Transcripts: prompts and answers as the text by which an anonymous client's next turn is recognized (see `Turn`).

A prompt's transcript has all that its tokens were made from. An answer's transcript is the text with which the prompt's
transcript goes on, in a later prompt that repeats this answer.
"""

import hashlib
from collections.abc import Sequence

import msgspec

from ...parsing.events import Event, without_broken
from ...parsing.reasoning import ReasoningSplitter
from ...text.chat_template import is_image_part
from .framing import Conversation
from .messages import Message, has_only_text, normalized, text_of


def of_prompt(prompt: str | Sequence[int]) -> str:
    return f"text\n{prompt}" if isinstance(prompt, str) else f"ids\n{of_ids(prompt)}"


def of_ids(ids: Sequence[int]) -> str:
    return "".join(f"{token}," for token in ids)


def of_conversation(conversation: Conversation) -> str:
    lines = [
        "chat\n",
        _line([conversation.functions, conversation.variables, conversation.effort, conversation.shown_schema]),
    ]
    for message in normalized(conversation.messages):
        if has_only_text(message.get("content")):
            message["content"] = text_of(message)
        elif isinstance(message.get("content"), list):
            message["content"] = [_digest(part) if is_image_part(part) else part for part in message["content"]]
        if message["role"] == "assistant":
            lines.append(_gist(message))
        lines.append(_line(message))
    return "".join(lines)


def of_answer(events: Sequence[Event]) -> str:
    """Return an answer's transcript, given all the events that the client was sent for it."""
    content = ""
    functions: list[dict[str, str]] = []
    for kind, text in without_broken(events):
        if kind == "text":
            content += text
        elif kind == "name":
            functions.append({"name": text, "arguments": ""})
        elif kind == "arguments":
            functions[-1]["arguments"] += text
    calls = [{"function": function} for function in functions]
    return _gist(*normalized([{"role": "assistant", "content": content, "tool_calls": calls}]))


def _digest(image: object) -> dict[str, str]:
    """Return a hash that stands for an image part, since transcripts stay in memory and an image takes megabytes."""
    return {"type": "image_url", "sha256": hashlib.sha256(msgspec.json.encode(image, order="sorted")).hexdigest()}


def _gist(answer: Message) -> str:
    """Return a transcript line with only the parts of an answer that every client sends back unchanged.

    Clients may drop an answer's reasoning, trim its white space and renumber its calls.
    """
    _, text = ReasoningSplitter(None).push(str(answer["content"]), is_last=True)
    return _line(["".join(text.split()), [call["function"] for call in answer.get("tool_calls", ())]])


def _line(value: object) -> str:
    return msgspec.json.encode(value, order="sorted").decode() + "\n"
