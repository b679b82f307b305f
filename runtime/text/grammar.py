"""Holding the output to a JSON schema. The only module that touches llguidance."""

import time
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import SchemaError, importing
from .prompt_limits import Check, always_wanted
from .schema_limits import Trials, is_plain
from .tokenizer import Tokenizer

# With free white space, a small model may write nothing else until it runs out of tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_STRICT = {"lenient": False, "coerce_one_of": False}  # whatever the schema's own `x-guidance` says
_MOST_CHOICES = 20_000  # that the parser follows at once. An optional property takes about five
# Masks are computed between passes, so a costly pattern holds up other requests. Most take under a millisecond.
_SPARE_SECONDS = 2.0  # of CPU time, for all of a call's masks
_SECONDS_A_MASK = 0.1  # and this much more for each

_Path = tuple[int, ...]


class Grammars:
    """Compiles schemas for one tokenizer."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: Collection[int]) -> None:
        self._own = tokenizer
        self._vocabulary = vocabulary
        self._end_tokens = [token for token in end_tokens if token < vocabulary]
        self._trials = Trials()

    def compile(self, schema: str, check: Check = always_wanted) -> "Grammar":
        """`schema` is from `schema_limits.as_json`. llguidance releases the GIL while it works."""
        library = _import_llguidance()
        try:
            grammar = library.LLMatcher.grammar_from_json_schema(schema, overrides=_LAYOUT | _STRICT)
        except ValueError as error:
            raise _unusable(str(error)) from None
        if not is_plain(schema):
            self._trials.require_affordable(grammar, Path(library.__file__).parent, check)
        limits = library.LLParserLimits(max_items_in_row=_MOST_CHOICES, verbose_errors=False)
        matcher = library.LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        return Grammar(matcher, self._vocabulary, self._end_tokens, self._tokenizer.eos_token)

    def bytes_of(self, token: int) -> bytes:
        """Which may be part of a character."""
        spelled: bytes = self._tokenizer.decode_bytes([token])
        return spelled

    @cached_property
    def _tokenizer(self) -> Any:
        library = _import_llguidance()
        own = self._own
        size = self._own.size
        # It takes one end token, which must be the tokenizer's. `Grammar` puts the model's in its place.
        end = next((token for token in [*own.special_tokens(), *self._end_tokens] if token < size), None)
        try:
            return library.LLTokenizer(own.definition, max(self._vocabulary, size), end)
        except ValueError as error:
            raise SchemaError(
                f"json_schema can't be used with this model, since llguidance cannot read its tokenizer ({error}). "
                "Ask for JSON in the prompt instead."
            ) from None


class Grammar:
    """One call's place in its grammar. A path is drafted tokens after the committed ones, each allowed where it is.

    No other token may reach the matcher, which never leaves its error state.
    """

    def __init__(self, matcher: Any, vocabulary: int, end_tokens: Sequence[int], matchers_end: int) -> None:
        self._matchers_end = matchers_end
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._end_tokens = list(end_tokens)
        self._at: _Path = ()
        self._masks: dict[_Path, NDArray[np.bool_] | None] = {}  # None: the JSON is complete
        self._seconds_left = _SPARE_SECONDS
        self._mask(())

    @property
    def is_over(self) -> bool:
        """The JSON is complete, and the model has no end token to say so."""
        return not self._end_tokens and self._mask(()) is None

    def allowed(self, path: Sequence[int]) -> NDArray[np.bool_]:
        """[vocabulary]. After the output's end, where nothing is kept, anything is."""
        mask = self._mask(tuple(path))
        return np.ones(self._vocabulary, np.bool_) if mask is None else mask

    def forced(self, path: _Path) -> int | None:
        """The next token, if only one is allowed."""
        mask = self._mask(path)
        return int(mask.argmax()) if mask is not None and np.count_nonzero(mask) == 1 else None

    def forced_run(self, most: int) -> _Path:
        path: _Path = ()
        while len(path) < most and (token := self.forced(path)) is not None:
            path += (token,)
        return path

    def commit(self, token: int) -> None:
        if token not in self._end_tokens:
            self._go_to((token,))
            self._at, self._masks = (), {path[1:]: mask for path, mask in self._masks.items() if path[:1] == (token,)}

    def _mask(self, path: _Path) -> NDArray[np.bool_] | None:
        if path not in self._masks:
            ended = path and (path[-1] in self._end_tokens or self._mask(path[:-1]) is None)
            self._masks[path] = None if ended else self._compute(path)
        return self._masks[path]

    def _compute(self, path: _Path) -> NDArray[np.bool_] | None:
        started = time.thread_time()
        self._go_to(path)
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        self._seconds_left = min(self._seconds_left + _SECONDS_A_MASK, _SPARE_SECONDS) - (time.thread_time() - started)
        if self._seconds_left < 0:
            raise _unusable(f"it passes the limit of {_SECONDS_A_MASK * 1000:.0f} ms to find each token's choices")
        mask = np.unpackbits(bits, count=self._vocabulary, bitorder="little").view(np.bool_)
        mask[self._matchers_end : self._matchers_end + 1] = False
        mask[self._end_tokens] = complete = self._matcher.is_accepting()
        if not complete and not mask.any():
            raise _unusable("the model has no token that it allows next")
        return mask if mask.any() else None

    def _go_to(self, path: _Path) -> None:
        shared = 0
        while shared < min(len(path), len(self._at)) and path[shared] == self._at[shared]:
            shared += 1
        if shared < len(self._at):
            self._matcher.rollback(len(self._at) - shared)
        if shared < len(path):
            self._matcher.consume_tokens(list(path[shared:]))
        self._at = path
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _unusable(self._matcher.get_error())


def _import_llguidance() -> Any:
    with importing("serve", "json_schema needs llguidance"):
        import llguidance
    return llguidance


def _unusable(reason: str) -> SchemaError:
    brief = " ".join(reason.split())[:300].rstrip(".")
    return SchemaError(f"json_schema can't be enforced: {brief}. Correct the schema, or simplify it.")
