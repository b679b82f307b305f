"""Turning each kind of prompt into checked token ids."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import ForedraftError
from ..options import Options
from .chat_template import ChatTemplate, Message, is_text_part
from .tokenizer import Tokenizer

Prompt = str | Sequence[Message] | Sequence[int]

_TOOL_ROLES = ("tool", "tool_results", "ipython", "function")
_EMPTY = "The prompt is empty: it has 0 tokens, and at least 1 is needed. Give some text, messages or ids."


@dataclass(frozen=True)
class EncodedPrompt:
    ids: list[int]
    is_chat: bool  # the output is then a message of its own, not a continuation of the prompt's text


def encode_prompt(
    prompt: object, options: Options, tokenizer: Tokenizer, template: ChatTemplate, vocabulary: int
) -> EncodedPrompt:
    if isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt):
        messages = [_checked_message(index, item) for index, item in enumerate(prompt)]
        text = template.render(messages, options.tools, options.template_variables)
        ids = tokenizer.encode(text, add_special_tokens=False)  # the template writes them
        return EncodedPrompt(checked_ids(ids, vocabulary), is_chat=True)
    if options.tools or options.template_variables:
        raise ForedraftError(
            "tools and template_variables go to the chat template, which a raw prompt doesn't use. Give the "
            "prompt as a list of messages, or leave them out."
        )
    if isinstance(prompt, str):
        prompt = tokenizer.encode(prompt, add_special_tokens=True) if prompt else []
    elif not isinstance(prompt, list | tuple | range | np.ndarray):
        raise ForedraftError(
            f"The prompt is {reprlib.repr(prompt)}: expected a string, a list of chat messages or a list of token ids."
        )
    return EncodedPrompt(checked_ids(prompt, vocabulary), is_chat=False)


def checked_ids(ids: object, vocabulary: int) -> list[int]:
    if isinstance(ids, np.ndarray):
        ids = ids.tolist()
    if not isinstance(ids, list | tuple | range):
        raise ForedraftError(f"Expected a list of token ids, and found {reprlib.repr(ids)}.")
    if not ids:
        raise ForedraftError(_EMPTY)
    for index, token in enumerate(ids):
        if isinstance(token, bool) or not isinstance(token, int | np.integer):
            raise ForedraftError(
                f"Item {index} of the prompt is {reprlib.repr(token)}: expected a whole number as a token id. "
                "Give one prompt a call, and text as a string."
            )
        if not 0 <= token < vocabulary:
            raise ForedraftError(
                f"Token id {token} at position {index} is outside the model's vocabulary of {vocabulary} (ids 0 "
                f"to {vocabulary - 1}). Use this model's own tokenizer."
            )
    return [int(token) for token in ids]


def _checked_message(index: int, message: object) -> dict[str, Any]:
    if isinstance(message, Mapping) and isinstance(message.get("role"), str):
        content = message.get("content")
        parts = content if isinstance(content, list) else []
        if message["role"] in _TOOL_ROLES and content is not None and not any(map(_is_other_part, parts)):
            return dict(message)  # a result may be any JSON
        if not all(map(is_text_part, parts)):
            raise ForedraftError(
                f"Message {index} has content {reprlib.repr(content)}, and only text is supported. Give a string."
            )
        if isinstance(content, str | list) or (content is None and message.get("tool_calls")):
            return dict(message)
    raise ForedraftError(
        f"Message {index} is {reprlib.repr(message)}: expected a dict such as {{'role': 'user', 'content': 'Hello'}}."
    )


def _is_other_part(part: object) -> bool:
    return isinstance(part, Mapping) and str(part.get("type")).startswith(("image", "audio", "input_audio", "video"))
