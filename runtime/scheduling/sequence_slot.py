"""The place of one running request: its KV caches in target and draft, and its proposer."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from ...engines.backend import Backend
from ..decoding.model_runner import ModelRunner
from ..decoding.request import Request
from ..decoding.scope import Scope, Turn
from ..images.rows import without_images
from ..speculation.proposer import Proposer
from .stored_prompt import PromptStore, StoredPrompt

_MOST_TURNS = 8  # of an anonymous conversation, so many of the latest can be gone back to


class _HeldTurn(NamedTuple):
    """The first `tokens` of the KV cache are those of a turn and one of its answers."""

    turn: Turn
    choice: int
    tokens: int


class SequenceSlot:
    """After its request has left, it keeps the KV caches for one that has the same prefix and may read it."""

    def __init__(
        self,
        seq_id: int,
        models: Mapping[str, Backend],
        runners: Mapping[str, ModelRunner],
        proposer: Proposer,
        store: PromptStore | None,
    ) -> None:
        """`models` and `runners` are by role."""
        self.seq_id = seq_id
        self.target = runners["target"]
        self.proposer = proposer
        self.request: Request | None = None
        self.last_prompt = 0  # its length
        self.used_at = 0
        self.filled = 0  # slots of the target's KV cache that take memory
        self.floor = 0  # of its `priority`
        self.borrowed = 0  # leading slots whose pages it took from another
        self.stored: StoredPrompt | None = None  # its request's prompt on disk
        self._store = store
        self._models = models
        self._runners = runners
        self._scope = Scope()  # of all that it holds
        self._turns: list[_HeldTurn] = []

    @property
    def needed(self) -> int:
        """Slots of the KV cache, for its request or for what that left."""
        return len(self.request.tokens) if self.request else self.target.num_cached

    @property
    def priority(self) -> int:
        """See `PrefixCache`."""
        return self.floor + max(self.target.num_cached - self.borrowed, 0)

    def comparable(self, request: Request) -> list[int]:
        """The start of the request's tokens that may be compared with what this slot holds.

        Whatever is found there shows in counts and in time, so no other token may ever be.
        """
        tokens = request.up_to_next_logits
        if request.long_rope != self.target.long_rope:
            return tokens[:1]
        if request.scope == self._scope:
            return tokens
        known = 0
        if request.turn and request.scope.group == self._scope.group:
            repeated = (held.tokens for held in self._turns if request.turn.repeats(held.turn, held.choice))
            known = max(repeated, default=0)
        return tokens[: known + 1]  # the last of them is never reused

    def admit(self, request: Request, shared: int = 0) -> None:
        """See `ModelRunner.admit` for `shared`."""
        self._hand_to(request)
        tokens = request.up_to_next_logits
        self.stored = None
        if self._store and not request.scope.call:  # no later call could name an anonymous one's files
            self.stored = StoredPrompt(self._store, request, self._models["target"], self.target)
            self.stored.load()
        reused = self.target.admit(tokens, shared, self.stored.stops if self.stored else ())
        self._turns = _up_to(self._turns, reused)
        request.begin(reused)
        self.proposer.admit(request)
        self._with_draft(request, tokens, lambda draft, ids: draft.admit(ids, shared if ids is tokens else 0))
        self.last_prompt = request.prompt_tokens
        self.request = request

    def release(self) -> None:
        self.filled = max(self.filled, self.needed)
        request = self.request
        if request:
            self.proposer.release(request)
        if request and request.turn and request.finish_reason:
            self._turns = [*self._turns, _HeldTurn(request.turn, request.choice, len(request.tokens))][-_MOST_TURNS:]
        self.request = None

    def lend(self) -> ModelRunner:
        """The target's KV cache, to fill until the next pass. It counts as the generator's owner's."""
        self._forget()
        self.request = None
        self._scope = Scope()
        return self.target

    def copy_from(self, other: "SequenceSlot", request: Request) -> None:
        """Copy as much of the request's tokens as it may reuse of the other's KV caches."""

        def copy(role: str, ids: list[int]) -> None:
            runner = self._runners[role]
            count = other._runners[role].reusable(ids)
            if count > runner.reusable(ids):
                runner.forget()
                self._models[role].copy(other.seq_id, self.seq_id, count)
                runner.assume(ids[:count])

        self._hand_to(request)
        tokens = other.comparable(request)
        self._turns = []
        copy("target", tokens)
        self._turns = _up_to(other._turns, self.target.reusable(tokens))
        self._with_draft(request, tokens, lambda _, ids: copy("draft", ids))

    def switch_rope(self) -> None:
        """Call it when its request outgrows the short factors. All its tokens are then run again."""
        assert self.request
        self._forget()
        self.target.use_rope_for(len(self.request.tokens))

    def trim(self) -> None:
        """Give back the memory of slots that hold nothing."""
        for role, runner in self._runners.items():
            self._models[role].trim(self.seq_id, runner.num_cached)
        self.filled = self.needed

    def empty(self) -> None:
        self.request = None
        self._forget()
        self.trim()

    def _hand_to(self, request: Request) -> None:
        """Drops all that the request may not read."""
        if request.scope == self._scope and request.long_rope == self.target.long_rope:
            return
        tokens = self.comparable(request)
        if kept := self.target.roll_back(tokens):
            self._turns = _up_to(self._turns, kept)
            self._with_draft(request, tokens, ModelRunner.roll_back)
        else:
            self._forget()
            self.target.use_rope_for(len(request.tokens))
        self._scope = request.scope

    def _forget(self) -> None:
        self._turns = []
        self.target.forget()
        self.proposer.forget_sequence()

    def _with_draft(
        self, request: Request, tokens: list[int], action: Callable[[ModelRunner, list[int]], object]
    ) -> None:
        """Calls `action` with the draft's runner, if there is one, and the ids that it would hold for `tokens`."""
        if neural := self.proposer.neural:
            if request.tokens_for(neural) is not request.tokens:
                tokens = without_images(tokens)
            try:
                action(self._runners["draft"], neural.as_read(tokens))
            except Exception as error:
                self.proposer.give_up(request, error)


def _up_to(turns: list[_HeldTurn], tokens: int) -> list[_HeldTurn]:
    """For a KV cache of which only so many tokens stay."""
    return [held._replace(tokens=min(held.tokens, tokens)) for held in turns] if tokens else []
