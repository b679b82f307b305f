"""Keeping a chat's content as text, so that a prompt has only the control tokens that its template wrote.

The template is rendered a second time, with the punctuation of control tokens disguised throughout the content. No
joining, trimming or replacing can then make one from the content, so those that remain are the template's.
"""

import json
import re
import secrets
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from typing import Any, cast

from ...engines.bundle.manifest import TextSettings
from ...errors import ForedraftError
from .chat_template import Chat, ChatTemplate, Message
from .tokenizer import AliasedTokenizer, Tokenizer

_FIRST_DISGUISE = 0x12000  # cuneiform and onwards: rare, printable, and with no case
_PUNCTUATION = re.compile(r"""[^\w\s"'\\]""")  # JSON and `repr` would escape the last three
_PROBES = ("first question", "first answer", "second question")


class ControlTokens:
    """The tokenizer's special tokens, and those of its other added tokens that the template writes.

    Some of the latter, such as `<think>`, the model writes as part of its text. So an assistant's message keeps them.
    """

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, settings: TextSettings) -> None:
        self._tokenizer = tokenizer
        added = {text: token for token, text in tokenizer.added_tokens().items() if text.strip()}
        framing = {*tokenizer.special_tokens(), *settings.end_tokens, *_between_turns(tokenizer, template)}
        named = settings.control_tokens
        if named is None:
            named = tuple(text for text in added if template.spells(text))
        self._ids = {text: token for text, token in added.items() if token in framing or text in named}
        self._control = frozenset(self._ids.values())
        self._spelling = _any_of(self._ids)
        self._marks = sorted(set(_PUNCTUATION.findall("".join(self._ids))))
        self._words = [text for text in self._ids if not _PUNCTUATION.search(text)]

        # What is left undisguised. The template must still find strings such as "/think" in the content.
        sought = [text for text in template.sought if not self._helps_to_spell(text)]
        self._kept = _any_of(sought)
        self._kept_in_answers = _any_of([*sought, *(text for text in self._ids if self._ids[text] not in framing)])
        secret = secrets.token_hex(16)
        self._aliases = {token: f"<{secret}{token}>" for token in self._control}

    def only_the_templates(self, chat: Chat, text: str, ids: list[int], render: Callable[[Chat], str]) -> list[int]:
        """`text` and `ids` are the chat's, as it stands. Returns those ids, unless content made a control token."""
        originals = sorted({*self._marks, *(word[0] for word in self._words)})
        disguises = dict(zip(originals, _unused_characters(text, len(originals)), strict=True))
        disguised_chat = self._disguised_chat(chat, disguises)
        disguised = text if disguised_chat is chat else render(disguised_chat)
        written = [self._ids[spelling] for spelling in self._spelling.findall(disguised)]
        if written == [token for token in ids if token in self._control]:
            return ids

        aliased = self._spelling.sub(lambda found: self._aliases[self._ids[found[0]]], disguised)
        for original, disguise in disguises.items():
            aliased = aliased.replace(disguise, original)
            aliased = aliased.replace(_in_ascii(disguise), _in_ascii(original))
        return self._aliased_tokenizer.encode(aliased)

    @cached_property
    def _aliased_tokenizer(self) -> AliasedTokenizer:
        return AliasedTokenizer(self._tokenizer, self._aliases)

    def _disguised_chat(self, chat: Chat, disguises: Mapping[str, str]) -> Chat:
        """The same object if there is nothing to disguise."""
        table = {ord(mark): disguises[mark] for mark in self._marks}
        changed = False

        def disguise(text: str, kept: re.Pattern[str] = self._kept) -> str:
            nonlocal changed
            pieces = kept.split(text)
            for index in range(0, len(pieces), 2):
                pieces[index] = pieces[index].translate(table)
                for word in self._words:
                    pieces[index] = pieces[index].replace(word, disguises[word[0]] + word[1:])
            disguised = "".join(pieces)
            changed = changed or disguised != text
            return disguised

        def disguise_message(message: Message) -> Message:
            fields = _with_strings(message, disguise)
            if message["role"] == "assistant" and "content" in message:
                fields["content"] = _with_strings(message["content"], partial(disguise, kept=self._kept_in_answers))
            return cast(Message, fields)

        # A variable such as `bos_token` is there to name a token.
        tokens = {name: value for name, value in chat.variables.items() if name.endswith("_token")}
        messages = [disguise_message(message) for message in chat.messages]
        result = Chat(messages, _with_strings(chat.tools, disguise), _with_strings(chat.variables, disguise) | tokens)
        return result if changed else chat

    def _helps_to_spell(self, text: str) -> bool:
        """Whether `text` can overlap a control token."""
        spellings = "\0".join(["", *self._ids, ""])
        starts = (f"\0{text[at:]}" for at in range(len(text)))
        ends = (f"{text[: at + 1]}\0" for at in range(len(text)))
        return bool(self._spelling.search(text)) or any(part in spellings for part in (text, *starts, *ends))


def _between_turns(tokenizer: Tokenizer, template: ChatTemplate) -> list[int]:
    """Some tokenizers, such as DeepSeek's, don't call their turn markers special."""
    roles = ("user", "assistant", "user")
    messages = [{"role": role, "content": text} for role, text in zip(roles, _PROBES, strict=True)]
    try:
        between = template.render(Chat(messages)).partition(_PROBES[0])[2].partition(_PROBES[-1])[0]
        return tokenizer.encode(between, add_special_tokens=False)
    except ForedraftError:
        return []


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Its one group matches the longest of them."""
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _unused_characters(text: str, count: int) -> list[str]:
    used = set(text) if text and not text.isascii() else set()
    found: list[str] = []
    for character in map(chr, range(_FIRST_DISGUISE, sys.maxunicode)):
        if len(found) == count:
            return found
        is_caseless_letter = character.isalpha() and character.upper() == character.lower()
        if is_caseless_letter and character not in used and _in_ascii(character) not in text:
            found.append(character)
    raise ForedraftError("The prompt holds nearly every rare character that there is. Leave some out.")


def _in_ascii(character: str) -> str:
    """As `tojson(ensure_ascii=True)` writes it."""
    return json.dumps(character)[1:-1]


def _with_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy in which every string is changed, keys too."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_with_strings(key, change): _with_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_strings(item, change) for item in value]
    if isinstance(value, tuple):
        return tuple(_with_strings(item, change) for item in value)
    return value
