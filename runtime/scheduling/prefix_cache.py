"""The sequence slots as a cache of prefixes: which one a request gets, and which is emptied when memory is short."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from ...engines.backend import Backend
from ..decoding.request import Request
from .sequence_slot import SequenceSlot

_REWRITTEN = 4  # tokens at a prompt's end that a template may write differently in the next turn


class CacheBudget(NamedTuple):
    tokens: int  # in all KV caches of the target. It is at least a context
    # The bytes that each model may keep. This replaces `tokens` where sequences share pages.
    page_bytes: Mapping[str, int]
    spare_sequences: int = 0  # slots beside those that run


class PrefixCache:
    """Owns the sequence slots, and chooses which one a request gets and which ones are evicted.

    Slots are opened as they are needed. Eviction is by GreedyDual, so what is costly to recompute stays longest: a
    slot's priority is the number of tokens that it alone holds, plus the last priority that was evicted before its use.
    So a long document outlasts short chats until as many tokens of those have been lost.
    """

    def __init__(
        self, models: Mapping[str, Backend], open_sequence: Callable[[int], SequenceSlot], budget: CacheBudget
    ) -> None:
        self.sequences = [open_sequence(0)]
        self.shares_pages = models["target"].cache_bytes is not None
        self._models = models
        self._limits = models["target"].limits
        self._open_sequence = open_sequence
        self._budget = budget
        spare = min(budget.spare_sequences, *(model.limits.spare_sequences for model in models.values()))
        self._most_sequences = self._limits.sequences + spare
        self._floor = 0  # the priority of the last slot that was evicted

    def sequence_for(self, request: Request) -> SequenceSlot:
        """Return a free sequence slot for `request`, which holds the longest cached prefix that it may reuse."""
        prefixes = {seq: seq.target.reusable(seq.comparable(request)) for seq in self.sequences}
        source = max(self.sequences, key=lambda seq: (prefixes[seq], not seq.request))
        prefix = prefixes[source]
        if not source.request and self._may_overwrite(source, prefix, len(request.up_to_next_logits)):
            source.floor = self._floor
            return source
        if 2 * prefix > source.target.num_cached:
            source.floor = self._floor
        seq = self.least_missed(may_open=True)
        if self._limits.copies and prefix > prefixes.get(seq, 0):
            seq.filled = max(seq.filled, prefix)
            self.evict(spared=(source, seq))
            seq.copy_from(source, request)
        seq.borrowed = prefix if self.shares_pages else 0
        return seq

    def least_missed(self, may_open: bool = False) -> SequenceSlot:
        """Return the sequence slot that is cheapest to overwrite. It has a running request only if all slots do.

        With `may_open`, a new slot is opened instead of overwriting one, while the limit allows.
        """
        seq = min(self.sequences, key=lambda seq: (bool(seq.request), bool(seq.target.num_cached), seq.priority))
        if may_open and (seq.request or seq.target.num_cached) and len(self.sequences) < self._most_sequences:
            seq = self._open_sequence(len(self.sequences))
            self.sequences.append(seq)
        elif seq.target.num_cached:
            self._floor = max(self._floor, seq.priority)
        seq.floor = self._floor
        return seq

    def evict(self, spared: Collection[SequenceSlot] = ()) -> None:
        """Empties slots that have no request, while the caches are over their budget."""
        if not self._is_over_budget():
            return
        for seq in self.sequences:
            if seq.filled > seq.needed and seq not in spared:
                seq.trim()
        idle = [seq for seq in self.sequences if seq.filled and not seq.request and seq not in spared]
        for seq in sorted(idle, key=lambda seq: (seq.priority, seq.used_at)):
            if not self._is_over_budget():
                return
            self._floor = max(self._floor, seq.priority)
            seq.empty()

    def _may_overwrite(self, idle: SequenceSlot, prefix: int, num_tokens: int) -> bool:
        """Whether a request with `num_tokens` tokens should take over the `idle` slot, which holds `prefix` of them.

        It should if it is the next turn of that slot's own conversation. It also should if the prefix is most of what
        the slot holds, and can't be copied to another slot.
        """
        cached = idle.target.num_cached
        if prefix >= min(cached, max(idle.last_prompt - _REWRITTEN, idle.last_prompt / 2)):
            return True
        if self.shares_pages:
            return False
        in_use = sum(seq.needed for seq in self.sequences if seq.request)
        if in_use + cached + num_tokens > self._budget.tokens and 2 * prefix > cached:
            return True
        return not self._limits.copies and 2 * prefix > cached

    def _is_over_budget(self) -> bool:
        if self.shares_pages:
            return any((self._models[role].cache_bytes or 0) > most for role, most in self._budget.page_bytes.items())
        for seq in self.sequences:
            seq.filled = max(seq.filled, seq.needed)
        return sum(seq.filled for seq in self.sequences) > self._budget.tokens
