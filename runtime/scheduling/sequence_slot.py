"""The place of one request: its caches in target and draft, and the drafters that follow its text."""

from collections.abc import Callable, Mapping

from ...engines.backend import Backend
from ..decoding.draft import Drafter, NeuralDrafter
from ..decoding.model_runner import ModelRunner
from ..decoding.request import Request
from ..speculation.proposer import Proposer, ProposerStats


class SequenceSlot:
    """After its request has left, it keeps the caches for one that starts alike."""

    def __init__(
        self,
        seq_id: int,
        models: Mapping[str, Backend],
        drafters: Mapping[str, Drafter],
        draft_with: Callable[[ModelRunner], NeuralDrafter],
        experience: ProposerStats,
    ) -> None:
        self.seq_id, self._models = seq_id, models
        self._caches = {role: ModelRunner(backend, role, seq_id) for role, backend in models.items()}
        self.target = self._caches["target"]
        self._drafter = draft_with(self._caches["draft"]) if "draft" in models else None
        self.proposer = Proposer(drafters, self._drafter, self.target.limits, experience)
        self.request: Request | None = None
        self.last_prompt = 0  # its length
        self.used_at = 0
        self.filled = 0  # slots of the target's cache that take memory

    @property
    def needed(self) -> int:
        """Slots, for its request or for what that left."""
        return len(self.request.tokens) if self.request else self.target.num_cached

    def admit(self, request: Request) -> None:
        held = {role: self._caches[role].roll_back(ids) for role, ids in self._as_read(request.tokens).items()}
        request.begin(reused=held["target"])
        self.request, self.last_prompt = request, request.prompt_tokens

    def copy_from(self, other: "SequenceSlot", tokens: list[int]) -> None:
        """As much of `tokens` as the other's caches hold."""
        for role, ids in self._as_read(tokens).items():
            ours, count = self._caches[role], other._caches[role].reusable(ids)
            if count > ours.reusable(ids):
                ours.forget()
                self._models[role].copy(other.seq_id, self.seq_id, count)
                ours.assume(ids[:count])

    def release(self) -> None:
        self.filled, self.request = max(self.filled, self.needed), None

    def trim(self) -> None:
        """Give back the memory of slots that hold nothing."""
        for role, cache in self._caches.items():
            self._models[role].trim(self.seq_id, cache.num_cached)
        self.filled = self.needed

    def empty(self) -> None:
        self.request = None
        for cache in self._caches.values():
            cache.forget()
        self.trim()

    def _as_read(self, tokens: list[int]) -> dict[str, list[int]]:
        return {"target": tokens} | ({"draft": self._drafter.as_read(tokens)} if self._drafter else {})
