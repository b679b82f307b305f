"""Taking guesses back from a recurrent state, which can't be rolled back.

A pass folds into it only the tokens that are settled, and keeps the recurrent layers' inputs for the rest. The next
pass replays as many of those as were accepted, with the very arithmetic of a plain step.
"""

from ..bundle.geometry import MOST_UNSETTLED
from .saved import Part, Resumed, SavedStates


class RecurrentStates(SavedStates):
    def begin(self, seq_id: int, part: Part) -> Resumed:
        before = self._take_up(seq_id, part.start)
        if not part.start:
            self._buffers.restore(seq_id, None)
        settled = max(part.start + len(part.tokens) - min(part.num_guesses, MOST_UNSETTLED), before)
        return Resumed(settled, replayed=part.start - before, folded=settled - before)

    def idle(self, seq_id: int) -> Resumed:
        live = self._live.get(seq_id)
        return Resumed(live.settled, replayed=live.end - live.settled) if live else Resumed()
