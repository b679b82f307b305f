"""The places in a prompt at which a state is saved, because a later prompt may branch off there."""

from typing import NamedTuple

from ...engines.bundle.geometry import MOST_UNSETTLED
from ...engines.states.saved import SavedStates

REWRITTEN = 8  # tokens at a prompt's end that a template may write otherwise in the next turn, such as `<think>`
_WORTH_SAVING = 32  # tokens of prefill that a saved state must spare


class _Point(NamedTuple):
    """A place at which to save a state, from which a later pass must be able to start anywhere in `first`..`last`."""

    first: int
    last: int
    is_anchor: bool = False


class SavePoints:
    """Plans where one sequence's recurrent states or sliding windows are saved, and saves them as it gets there."""

    def __init__(self, states: SavedStates, seq_id: int) -> None:
        self._states = states
        self._seq_id = seq_id
        self._ahead: list[_Point] = []
        self._last_ending: int | None = None  # of the last prompt

    def plan(self, cached: int, shared: int, length: int) -> None:
        """Plan the save points for a new prompt of `length` tokens, of which `cached` are reused.

        The prompt has `shared` tokens in common with an earlier text. The two usually part at the end of the last
        answer, or of a system prompt.

        At the next question, a template drops the reasoning of a run of tool calls, back to the question before them.
        So the end of a prompt that doesn't merely extend the last one is an anchor, which is evicted last.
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
        """Return where a chunk of prefill from `start` must end: at `end`, or earlier at a save point.

        A pass that went too far beyond a point would settle its tokens before the state was saved.
        """
        for point in self._ahead:
            if start < point.last < end and end - point.first >= MOST_UNSETTLED:
                return point.last
        return end

    @property
    def first_ahead(self) -> int | None:
        """The slot from which tokens must stay unsettled for the next save."""
        return self._ahead[0].first if self._ahead else None

    def reached(self, cached: int) -> None:
        """Save the state for each point that the `cached` tokens now cover. Call it after each commit."""
        while self._ahead and self._ahead[0].last <= cached:
            point = self._ahead.pop(0)
            self._states.save(self._seq_id, point.last, point.is_anchor)

    def clear(self) -> None:
        self._last_ending = None
        self._ahead = []
