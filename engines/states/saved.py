"""The slots from which each sequence's next pass can start: within reach of its live state, or of a saved one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from ..bundle.geometry import Geometry


class StateBuffers(Protocol):
    """The buffers in which a backend keeps its `graph_io.state_pasts`: recurrent states or sliding windows.

    In each method, `rows` are the slots of a sliding layer's cache that are still needed.
    """

    def save(self, seq_id: int, rows: range) -> Any:
        """Returns a copy of the sequence's state, whose memory is freed with the last reference to it."""

    def restore(self, seq_id: int, saved: Any) -> None:
        """Replaces the sequence's state with one from `save` or, given None, with the state before the first token."""

    def slide(self, seq_id: int, rows: range) -> None:
        """Drops all slots but `rows`. Where the cache is shorter than the context, those move to its start."""


class Part(Protocol):
    """The fields of a `ForwardInput` that saved states need."""

    @property
    def start(self) -> int: ...

    @property
    def tokens(self) -> Sequence[int]: ...

    @property
    def num_guesses(self) -> int: ...


class Resumed(NamedTuple):
    """How one sequence's pass goes on from its state."""

    settled: int = 0  # no later pass can start before this slot
    replayed: int = 0  # of a recurrent state: unsettled tokens of earlier passes, which come before its own
    folded: int = 0  # how many tokens, of the replayed ones and then its own, the pass folds into a recurrent state
    sliding_index: int = 0  # the slot of a sliding layer's cache that its first row is written to


class Reach(NamedTuple):
    """The slots at which a pass can start from one live or saved state: any from `settled` to `end`."""

    settled: int
    end: int
    saved: Any = None
    is_anchor: bool = False


class SavedStates(ABC):
    """Tracks each sequence's live state and its saved copies, for layers that can't simply be rolled back.

    A live state is forgotten before it changes and recorded after, so the records are right wherever an interrupt
    lands.
    """

    def __init__(self, geometry: Geometry, buffers: StateBuffers, turn: AbstractContextManager[object] | None) -> None:
        """`turn` is a lock, or other context, that is held while saved states are freed."""
        self._geometry = geometry
        self._buffers = buffers
        self._turn = turn or nullcontext()
        self._live: dict[int, Reach] = {}
        self._saved: dict[int, list[Reach]] = {}  # oldest first

    @abstractmethod
    def begin(self, seq_id: int, part: Part) -> Resumed:
        """Readies the sequence's state for a pass over `part`, and returns how the pass goes on from it."""

    @abstractmethod
    def idle(self, seq_id: int) -> Resumed:
        """Returns the inputs that preserve a sequence's state while it only fills a lane of another's pass."""

    def finish(self, seq_id: int, part: Part, resumed: Resumed) -> None:
        """Records the live state after a pass. Call it once the pass has run, unless that overflowed."""
        self._live[seq_id] = Reach(resumed.settled, part.start + len(part.tokens))

    def resumable(self, seq_id: int, slots: int) -> int:
        """Returns the latest slot, no later than `slots`, at which the sequence's next pass can start."""
        return min(self._best(seq_id, slots).end, slots)

    def save(self, seq_id: int, slots: int, is_anchor: bool = False) -> None:
        """Saves a copy of the live state, if a pass can start from it at `slots` and from no copy that is saved.

        A sequence has one anchor at most, which is evicted last.
        """
        live = self._live.get(seq_id)
        saved = self._saved.setdefault(seq_id, [])
        if live and live.settled <= slots <= live.end and not any(s.settled <= slots <= s.end for s in saved):
            with self._turn:
                if is_anchor:
                    saved[:] = [each._replace(is_anchor=False) for each in saved]
                self._make_room()
                saved.append(self._copy_of(seq_id, live)._replace(is_anchor=is_anchor))

    def share(self, source: int, destination: int, slots: int) -> None:
        """Gives `destination` the state that goes with the first `slots` of another's KV cache."""
        self.trim(destination, -1)
        best = self._best(source, slots)
        if best.end:
            self._saved[destination] = []
            self._make_room()
            self._saved[destination] = _up_to([best if best.saved is not None else self._copy_of(source, best)], slots)

    def trim(self, seq_id: int, slots: int) -> None:
        """Forgets the sequence's tokens after the first `slots`, and any state that can't go back that far."""
        if seq_id in self._saved:
            with self._turn:
                self._saved[seq_id] = _up_to(self._saved[seq_id], slots)
                if not self._saved[seq_id]:  # or it would keep its room
                    del self._saved[seq_id]
        live = self._live.pop(seq_id, None)
        if live and live.settled <= slots:
            self._live[seq_id] = live._replace(end=min(live.end, slots))

    def dump(self, seq_id: int, slots: int) -> list[NDArray[np.uint8]]:
        """Returns the live state, which has just reached `slots`, as bytes. The buffers must implement `Storage`."""
        live = self._live[seq_id]._replace(end=slots)
        header = np.array([live.settled], np.int64).view(np.uint8)
        return [header, *cast(Any, self._buffers).read(seq_id, self._rows(live))]

    def load(self, seq_id: int, slots: int, content: NDArray[np.uint8]) -> None:
        """Sets the live state from `content`: the arrays that `dump` returned for `slots`, concatenated."""
        live = Reach(int(content[:8].view(np.int64)[0]), slots)
        self._live.pop(seq_id, None)
        self._buffers.restore(seq_id, None)
        cast(Any, self._buffers).write(seq_id, self._rows(live), content[8:])
        self._live[seq_id] = live

    def close(self) -> None:
        with self._turn:
            self._live = {}
            self._saved = {}

    def _take_up(self, seq_id: int, start: int) -> int:
        """Restores a saved state if a pass from `start` needs one. Returns the slot up to which it is settled."""
        best = self._best(seq_id, start)
        if best.end < start:
            raise ValueError(f"a pass starts at slot {start}, and its state resumes at {best.end}")
        self.trim(seq_id, start)
        self._live.pop(seq_id, None)
        if best.saved is not None:
            self._buffers.restore(seq_id, best.saved)
        return best.settled

    def _copy_of(self, seq_id: int, live: Reach) -> Reach:
        return live._replace(saved=self._buffers.save(seq_id, self._rows(live)))

    def _rows(self, reach: Reach) -> range:
        """Returns the slots of a sliding layer's cache that this state needs. A recurrent state needs none."""
        return range(0)

    def _best(self, seq_id: int, slots: int) -> Reach:
        live = self._live.get(seq_id)
        if live and live.settled <= slots <= live.end:
            return live
        found = [Reach(0, 0), *filter(None, [live]), *self._saved.get(seq_id, ())]
        return max((each for each in found if each.settled <= slots), key=lambda each: each.end)

    def _make_room(self) -> None:
        """Evicts saved states until there is room for one more.

        The sequence that has the most loses the one that saves it the least prefill, but not its anchor.
        """
        while sum(map(len, self._saved.values())) >= len(self._saved) + self._geometry.spare_saves:
            saved = max(self._saved.values(), key=len)
            gains = [later - earlier for earlier, later in pairwise([0, *(each.end for each in saved[:-1])])]
            dispensable = [index for index, each in enumerate(saved[:-1]) if not each.is_anchor]
            del saved[min(dispensable, key=gains.__getitem__, default=-1)]


def _up_to(saved: list[Reach], slots: int) -> list[Reach]:
    return [each._replace(end=min(each.end, slots)) for each in saved if slots > 0 and each.settled <= slots]
