"""Compiling constraints for one tokenizer. The only module that loads llguidance."""

from collections.abc import Collection, Hashable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import SchemaError, importing
from ..parsing.markers import MARKERS, ReasoningFormat
from ..parsing.tools import Conforms, Function
from ..text.prompt_limits import Check, always_wanted
from ..text.tokenizer import Tokenizer
from .call_grammar import json_calls
from .constraint import Constraint
from .grammar import Grammar
from .lark import Lark, TooLarge
from .schema_limits import Trials
from .strict_calls import StrictCalls

_MOST_CHOICES = 20_000  # that the parser follows at once. An optional property takes about five
_LARGEST_FOR_TOOLS = 300_000  # characters, or about 1,000 parameters. llguidance takes only 65,000 symbols


class GrammarSource(NamedTuple):
    name: str  # of the option that it came from
    definition: str
    is_plain: bool  # sure to be cheap to compile
    ignores_end: bool


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: Collection[int]) -> None:
        self._own = tokenizer
        self._vocabulary = vocabulary
        self._end_tokens = [token for token in end_tokens if token < vocabulary]
        self._trials = Trials()

    def source(self, constraint: Constraint, opened: ReasoningFormat | None = None) -> GrammarSource:
        """Write the grammar for `constraint`, uncompiled. `opened` is the reasoning that the prompt leaves open."""
        escape = partial(_import_llguidance().regex_to_lark, use_ascii="d")
        try:
            lark = Lark(self._marker_tokens, _LARGEST_FOR_TOOLS if constraint.tools else None)
            start = constraint.write(lark, opened, escape)
        except TooLarge:
            lark = Lark(self._marker_tokens)
            start = constraint.with_json_calls().write(lark, opened, escape)
        return GrammarSource(constraint.name, lark.definition(start), lark.is_plain, constraint.options.ignore_eos)

    def compile(self, source: GrammarSource, check: Check = always_wanted, scope: Hashable = None) -> Grammar:
        """Compile a grammar, after a trial in a child process if it may be costly.

        llguidance releases the GIL while it works. A trial that one `scope` paid for speeds up no other scope.
        """
        library = _import_llguidance()
        if not source.is_plain:
            self._trials.require_affordable(source.name, source.definition, Path(library.__file__).parent, check, scope)
        matcher = _matcher(self._tokenizer, source.definition)
        end_tokens = [] if source.ignores_end else self._end_tokens
        return Grammar(source.name, matcher, self._vocabulary, end_tokens, self._tokenizer.eos_token)

    def bytes_of(self, token: int) -> bytes:
        """Return a token's bytes, which may be only part of a character."""
        spelled: bytes = self._tokenizer.decode_bytes([token])
        return spelled

    @cached_property
    def _marker_tokens(self) -> dict[str, int]:
        added = {text: token for token, text in self._own.added_tokens().items() if text in MARKERS}
        return {text: token for text, token in added.items() if self._tokenizer.is_special_token(token)}

    @cached_property
    def _tokenizer(self) -> Any:
        library = _import_llguidance()
        own = self._own
        size = self._own.size
        # It takes one end token, which must be the tokenizer's. `Grammar` puts the model's in its place.
        special = [token for token, text in own.special_tokens().items() if text not in MARKERS]
        end = next((token for token in [*special, *self._end_tokens] if token < size), None)
        try:
            return library.LLTokenizer(own.definition, max(self._vocabulary, size), end)
        except ValueError as error:
            raise SchemaError(
                f"json_schema, regex and choices can't be used with this model, since llguidance cannot read its "
                f"tokenizer ({error}). Ask for the format in the prompt instead."
            ) from None


def strict_check(functions: Sequence[Function]) -> Conforms:
    """Return a function that checks whether a call's arguments meet the schema of one of the strict `functions`.

    Call this only after a grammar with their schemas has compiled, which shows that they are affordable.
    """
    lark = Lark({})
    definition = lark.definition(lark.json(json_calls(functions)))
    return StrictCalls(_matcher(_import_llguidance().LLTokenizer("byte"), definition))


def _matcher(tokenizer: Any, definition: str) -> Any:
    library = _import_llguidance()
    limits = library.LLParserLimits(max_items_in_row=_MOST_CHOICES, verbose_errors=False)
    return library.LLMatcher(tokenizer, definition, log_level=0, limits=limits)


def _import_llguidance() -> Any:
    with importing("serve", "json_schema, regex and choices need llguidance"):
        import llguidance
    return llguidance
