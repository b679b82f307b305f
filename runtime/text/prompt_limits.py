"""How large a prompt may be. Each limit is checked before the work that it bounds."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ...errors import ContextError, ForedraftError
from .tokenizer import Tokenizer

Check = Callable[[], None]  # called now and then during long work. It raises if the result is no longer wanted

_LEAST_CHARACTERS = 1_000_000
_CHARACTERS_A_TOKEN = 32  # real text has about four
_LEAST_VALUES = 100_000
_DEEPEST = 100
_PIECE = 16_384  # characters that are tokenized at once to count them
_CONTAINERS = (dict, list, tuple, Mapping)
_REMEDY = "Shorten the prompt, or use a larger `--context`, which past the bundle's takes a new export."


def always_wanted() -> None:
    """A `Check` that never raises, for a caller who waits for the result."""


def levels(outermost: Any, most: int) -> Iterator[tuple[int, int]]:
    """Walk nested lists and dicts level by level, and yield the running counts of values and of string characters.

    The walk ends once there are more than `most` values, without reading them.
    """
    level = [outermost]
    values = 0
    characters = 0
    while level:
        values += sum(map(len, level))
        if values > most:
            yield values, characters
            return
        inside = []
        for container in level:
            for item in (*container, *container.values()) if isinstance(container, Mapping) else container:
                if isinstance(item, str):
                    characters += len(item)
                elif isinstance(item, _CONTAINERS):
                    inside.append(item)
        yield values, characters
        level = inside


@dataclass(frozen=True)
class PromptLimits:
    context: int
    bounds_tokens: bool = True  # False when tokens are only counted, so that they may exceed the context

    @property
    def characters(self) -> int:
        return max(_LEAST_CHARACTERS, _CHARACTERS_A_TOKEN * self.context)

    def check_characters(self, count: int) -> None:
        if count > self.characters:
            raise ContextError(
                f"The prompt has at least {count} characters, and the limit is {self.characters} for the context of "
                f"{self.context} tokens. {_REMEDY}",
                context=self.context,
            )

    def check_chat(self, chat: Any, counts_characters: bool = True) -> None:
        """Refuse a chat that has too many characters, values or levels. `chat` is all that a template is given."""
        most = max(_LEAST_VALUES, self.context)
        for depth, (values, characters) in enumerate(levels(chat, most)):
            if counts_characters:
                self.check_characters(characters)
            if values > most:
                raise ForedraftError(
                    f"The messages and tools hold at least {values} values, and the limit is {most}. Send fewer, or "
                    "give a large result as a string."
                )
            if depth > _DEEPEST:
                raise ForedraftError(
                    f"The messages or tools are nested too deeply: the limit is {_DEEPEST} levels. Flatten them."
                )

    def check_tokens(self, text: str, tokenizer: Tokenizer, check: Check) -> None:
        """Refuses a text that is far beyond the context without tokenizing it whole."""
        self.check_characters(len(text))
        if len(text) <= max(_PIECE, self.context) or not self.bounds_tokens:
            return
        count = 0
        for start in range(0, len(text), _PIECE):
            check()
            count += len(tokenizer.encode(text[start : start + _PIECE], add_special_tokens=False))
            if count > 2 * self.context:  # a cut adds a few tokens at most
                read = min(start + _PIECE, len(text))
                raise self.too_long(count * len(text) // read, "about ")

    def check_ids(self, count: int) -> None:
        """Refuses a list of ids that is far beyond the context."""
        if count > (2 * self.context if self.bounds_tokens else self.characters):
            raise self.too_long(count)

    def too_long(self, count: int, roughly: str = "", remedy: str = _REMEDY) -> ContextError:
        return ContextError(
            f"The prompt has {roughly}{count} tokens, and the context of {self.context} must hold it and at least one "
            f"new token. {remedy}",
            count,
            self.context,
        )


ANY_CONTEXT = PromptLimits(1 << 20)  # for tools that cut a long prompt, or leave it out
