"""Keeping no more of a sliding layer's keys and values than its window, and what a rollback needs.

When a pass might not fit, the tokens before those are dropped. A GPU then moves the rest to the start of a short cache.
The CPU's cache is as long as the context and gives the dropped pages back, since moving them would change its rounding.
"""

from contextlib import AbstractContextManager

from ..bundle.geometry import WIDEST_PASS, Geometry
from .saved import Part, Reach, Resumed, SavedStates, StateBuffers


class SlidingWindows(SavedStates):
    """The saved states of sliding-window layers.

    A state is settled up to the first slot whose window is whole, or up to 0 if nothing has been dropped.
    """

    def __init__(self, geometry: Geometry, buffers: StateBuffers, turn: AbstractContextManager[object] | None) -> None:
        super().__init__(geometry, buffers, turn)
        assert geometry.sliding
        self._window = geometry.sliding.window
        self._room = geometry.sliding.kept
        self._drops = geometry.sliding.kept < geometry.capacity
        self._moves = geometry.sliding.capacity < geometry.capacity
        self._unfinished: set[int] = set()  # sequences whose last pass may have left a NaN

    def begin(self, seq_id: int, part: Part) -> Resumed:
        settled = self._take_up(seq_id, part.start)
        if not part.start and (seq_id in self._unfinished or not self._moves):
            self._buffers.restore(seq_id, None)
        self._unfinished.add(seq_id)
        if not self._drops:
            self._saved.pop(seq_id, None)  # a shared prefix, which is now in the cache for good
        return self._with_room(seq_id, Reach(settled, part.start))

    def idle(self, seq_id: int) -> Resumed:
        live = self._live.pop(seq_id, None)
        if live is None:
            return Resumed()
        resumed = self._with_room(seq_id, live._replace(end=min(live.end, self._geometry.context)))
        self._live[seq_id] = live._replace(settled=resumed.settled)
        return resumed

    def finish(self, seq_id: int, part: Part, resumed: Resumed) -> None:
        super().finish(seq_id, part, resumed)
        self._unfinished.discard(seq_id)

    def save(self, seq_id: int, slots: int, is_anchor: bool = False) -> None:
        if self._drops:
            super().save(seq_id, slots, is_anchor)

    def offset(self, seq_id: int) -> int:
        live = self._live.get(seq_id)
        return self._first_kept(live.settled) if live and self._moves else 0

    def _with_room(self, seq_id: int, reach: Reach) -> Resumed:
        """Drops old slots if the widest pass might not fit after `reach`, and returns how a pass goes on from there."""
        rows = self._rows(reach)
        if self._drops and len(rows) + self._geometry.widest_prefill >= self._room:
            self._buffers.slide(seq_id, rows[-self._window - WIDEST_PASS :])
            reach = reach._replace(settled=reach.end - WIDEST_PASS)
            rows = self._rows(reach)
        return Resumed(reach.settled, sliding_index=rows.stop)

    def _rows(self, reach: Reach) -> range:
        first = self._first_kept(reach.settled)
        return range(reach.end - first) if self._moves else range(first, reach.end)

    def _first_kept(self, settled: int) -> int:
        return max(settled - self._window, 0)
