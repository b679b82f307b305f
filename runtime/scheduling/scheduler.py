"""Which lane a request gets, and whose cache goes when the budget is spent."""

from collections.abc import Callable, Collection

from ...engines.backend import Backend
from ..decoding.model_runner import ModelRunner
from ..decoding.request import Request
from .sequence_slot import SequenceSlot

_REWRITTEN = 4  # tokens at a prompt's end that a template may write differently in the next turn
_HEADROOM = 32  # a request is admitted only with this fraction of the context to grow into


class Scheduler:
    """Lanes are opened as they are needed. `budget` is in tokens of the target's caches, and at least a context."""

    def __init__(self, target: Backend, open_sequence: Callable[[int], SequenceSlot], budget: int) -> None:
        self.target = target
        self.sequences = [open_sequence(0)]
        self.limits = self.sequences[0].target.limits
        self._open_sequence, self._budget = open_sequence, budget
        self._turns = 0
        self._oldest_first = False

    @property
    def busy(self) -> dict[Request, SequenceSlot]:
        return {seq.request: seq for seq in self.sequences if seq.request}

    def release_all_but(self, requests: Collection[Request]) -> None:
        for seq in self.sequences:
            if seq.request and seq.request not in requests:
                seq.release()

    def admit(self, request: Request) -> bool:
        """False if it must wait."""
        if busy := self.busy:
            headroom = self.limits.context // _HEADROOM
            claimed = sum(len(each.tokens) + min(each.room, headroom) for each in (*busy, request))
            if len(busy) == self.limits.sequences or claimed > self._budget:
                return False
        seq = self._sequence_for(request.tokens)
        seq.admit(request)
        seq.used_at = self._turns = self._turns + 1
        return True

    def _sequence_for(self, tokens: list[int]) -> SequenceSlot:
        """A free one if there is any, with the longest start of `tokens` that some cache holds.

        That cache is overwritten only for the next turn of its own conversation, or if there is no room for a copy.
        """
        shared = {seq: seq.target.reusable(tokens) for seq in self.sequences}
        source = max(self.sequences, key=lambda seq: (shared[seq], not seq.request))
        count, in_use = shared[source], sum(len(request.tokens) for request in self.busy)
        if not source.request and (
            count >= min(source.target.num_cached, max(source.last_prompt - _REWRITTEN, source.last_prompt / 2))
            or in_use + source.target.num_cached + len(tokens) > self._budget
            or (not self.limits.copies and 2 * count > source.target.num_cached)
        ):
            return source
        place = self._least_missed()
        if (place.request or place.target.num_cached) and len(self.sequences) < self.limits.sequences:
            self.sequences.append(place := self._open_sequence(len(self.sequences)))
        if self.limits.copies and count > shared.get(place, 0):
            place.filled = max(place.filled, count)
            self._drop_idle(spared=(source, place))
            place.copy_from(source, tokens)
        return place

    def borrow(self, tokens: int) -> ModelRunner:
        """A cache to fill until the next pass. A request that it is taken from reads its tokens again."""
        seq = self._least_missed()
        seq.filled, seq.last_prompt = max(seq.filled, tokens), tokens
        self._drop_idle(spared=[seq])
        return seq.target

    def keep_within_budget(self) -> None:
        """The latest requests lose their lanes if need be. They wait, and then read their tokens again."""
        if not self._is_over():
            return
        self._drop_idle()
        while self._is_over() and len(busy := self.busy) > 1:
            busy[max(busy, key=lambda request: request.called_at)].empty()

    def next_pass(self) -> dict[Request, SequenceSlot]:
        """All that decode, and about one chunk of prompts. They come first in turn, for the first pick of rows."""
        busy = self.busy
        if len(busy) < 2:
            return busy
        self._turns += 1
        uncached = {request: seq.target.num_uncached(request.tokens) for request, seq in busy.items()}
        # The oldest prompt and the shortest alternate, so that neither kind holds up the other.
        oldest = self._oldest_first = not self._oldest_first
        rows = 0
        for request in sorted(filter(uncached.get, busy), key=lambda r: r.called_at if oldest else uncached[r]):
            if rows >= self.limits.widest_prefill:
                del busy[request]
            rows += uncached[request]
        chosen = sorted(busy.items(), key=lambda pair: pair[1].used_at)[: self.target.per_pass]
        for _, seq in chosen[: 1 if len(chosen) == len(busy) else None]:
            seq.used_at = self._turns
        return dict(chosen)

    def _least_missed(self) -> SequenceSlot:
        return min(self.sequences, key=lambda seq: (bool(seq.request), bool(seq.target.num_cached), seq.used_at))

    def _drop_idle(self, spared: Collection[SequenceSlot] = ()) -> None:
        if not self._is_over():
            return
        for seq in self.sequences:
            if seq.filled > seq.needed and seq not in spared:
                seq.trim()
        for seq in sorted(self.sequences, key=lambda seq: seq.used_at):
            if seq.filled and not seq.request and seq not in spared and self._is_over():
                seq.empty()

    def _is_over(self) -> bool:
        total = 0
        for seq in self.sequences:
            seq.filled = max(seq.filled, seq.needed)
            total += seq.filled
        return total > self._budget
