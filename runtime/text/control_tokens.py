"""Keeping a chat's content as text, so that a prompt has only the control tokens that its template wrote.

The template is rendered a second time, with the punctuation of control tokens disguised throughout the content. No
joining, trimming or replacing can then make one from the content, so those that remain are the template's. If the
template acts otherwise for that, only the spellings themselves are disguised.
"""

import json
import re
import secrets
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from typing import Any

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
        self._beginnings = {text[:end] for text in self._ids for end in range(1, len(text))}
        self._longest = max(map(len, self._ids), default=0)

        # What is left undisguised. The template must still find strings such as "/think" in the content.
        sought = [text for text in template.sought if not self._helps_to_spell(text)]
        self._kept = _any_of(sought)
        self._kept_in_answers = _any_of([*sought, *(text for text in self._ids if self._ids[text] not in framing)])
        secret = secrets.token_hex(16)
        self._aliases = {token: f"<{secret}{token}>" for token in self._control}

    def only_the_templates(self, chat: Chat, text: str, ids: list[int], render: Callable[[Chat], str]) -> list[int]:
        """`text` and `ids` are the chat's, as it stands. Returns those ids, unless content made a control token."""
        originals = sorted({*self._marks, *(spelling[0] for spelling in self._ids)})
        disguises = dict(zip(originals, _unused_characters(text, len(originals)), strict=True))
        for marks in (self._marks, []):
            disguised_chat = self._disguised_chat(chat, disguises, marks)
            disguised = text if disguised_chat is chat else render(disguised_chat)
            written = [self._ids[spelling] for spelling in self._spelling.findall(disguised)]
            if written == [token for token in ids if token in self._control]:
                return ids
            if _undisguised(disguised, disguises) == text:
                break
        aliased = self._spelling.sub(lambda found: self._aliases[self._ids[found[0]]], disguised)
        return self._aliased_tokenizer.encode(_undisguised(aliased, disguises))

    @cached_property
    def _aliased_tokenizer(self) -> AliasedTokenizer:
        return AliasedTokenizer(self._tokenizer, self._aliases)

    def _disguised_chat(self, chat: Chat, disguises: Mapping[str, str], marks: Iterable[str]) -> Chat:
        """With these marks disguised, and the first character of each spelling. The same object if there is none."""
        table = {ord(mark): disguises[mark] for mark in marks}
        changed = False

        def disguise_piece(piece: str, is_content: bool) -> str:
            piece = self._spelling.sub(lambda found: disguises[found[0][0]] + found[0][1:], piece.translate(table))
            end = len(piece.rstrip())
            for at in range(max(end - self._longest, 0), end) if is_content else ():
                if piece[at:end] in self._beginnings:  # which whatever follows could complete
                    piece = piece[:at] + disguises[piece[at]] + piece[at + 1 :]
            return piece

        def disguise(text: str, kept: re.Pattern[str] = self._kept, is_content: bool = False) -> str:
            nonlocal changed
            pieces = kept.split(text)
            pieces[::2] = [disguise_piece(piece, is_content) for piece in pieces[::2]]
            disguised = "".join(pieces)
            changed = changed or disguised != text
            return disguised

        def disguise_message(message: Message) -> Message:
            kept = self._kept_in_answers if message["role"] == "assistant" else self._kept
            in_content = partial(disguise, kept=kept, is_content=True)
            return {
                name: _with_strings(value, in_content if name == "content" else disguise)
                for name, value in message.items()
            }

        # A variable such as `bos_token` is there to name a token.
        tokens = {name: value for name, value in chat.variables.items() if name.endswith("_token")}
        messages = [disguise_message(message) for message in chat.messages]
        result = Chat(messages, _with_strings(chat.tools, disguise), _with_strings(chat.variables, disguise) | tokens)
        return result if changed else chat

    def _helps_to_spell(self, text: str) -> bool:
        """Whether `text` can supply the start or the end of a control token."""
        spellings = "\0".join(["", *self._ids, ""])
        starts = (f"\0{text[at:]}" for at in range(len(text)))
        ends = (f"{text[: at + 1]}\0" for at in range(len(text)))
        return bool(self._spelling.search(text)) or any(part in spellings for part in (*starts, *ends))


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


def _undisguised(text: str, disguises: Mapping[str, str]) -> str:
    for original, disguise in disguises.items():
        text = text.replace(disguise, original).replace(_in_ascii(disguise), _in_ascii(original))
    return text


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
