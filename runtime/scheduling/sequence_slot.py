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

_MOST_TURNS = 8  # how many of an anonymous conversation's latest turns a request can resume from


class _HeldTurn(NamedTuple):
    """A record that the first `tokens` of the KV cache came from an anonymous turn and its answer `choice`."""

    turn: Turn
    choice: int
    tokens: int


class SequenceSlot:
    """Holds one running request's KV caches, in the target and the draft, and its proposer.

    After the request has left, the slot keeps the KV caches for a later one that has the same prefix and may read it.
    """

    def __init__(
        self,
        seq_id: int,
        models: Mapping[str, Backend],
        runners: Mapping[str, ModelRunner],
        proposer: Proposer,
        store: PromptStore | None,
    ) -> None:
        """`models` and `runners` are keyed by role: "target", and "draft" if there is one."""
        self.seq_id = seq_id
        self.target = runners["target"]
        self.proposer = proposer
        self.request: Request | None = None
        self.last_prompt = 0  # the length of the last prompt, in tokens
        self.used_at = 0
        self.filled = 0  # slots of the target's KV cache that take memory
        self.floor = 0  # the base of its `priority`
        self.borrowed = 0  # leading slots whose pages it took from another
        self.stored: StoredPrompt | None = None  # its request's prompt on disk
        self._store = store
        self._models = models
        self._runners = runners
        self._scope = Scope()  # of all that it holds
        self._turns: list[_HeldTurn] = []

    @property
    def needed(self) -> int:
        """The number of KV-cache slots that its request needs, or, when it is idle, that are still cached."""
        return len(self.request.tokens) if self.request else self.target.num_cached

    @property
    def priority(self) -> int:
        """`floor` plus the tokens that this slot alone holds. `PrefixCache` evicts the lowest priority first."""
        return self.floor + max(self.target.num_cached - self.borrowed, 0)

    def comparable(self, request: Request) -> list[int]:
        """Return the leading tokens of `request` that may be compared with what this slot holds.

        A match shows in the request's token counts and timing, and would reveal what another scope has cached. So no
        other tokens may ever be compared.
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
        """Give this slot to `request`, reusing as much of its prompt as is cached here or on disk.

        `shared` is how many of its leading tokens an earlier text had too: see `ModelRunner.admit`.
        """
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
        """Empty the slot and return the target's runner, whose KV cache the caller may fill until the next pass.

        What it then holds belongs to the scope of the generator's owner.
        """
        self._forget()
        self.request = None
        self._scope = Scope()
        return self.target

    def copy_from(self, other: "SequenceSlot", request: Request) -> None:
        """Copy from the KV caches of `other` the longest prefix of the request's tokens that it may reuse."""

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
        """Switch to long RoPE's long factors, when the request outgrows the short ones. All its tokens run again."""
        assert self.request
        self._forget()
        self.target.use_rope_for(len(self.request.tokens))

    def trim(self) -> None:
        """Give back the memory of the KV-cache slots that hold no token."""
        for role, runner in self._runners.items():
            self._models[role].trim(self.seq_id, runner.num_cached)
        self.filled = self.needed

    def empty(self) -> None:
        self.request = None
        self._forget()
        self.trim()

    def _hand_to(self, request: Request) -> None:
        """Move the slot to the request's scope, and drop everything in it that the request may not read."""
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
    """Return `turns` limited to the first `tokens` of a KV cache, for when the rest of that is dropped."""
    return [held._replace(tokens=min(held.tokens, tokens)) for held in turns] if tokens else []
