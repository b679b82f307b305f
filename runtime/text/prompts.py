"""Turning each kind of prompt into checked token ids."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeGuard

import numpy as np

from ...engines.bundle.manifest import TextSettings
from ...errors import ForedraftError
from ..options import Options
from .chat_template import IMAGE_PART, Chat, ChatTemplate, Message, is_image_part, is_text_part
from .control_tokens import ControlTokens
from .prompt_limits import Check, PromptLimits, always_wanted, levels
from .tokenizer import Tokenizer

Prompt = str | Sequence[Message] | Sequence[int]

LONG_PROMPT = 16_000  # characters or ids. A shorter one is encoded within milliseconds

_MANY_VALUES = 1000  # in a chat, which take about as long
_TOOL_ROLES = ("tool", "tool_results", "ipython", "function")
_EMPTY = "The prompt is empty: it has 0 tokens, and at least 1 is needed. Give some text, messages or ids."


@dataclass(frozen=True)
class EncodedPrompt:
    ids: list[int]
    starts_message: bool = False  # the output is then a text of its own, and doesn't continue the prompt's
    continued: str | None = None  # the content of the last message, if that is left open


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, settings: TextSettings, vocabulary: int) -> None:
        """Before a chat is given to this encoder, each of its images must have been replaced by `IMAGE_PART`."""
        self._tokenizer = tokenizer
        self._template = template
        self._settings = settings
        self._vocabulary = vocabulary

    def encode(
        self, prompt: object, options: Options, limits: PromptLimits, check: Check = always_wanted
    ) -> EncodedPrompt:
        """Encode a raw text, a chat or a list of ids as checked token ids.

        A prompt that is far beyond the context is refused early. One that is only a little beyond it is returned.
        """
        if is_chat(prompt, limits):
            ids = checked_ids(self._encode_chat(prompt, options, limits, check), self._vocabulary)
            if options.continue_final_message:
                return EncodedPrompt(ids, continued=_text_of(prompt[-1]))
            return EncodedPrompt(ids, starts_message=True)
        if options.tools or options.template_variables or options.continue_final_message:
            raise ForedraftError(
                "tools, template_variables and continue_final_message go to the chat template, which a raw prompt "
                "doesn't use. Give the prompt as a list of messages, or leave them out."
            )
        if isinstance(prompt, str):
            limits.check_tokens(prompt, self._tokenizer, check)
            prompt = self._tokenizer.encode(prompt, add_special_tokens=True) if prompt else []
        elif not isinstance(prompt, list | tuple | range | np.ndarray):
            raise ForedraftError(
                f"The prompt is {reprlib.repr(prompt)}: expected a string, a list of chat messages or a list of "
                "token ids."
            )
        else:
            limits.check_ids(count_ids(prompt))
        return EncodedPrompt(checked_ids(prompt, self._vocabulary))

    def _encode_chat(self, prompt: Sequence[Any], options: Options, limits: PromptLimits, check: Check) -> list[int]:
        def watch(length: int) -> None:
            limits.check_characters(length)
            check()

        chat = Chat(prompt, options.tools, options.template_variables or {})
        limits.check_chat(chat)
        chat = chat._replace(messages=[_checked_message(index, item) for index, item in enumerate(prompt)])
        render = self._template.render_open if options.continue_final_message else self._template.render
        render = partial(render, watch=watch)
        text = render(chat)
        limits.check_tokens(text, self._tokenizer, check)
        ids = self._tokenizer.encode(text, add_special_tokens=False)  # the template writes them
        if options.allow_special_tokens or self._settings.splits_special_tokens:
            return ids
        return self._control_tokens.only_the_templates(chat, text, ids, render)

    @cached_property
    def _control_tokens(self) -> ControlTokens:
        return ControlTokens(self._tokenizer, self._template, self._settings)


def is_chat(prompt: object, limits: PromptLimits) -> TypeGuard[Sequence[Any]]:
    return isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt[: limits.context])


def has_images(prompt: object) -> bool:
    messages = prompt if isinstance(prompt, list | tuple) else ()
    contents = (message.get("content") for message in messages if isinstance(message, Mapping))
    return any(any(map(is_image_part, content)) for content in contents if isinstance(content, list))


def is_long(prompt: object, options: object) -> bool:
    """Whether a prompt and its options will take more than milliseconds to encode. This check is always quick."""
    sizes = levels((prompt, options), _MANY_VALUES)
    return any(values > _MANY_VALUES or characters > LONG_PROMPT for values, characters in sizes) or has_images(prompt)


def count_ids(ids: object) -> int:
    """Count token ids without reading them. Returns 0 if `ids` is not a list, tuple, range or array."""
    if isinstance(ids, np.ndarray):
        return ids.size
    return len(ids) if isinstance(ids, list | tuple | range) else 0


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
        if not all(is_text_part(part) or part is IMAGE_PART for part in parts):
            raise ForedraftError(
                f"Message {index} has content {reprlib.repr(content)}, and only text and images are supported. Give a "
                "string, or parts of the types text, image_url and image."
            )
        if isinstance(content, str | list) or (content is None and message.get("tool_calls")):
            return dict(message)
    raise ForedraftError(
        f"Message {index} is {reprlib.repr(message)}: expected a dict such as {{'role': 'user', 'content': 'Hello'}}."
    )


def _text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content if is_text_part(part))


def _is_other_part(part: object) -> bool:
    return isinstance(part, Mapping) and str(part.get("type")).startswith(("image", "audio", "input_audio", "video"))
