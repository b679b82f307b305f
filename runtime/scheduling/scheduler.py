"""Continuous batching: admission, chunked prefill, and preemption when the KV caches are full."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from ...engines.backend import Backend
from ...engines.bundle.paging import PAGE
from ..decoding.model_runner import ModelRunner
from ..decoding.request import Request
from .prefix_cache import CacheBudget, PrefixCache
from .sequence_slot import SequenceSlot

_HEADROOM = 32  # a request is admitted only with this fraction of the context to grow into
_MOST_HEADROOM = 256
_WORTH_A_WAIT = 16  # tokens of a prefix that another request is about to cache


class PrefillProgress(NamedTuple):
    """How many of a prompt's tokens are in the KV cache, and how many it has. They are equal once prefill is done."""

    cached: int
    total: int


class Scheduler:
    def __init__(
        self, models: Mapping[str, Backend], open_sequence: Callable[[int], SequenceSlot], budget: CacheBudget
    ) -> None:
        self.target = models["target"]
        self.limits = self.target.limits
        self._cache = PrefixCache(models, open_sequence, budget)
        self.sequences = self._cache.sequences
        self._budget = budget.tokens
        self._unit = PAGE if self._cache.shares_pages else 1  # slots that are taken at a time
        self._admitted: list[SequenceSlot] = []  # all that have a request, and some that had
        self._turns = 0
        self._oldest_first = False

    @property
    def running(self) -> dict[Request, SequenceSlot]:
        return {seq.request: seq for seq in self._admitted if seq.request}

    def prefill_progress(self) -> PrefillProgress | None:
        """Return the prefill progress of a running request, or None if none is running.

        This changes nothing, so any thread may call it during a pass.
        """
        for seq in self._admitted:
            if request := seq.request:
                total = len(request.prompt)
                return PrefillProgress(min(seq.target.num_cached, total), total)
        return None

    def release_all_but(self, requests: Collection[Request]) -> None:
        for seq in self._admitted:
            if seq.request and seq.request not in requests:
                seq.release()

    def fits(self, request: Request, others: Collection[Request]) -> bool:
        """Whether there is a sequence slot and room in the KV caches for `request` beside `others`."""
        if len(others) >= self.limits.sequences:
            return False
        headroom = min(self.limits.context // _HEADROOM, _MOST_HEADROOM)
        return not others or self._claimed([*others, request], headroom) <= self._budget

    def would_repeat_a_prefill(self, request: Request) -> bool:
        """Whether `request` should wait, because a running request is about to cache more of its prompt."""
        if self.target.states or not self.limits.copies:  # a state is not saved where the two prompts part
            return False
        for other, seq in self.running.items():
            end = seq.target.num_cached + _WORTH_A_WAIT
            if (
                end < len(other.tokens)
                and end < len(own := seq.comparable(request))
                and own[:end] == other.tokens[:end]
            ):
                return True
        return False

    def admit(self, request: Request) -> bool:
        """Gives the request a sequence slot. False if it must wait."""
        running = self.running
        if not self.fits(request, running):
            return False
        shared = max(seq.target.shared_prefix(seq.comparable(request)) for seq in self.sequences)
        seq = self._cache.sequence_for(request)
        self._admitted = sorted({*running.values(), seq}, key=lambda each: each.seq_id)
        seq.admit(request, shared)
        if self._cache.shares_pages:
            seq.trim()
        self._turns += 1
        seq.used_at = self._turns
        return True

    def borrow(self, num_tokens: int) -> ModelRunner:
        """Lend a runner of the target, whose KV cache the caller may fill with `num_tokens` until the next pass.

        If it has to be taken from a running request, that request is admitted again later.
        """
        seq = self._cache.least_missed(may_open=self._cache.shares_pages)
        runner = seq.lend()
        seq.filled = max(seq.filled, num_tokens)
        seq.last_prompt = num_tokens
        self._cache.evict(spared=[seq])
        return runner

    def keep_within_budget(self) -> None:
        """Bring the KV caches within their budget, by preempting the newest requests and evicting idle slots.

        A preempted request waits, and then prefills its tokens again.
        """
        while len(running := self.running) > 1 and self._claimed(running, 0) > self._budget:
            running[max(running, key=lambda request: request.called_at)].empty()
        self._cache.evict()

    def next_batch(self) -> dict[Request, SequenceSlot]:
        """Choose the requests for the next pass: those that are decoding, and about one chunk of prefill.

        The requests take turns at being first, and so at drafting first.
        """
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
        """Return the requests whose prefill doesn't fit in this pass.

        Passes alternate between preferring the oldest prompts and the shortest, so that neither kind starves.
        """
        uncached = {request: seq.target.num_uncached(request.tokens) for request, seq in running.items()}
        prefilling = [request for request in running if uncached[request]]
        self._oldest_first = not self._oldest_first
        if self._oldest_first:
            prefilling.sort(key=lambda request: request.called_at)
        else:
            prefilling.sort(key=uncached.__getitem__)
        rows = 0
        for index, request in enumerate(prefilling):
            if rows >= self.limits.widest_prefill:
                return prefilling[index:]
            rows += uncached[request]
        return []

    def _claimed(self, requests: Collection[Request], headroom: int) -> int:
        """Count the KV-cache slots that `requests` need to grow by `headroom` tokens each, if they shared none."""
        lengths = (len(request.tokens) + min(request.room, headroom) for request in requests)
        return sum(length + -length % self._unit for length in lengths)
