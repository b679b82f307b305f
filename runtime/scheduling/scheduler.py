"""Continuous batching: admission, prefix reuse, chunked prefill, and preemption when the KV caches are full."""

from collections.abc import Callable, Collection

from ...engines.backend import Backend
from ..decoding.model_runner import ModelRunner
from ..decoding.request import Request
from .sequence_slot import SequenceSlot

_REWRITTEN = 4  # tokens at a prompt's end that a template may write differently in the next turn
_HEADROOM = 32  # a request is admitted only with this fraction of the context to grow into


class Scheduler:
    """Sequence slots are opened as they are needed."""

    def __init__(self, target: Backend, open_sequence: Callable[[int], SequenceSlot], budget: int) -> None:
        """`budget` is in tokens of the target's KV caches, and at least a context."""
        self.target = target
        self.limits = target.limits
        self.sequences = [open_sequence(0)]
        self._open_sequence = open_sequence
        self._budget = budget
        self._turns = 0
        self._oldest_first = False

    @property
    def running(self) -> dict[Request, SequenceSlot]:
        return {seq.request: seq for seq in self.sequences if seq.request}

    def release_all_but(self, requests: Collection[Request]) -> None:
        for seq in self.sequences:
            if seq.request and seq.request not in requests:
                seq.release()

    def fits(self, request: Request, others: Collection[Request]) -> bool:
        """Whether there is a sequence slot and KV-cache room for it beside these."""
        if len(others) >= self.limits.sequences:
            return False
        headroom = self.limits.context // _HEADROOM
        claimed = sum(len(each.tokens) + min(each.room, headroom) for each in (*others, request))
        return not others or claimed <= self._budget

    def admit(self, request: Request) -> bool:
        """Gives the request a sequence slot. False if it must wait."""
        if not self.fits(request, self.running):
            return False
        shared = max(seq.target.shared_prefix(seq.comparable(request)) for seq in self.sequences)
        seq = self._sequence_for(request)
        seq.admit(request, shared)
        self._turns += 1
        seq.used_at = self._turns
        return True

    def borrow(self, num_tokens: int) -> ModelRunner:
        """A KV cache to fill until the next pass. A request that it is taken from is admitted again."""
        seq = self._least_missed()
        runner = seq.lend()
        seq.filled = max(seq.filled, num_tokens)
        seq.last_prompt = num_tokens
        self._evict_idle(spared=[seq])
        return runner

    def keep_within_budget(self) -> None:
        """Preempts the latest requests if need be. They wait, and then prefill their tokens again."""
        if not self._is_over_budget():
            return
        self._evict_idle()
        while self._is_over_budget() and len(running := self.running) > 1:
            latest = max(running, key=lambda request: request.called_at)
            running[latest].empty()

    def next_batch(self) -> dict[Request, SequenceSlot]:
        """All that decode, and about one chunk of prefill. They take turns at drafting first."""
        running = self.running
        if len(running) < 2:
            return running
        self._turns += 1
        for request in self._deferred_prefills(running):
            del running[request]
        chosen = sorted(running.items(), key=lambda pair: pair[1].used_at)[: self.target.per_pass]
        # If all fit, only the first goes to the back of the line.
        served = chosen[:1] if len(chosen) == len(running) else chosen
        for _, seq in served:
            seq.used_at = self._turns
        return dict(chosen)

    def _deferred_prefills(self, running: dict[Request, SequenceSlot]) -> list[Request]:
        """Those that don't fit this pass. The oldest and the shortest go first by turns, so neither kind starves."""
        uncached = {request: seq.target.num_uncached(request.tokens) for request, seq in running.items()}
        prefilling = [request for request in running if uncached[request]]
        self._oldest_first = not self._oldest_first
        if self._oldest_first:
            prefilling.sort(key=lambda request: request.called_at)
        else:
            prefilling.sort(key=uncached.__getitem__)
        rows = 0
        for place, request in enumerate(prefilling):
            if rows >= self.limits.widest_prefill:
                return prefilling[place:]
            rows += uncached[request]
        return []

    def _sequence_for(self, request: Request) -> SequenceSlot:
        """A free slot, which is given the longest prefix of its tokens that the request may reuse."""
        prefixes = {seq: seq.target.reusable(seq.comparable(request)) for seq in self.sequences}
        source = max(self.sequences, key=lambda seq: (prefixes[seq], not seq.request))
        prefix = prefixes[source]
        if not source.request and self._may_overwrite(source, prefix, len(request.up_to_next_logits)):
            return source
        place = self._least_missed()
        if (place.request or place.target.num_cached) and len(self.sequences) < self.limits.sequences:
            place = self._open_sequence(len(self.sequences))
            self.sequences.append(place)
        if self.limits.copies and prefix > prefixes.get(place, 0):
            place.filled = max(place.filled, prefix)
            self._evict_idle(spared=(source, place))
            place.copy_from(source, request)
        return place

    def _may_overwrite(self, idle: SequenceSlot, prefix: int, num_tokens: int) -> bool:
        """True for the next turn of the slot's own conversation, or if its prefix can't be copied to another."""
        cached = idle.target.num_cached
        if prefix >= min(cached, max(idle.last_prompt - _REWRITTEN, idle.last_prompt / 2)):
            return True
        in_use = sum(len(request.tokens) for request in self.running)
        if in_use + cached + num_tokens > self._budget:
            return True
        return not self.limits.copies and 2 * prefix > cached

    def _least_missed(self) -> SequenceSlot:
        return min(self.sequences, key=lambda seq: (bool(seq.request), bool(seq.target.num_cached), seq.used_at))

    def _evict_idle(self, spared: Collection[SequenceSlot] = ()) -> None:
        if not self._is_over_budget():
            return
        for seq in self.sequences:
            if seq.filled > seq.needed and seq not in spared:
                seq.trim()
        for seq in sorted(self.sequences, key=lambda seq: seq.used_at):
            if seq.filled and not seq.request and seq not in spared and self._is_over_budget():
                seq.empty()

    def _is_over_budget(self) -> bool:
        total = 0
        for seq in self.sequences:
            seq.filled = max(seq.filled, seq.needed)
            total += seq.filled
        return total > self._budget
