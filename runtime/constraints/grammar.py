"""Following a compiled grammar, through committed tokens and guesses."""

import copy
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import SchemaError

# Masks are computed between passes, so a costly pattern holds up other requests. Most take under a millisecond.
_SPARE_SECONDS = 2.0  # of CPU time, for all of a call's masks
_SECONDS_A_MASK = 0.1  # and this much more for each

_Path = tuple[int, ...]


class Grammar:
    """Tracks one call's place in a compiled grammar, and says which tokens may come next.

    A `path` is drafted tokens after the committed ones, and each of them must be allowed where it is. No other token
    may reach the matcher, which never leaves its error state.
    """

    def __init__(self, name: str, matcher: Any, vocabulary: int, end_tokens: Sequence[int], matchers_end: int) -> None:
        """`name` is what errors call the grammar. `end_tokens` are the model's, which replace `matchers_end`."""
        self._name = name
        self._matchers_end = matchers_end
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._end_tokens = list(end_tokens)
        self._start = matcher  # which stays at the start, if only copies are advanced
        self._committed: list[int] = []
        self._at: _Path = ()
        self._masks: dict[_Path, NDArray[np.bool_] | None] = {}  # None: the answer is complete
        self._seconds_left = _SPARE_SECONDS
        self._mask(())

    def copy(self) -> "Grammar":
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        other._masks = dict(self._masks)
        other._committed = list(self._committed)
        return other

    def forget_guesses(self) -> None:
        """Rebuild the matcher from the committed tokens alone. Call this only on a grammar made by `copy`.

        It undoes all that following guesses did, which may have broken the matcher or used up its time.
        """
        self._matcher = self._start.deep_copy()
        self._matcher.consume_tokens(self._committed)
        self._at = ()
        self._masks = {}
        self._seconds_left = _SPARE_SECONDS

    @property
    def is_over(self) -> bool:
        """Whether the answer is complete and must end here, because the model has no end token to say so."""
        return not self._end_tokens and self._mask(()) is None

    @property
    def is_complete(self) -> bool:
        """Whether the answer could end after the committed tokens."""
        self._go_to(())
        return bool(self._matcher.is_accepting())

    def allowed(self, path: Sequence[int]) -> NDArray[np.bool_]:
        """Return the mask of tokens that may follow `path`: [vocabulary].

        After the output's end every token is allowed, since nothing there is kept.
        """
        mask = self._mask(tuple(path))
        return np.ones(self._vocabulary, np.bool_) if mask is None else mask

    def forced(self, path: _Path) -> int | None:
        """Return the token after `path` if the grammar allows only one, or else None."""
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
            self._committed.append(token)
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
            raise self._unusable(f"it passes the limit of {_SECONDS_A_MASK * 1000:.0f} ms to find each token's choices")
        mask = np.unpackbits(bits, count=self._vocabulary, bitorder="little").view(np.bool_)
        mask[self._matchers_end : self._matchers_end + 1] = False
        mask[self._end_tokens] = complete = self._matcher.is_accepting()
        if not complete and not mask.any():
            raise self._unusable("the model has no token that it allows next")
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
            raise self._unusable(self._matcher.get_error())

    def _unusable(self, reason: str) -> SchemaError:
        brief = " ".join(reason.split())[:300].rstrip(".")
        return SchemaError(f"{self._name} can't be enforced: {brief}. Correct it, or simplify it.")
