"""The place of one running request: its KV caches in target and draft, and its proposer."""

from collections.abc import Mapping

from ...engines.backend import Backend
from ..decoding.model_runner import ModelRunner
from ..decoding.request import Request
from ..speculation.proposer import Proposer


class SequenceSlot:
    """After its request has left, it keeps the KV caches for one that has the same prefix."""

    def __init__(
        self, seq_id: int, models: Mapping[str, Backend], runners: Mapping[str, ModelRunner], proposer: Proposer
    ) -> None:
        """`models` and `runners` are by role."""
        self.seq_id = seq_id
        self.target = runners["target"]
        self.proposer = proposer
        self.request: Request | None = None
        self.last_prompt = 0  # its length
        self.used_at = 0
        self.filled = 0  # slots of the target's KV cache that take memory
        self._models = models
        self._runners = runners

    @property
    def needed(self) -> int:
        """Slots of the KV cache, for its request or for what that left."""
        return len(self.request.tokens) if self.request else self.target.num_cached

    def admit(self, request: Request, shared: int = 0) -> None:
        """See `ModelRunner.admit` for `shared`."""
        tokens = request.up_to_next_logits
        reused = {
            role: self._runners[role].admit(ids, shared if ids is tokens else 0)
            for role, ids in self._as_read(tokens).items()
        }
        request.begin(reused["target"])
        self.proposer.admit(request)
        self.last_prompt = request.prompt_tokens
        self.request = request

    def release(self) -> None:
        self.filled = max(self.filled, self.needed)
        self.request = None

    def copy_from(self, other: "SequenceSlot", tokens: list[int]) -> None:
        """Copy as much of `tokens` as the other's KV caches hold."""
        for role, ids in self._as_read(tokens).items():
            runner = self._runners[role]
            count = other._runners[role].reusable(ids)
            if count > runner.reusable(ids):
                runner.forget()
                self._models[role].copy(other.seq_id, self.seq_id, count)
                runner.assume(ids[:count])

    def trim(self) -> None:
        """Give back the memory of slots that hold nothing."""
        for role, runner in self._runners.items():
            self._models[role].trim(self.seq_id, runner.num_cached)
        self.filled = self.needed

    def empty(self) -> None:
        self.request = None
        for runner in self._runners.values():
            runner.forget()
        self.trim()

    def _as_read(self, tokens: list[int]) -> dict[str, list[int]]:
        """By role: the ids that each model's KV cache would hold for `tokens`."""
        ids = {"target": tokens}
        if self.proposer.neural:
            ids["draft"] = self.proposer.neural.as_read(tokens)
        return ids
