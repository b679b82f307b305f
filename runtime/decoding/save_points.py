"""The places in a prompt at which a state is saved, because a later prompt may branch off there."""

from typing import NamedTuple

from ...engines.bundle.geometry import MOST_UNSETTLED
from ...engines.states.saved import SavedStates

REWRITTEN = 8  # tokens at a prompt's end that a template may write otherwise in the next turn, such as `<think>`
_WORTH_SAVING = 32  # tokens of prefill that a saved state must spare


class _Point(NamedTuple):
    """The saved state is to serve any start from `first` to `last`."""

    first: int
    last: int
    is_anchor: bool = False


class SavePoints:
    """Of one sequence."""

    def __init__(self, states: SavedStates, seq_id: int) -> None:
        self._states = states
        self._seq_id = seq_id
        self._ahead: list[_Point] = []
        self._last_ending: int | None = None  # of the last prompt

    def plan(self, cached: int, shared: int, length: int) -> None:
        """For a prompt of `length` tokens. It has `shared` in common with an earlier text, and `cached` can be reused.

        Where the two part is the end of the last answer, or of a system prompt.

        A template drops the reasoning of a run of tool calls at the next question, back to the question before them.
        So the end of a prompt that doesn't merely extend the last one is an anchor.
        """
        self._ahead = []
        if cached >= _WORTH_SAVING:
            self._states.save(self._seq_id, cached)
        is_new = self._last_ending is None or shared < self._last_ending
        ending = _Point(max(length - 1 - REWRITTEN, 0), length - 1, is_anchor=is_new)
        self._last_ending = ending.first
        if cached + _WORTH_SAVING <= shared < ending.first:
            self._ahead.append(_Point(shared, shared))
        if ending.last > cached:
            self._ahead.append(ending)

    def chunk_end(self, start: int, end: int) -> int:
        """A pass that goes too far beyond a point would settle it."""
        for point in self._ahead:
            if start < point.last < end and end - point.first >= MOST_UNSETTLED:
                return point.last
        return end

    @property
    def first_ahead(self) -> int | None:
        """The slot from which tokens must stay unsettled for the next save."""
        return self._ahead[0].first if self._ahead else None

    def reached(self, cached: int) -> None:
        """Call it after each commit."""
        while self._ahead and self._ahead[0].last <= cached:
            point = self._ahead.pop(0)
            self._states.save(self._seq_id, point.last, point.is_anchor)

    def clear(self) -> None:
        self._last_ending = None
        self._ahead = []
