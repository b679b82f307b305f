"""Where the recurrent state of each sequence stands, and so the slots from which its next pass can start.

A state can't be rolled back. So a pass folds into it only the tokens that are settled, and keeps the recurrent layers'
inputs for the rest. The next pass replays as many of those as were accepted, with the very arithmetic of a plain step.
To go back further, a saved state is restored.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

from ..bundle.graph_io import MOST_UNSETTLED

_SPARE_SAVES = 2  # beside one for each sequence


class StateBuffers(Protocol):
    """A backend's `graph_io.recurrent_pasts`."""

    def save(self, seq_id: int) -> Any:
        """A copy, which is freed with its last reference."""

    def restore(self, seq_id: int, saved: Any) -> None:
        """None is the state before the first token."""


class Part(Protocol):
    """These fields of a `ForwardInput`."""

    @property
    def start(self) -> int: ...

    @property
    def tokens(self) -> Sequence[int]: ...

    @property
    def num_guesses(self) -> int: ...


class Replay(NamedTuple):
    """How one sequence's pass treats its state."""

    replayed: int = 0  # unsettled tokens of earlier passes, which come before its own
    folded: int = 0  # the first so many of both


class _Reach(NamedTuple):
    """A pass can start from a state at any slot from `settled` to `end`."""

    settled: int
    end: int
    saved: Any = None


def states_held(sequences: int) -> int:
    """The most that are in memory for so many sequences, live and saved."""
    return 2 * sequences + _SPARE_SAVES


class RecurrentStates:
    """A live state is forgotten before it changes, and recorded after. So this is true wherever an interrupt lands."""

    def __init__(self, buffers: StateBuffers, turn: AbstractContextManager[object] | None = None) -> None:
        """`turn` is held while saved states are freed."""
        self._turn = turn or nullcontext()
        self._buffers = buffers
        self._live: dict[int, _Reach] = {}
        self._saved: dict[int, list[_Reach]] = {}  # oldest first, which is also shortest first

    def resumable(self, seq_id: int, slots: int) -> int:
        """The latest start for a pass that is no later than `slots`."""
        return min(self._best(seq_id, slots).end, slots)

    def begin(self, seq_id: int, part: Part) -> Replay:
        """Readies the state for a pass."""
        start = part.start
        best = self._best(seq_id, start)
        if best.end < start:
            raise ValueError(f"a pass starts at slot {start}, and the recurrent state resumes at {best.end}")
        self.trim(seq_id, start)
        self._live.pop(seq_id, None)
        if best.saved is not None or not start:
            self._buffers.restore(seq_id, best.saved)
        settled = max(start + len(part.tokens) - min(part.num_guesses, MOST_UNSETTLED), best.settled)
        return Replay(start - best.settled, settled - best.settled)

    def finish(self, seq_id: int, part: Part, replay: Replay) -> None:
        """Call it once the pass has run, unless that overflowed."""
        self._live[seq_id] = _Reach(part.start - replay.replayed + replay.folded, part.start + len(part.tokens))

    def idle(self, seq_id: int) -> Replay:
        """What leaves the state as it is, for a sequence that fills a lane of another's pass."""
        live = self._live.get(seq_id)
        return Replay(live.end - live.settled) if live else Replay()

    def save(self, seq_id: int, slots: int) -> None:
        """Keep the live state, if a pass can start from it at `slots` and from none that is kept."""
        live = self._live.get(seq_id)
        saved = self._saved.setdefault(seq_id, [])
        if live and live.settled <= slots <= live.end and not any(s.settled <= slots <= s.end for s in saved):
            with self._turn:
                self._make_room()
                saved.append(live._replace(saved=self._buffers.save(seq_id)))

    def share(self, source: int, place: int, slots: int) -> None:
        """Gives `place` the states that go with the first `slots` of another's KV cache."""
        self.trim(place, -1)
        self.save(source, slots)
        self._saved[place] = _up_to(self._saved[source], slots)[-1:]

    def trim(self, seq_id: int, slots: int) -> None:
        """The tokens after the first `slots` are gone."""
        if seq_id in self._saved:
            with self._turn:
                self._saved[seq_id] = _up_to(self._saved[seq_id], slots)
        live = self._live.pop(seq_id, None)
        if live and live.settled <= slots:
            self._live[seq_id] = live._replace(end=min(live.end, slots))

    def close(self) -> None:
        with self._turn:
            self._live = {}
            self._saved = {}

    def _best(self, seq_id: int, slots: int) -> _Reach:
        live = self._live.get(seq_id)
        if live and live.settled <= slots <= live.end:
            return live
        found = [_Reach(0, 0), *filter(None, [live]), *self._saved.get(seq_id, ())]
        return max((each for each in found if each.settled <= slots), key=lambda each: each.end)

    def _make_room(self) -> None:
        """The sequence with the most saved states loses the one that spares it the least prefill."""
        while sum(map(len, self._saved.values())) >= len(self._saved) + _SPARE_SAVES:
            saved = max(self._saved.values(), key=len)
            gains = [later - earlier for earlier, later in pairwise([0, *(each.end for each in saved[:-1])])]
            del saved[gains.index(min(gains))]


def _up_to(saved: list[_Reach], slots: int) -> list[_Reach]:
    return [each._replace(end=min(each.end, slots)) for each in saved if slots > 0 and each.settled <= slots]
