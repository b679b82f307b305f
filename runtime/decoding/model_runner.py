"""One sequence of a backend, with the record of which tokens its KV cache holds."""

from collections.abc import Iterator, Sequence

import numpy as np

from ...engines.backend import Backend, Floats, ForwardInput, Scores
from ...errors import ForedraftError
from .draft import Draft

_NO_DRAFT = Draft()


class ModelRunner:
    """Callers give the whole sequence each time, and only what the cache lacks is run.

    That one move is prefill, rollback, a drafter's catching up, and recovery after an abandoned call. The
    record is shortened before a pass and extended after it, so it is true wherever an interrupt lands.

    A list of tokens that is given again must only have grown. It is then compared from where it last was,
    so that a step costs the same however long the sequence is.
    """

    def __init__(self, backend: Backend, role: str, seq_id: int = 0) -> None:
        backend.open(seq_id)
        self._backend = backend
        self._seq_id = seq_id
        self._role = role
        self._cached: list[int] = []
        self._compared: tuple[list[int], int] = ([], 0)  # a list, and how many of its tokens the cache holds
        self.limits = backend.limits
        self._ids = backend.limits.vocabulary * (2 if backend.limits.is_head else 1)  # see `graph_io.ahead`
        self.cold_passes = 0

    @property
    def num_cached(self) -> int:
        return len(self._cached)

    def reusable(self, tokens: list[int]) -> int:
        """How many leading tokens need not be run again. The last always is, for its logits."""
        cached, (source, agreed) = self._cached, self._compared
        shared = max(min(len(cached), len(tokens) - 1), 0)
        first = agreed if source is tokens else 0
        if first < shared and cached[first:shared] != tokens[first:shared]:
            shared = next(index for index in range(first, shared) if cached[index] != tokens[index])
        self._compared = tokens, shared
        return shared

    def num_uncached(self, tokens: list[int]) -> int:
        """How many must be read before the last."""
        return len(tokens) - 1 - self.reusable(tokens)

    def prefill_chunk(self, tokens: list[int]) -> ForwardInput:
        """The pass that takes as much of the backlog as one can. Whoever runs it must `record` it."""
        start = self.roll_back(tokens)
        chunk = tokens[start : min(start + self.limits.widest_prefill, len(tokens) - 1)]
        return ForwardInput.chain(start, chunk)

    def scoring(self, tokens: list[int], draft: Draft) -> ForwardInput:
        """Likewise, for the pass of `score`, where the backlog fits beside the draft."""
        start = self.roll_back(tokens)
        new = tokens[start:]
        if not draft.tokens:
            return ForwardInput.chain(start, new)
        parents = [*range(-1, len(new) - 1), *[len(new) + parent for parent in draft.parents]]
        return ForwardInput(start, [*new, *draft.tokens], parents, 1 + len(draft.tokens))

    def record(self, done: ForwardInput, scores: Scores) -> None:
        """A pass with no draft is committed whole. One with a draft waits for `keep`."""
        self._check(done, scores)
        if done.num_logits == 1:
            self._commit(range(len(done.tokens)))

    def score(self, tokens: list[int], draft: Draft = _NO_DRAFT) -> Scores:
        """Scores the last of `tokens` in row 0, and node n of `draft` in row n + 1."""
        widest = self.limits.widest_pass if draft.tokens else self.limits.widest_prefill
        while self.num_uncached(tokens) + len(draft.tokens) >= widest:
            self._run(self.prefill_chunk(tokens))
        return self._run(self.scoring(tokens, draft))

    def prefill(self, tokens: list[int]) -> None:
        """Cache all but the last of `tokens`."""
        while self.roll_back(tokens) < len(tokens) - 1:
            self._run(self.prefill_chunk(tokens))

    def score_path(self, tokens: list[int], path: Sequence[int]) -> Scores:
        """Scores the last of `tokens` and then `path`, which stays in the cache for a longer path to build on."""
        start, cached = self.reusable(tokens), self._cached
        if len(tokens) - start + len(path) > self.limits.widest_prefill:
            self.prefill(tokens)
            start = len(tokens) - 1
        new = [*tokens[start:], *path]
        held = self.agreeing(start, new[:-1])
        del cached[start + held :], new[:held]
        return self._run(ForwardInput.chain(len(cached), new))

    def score_tree(self, tokens: list[int], nodes: Sequence[int], parents: Sequence[int], num_logits: int) -> Scores:
        """Scores the last `num_logits` nodes of a tree that follows `tokens`, in one pass with any short backlog.

        Node n runs in slot `len(tokens) + n`. None of them is committed.
        """
        if self.holds(tokens):
            del self._cached[len(tokens) :]
            return self._forward(ForwardInput(len(tokens), tuple(nodes), tuple(parents), num_logits))
        if self.num_uncached(tokens) + len(nodes) >= self.limits.widest_pass:
            self.prefill(tokens)
        planned = self.scoring(tokens, Draft(nodes, parents))
        scores = self._forward(planned._replace(num_logits=num_logits))
        self._commit(range(len(tokens) - planned.start))
        return scores

    def holds(self, tokens: list[int]) -> bool:
        """True if the cache has all of `tokens`, the last one too."""
        last = len(tokens) - 1
        return len(self._cached) > last and self._cached[last] == tokens[last] and self.reusable(tokens) == last

    def agreeing(self, start: int, tokens: Sequence[int]) -> int:
        """How many of `tokens` the cache holds from slot `start` on."""
        cached = self._cached
        held, most = 0, min(len(cached) - start, len(tokens))
        while held < most and cached[start + held] == tokens[held]:
            held += 1
        return held

    def score_ahead(self, tokens: list[int], rows: Sequence[int], num_logits: int) -> Scores:
        """Runs `rows` in the place of the last of `tokens`, in one pass with any short backlog. None is cached."""
        if self.num_uncached(tokens) + len(rows) > self.limits.widest_pass:
            self.prefill(tokens)
        start = self.roll_back(tokens)
        scores = self._run(ForwardInput.chain(start, [*tokens[start:-1], *rows], num_logits))
        if num_logits > 1:
            self._commit(range(len(tokens) - 1 - start))
        del self._cached[len(tokens) - 1 :]
        return scores

    def score_state(self, slot: int, rows: int) -> Scores:
        """For a head that has no cache, and reads one of the target's states."""
        scores = self._run(ForwardInput.chain(slot, [0] * rows, rows))
        self.forget()
        return scores

    def keep(self, draft: Draft, nodes: Sequence[int]) -> None:
        """Commit the pass just scored, with these accepted nodes of its draft. The next overwrites the rest."""
        if draft.tokens:
            trunk = len(self._last.tokens) - len(draft.tokens)
            self._commit([*range(trunk), *[trunk + node for node in nodes]])

    def score_each(self, tokens: list[int], first: int = 0) -> Iterator[tuple[Scores, int]]:
        """The scores and row that follow each of `tokens` from index `first` on. Each is valid until the next."""
        self.prefill(tokens[: first + 1])
        for start in range(first, len(tokens), self.limits.widest_pass):
            chunk = tokens[start : start + self.limits.widest_pass]
            scores = self._run(ForwardInput.chain(start, chunk, len(chunk)))
            if len(chunk) > 1:
                self._commit(range(len(chunk)))
            yield from ((scores, row) for row in range(len(chunk)))

    def all_logits(self, tokens: list[int]) -> Floats:
        logits = np.empty((len(tokens), self.limits.vocabulary), np.float32)
        for index, (scores, row) in enumerate(self.score_each(tokens)):
            logits[index] = scores.logits(row)
        return logits

    def forget(self) -> None:
        self._compared = [], 0
        self._cached = []

    def assume(self, tokens: list[int]) -> None:
        """These were copied into the cache from another."""
        self.forget()
        self._cached = tokens

    def roll_back(self, tokens: list[int]) -> int:
        """Keep only what is `reusable`, and return how much that is."""
        start = self.reusable(tokens)
        del self._cached[start:]
        return start

    def _run(self, planned: ForwardInput) -> Scores:
        scores = self._forward(planned)
        if planned.num_logits == 1:
            self._commit(range(len(planned.tokens)))
        return scores

    def _forward(self, planned: ForwardInput) -> Scores:
        given = planned
        if max(planned.tokens) >= (size := self._ids):
            # A draft's vocabulary may be the shorter. Any stand-in will do, since the target checks the result.
            given = planned._replace(tokens=[token if token < size else 0 for token in planned.tokens])
        scores = self._backend.forward({self._seq_id: given})[self._seq_id]
        self._check(planned, scores)
        return scores

    def _check(self, done: ForwardInput, scores: Scores) -> None:
        if not scores.finite:
            self.forget()  # a NaN spreads through the cache
            raise ForedraftError(
                f"The {self._role} model's logits are not finite: its activations overflowed. Export it again in "
                "a precision with more range (bf16 in place of fp16, else fp32), and check its weights."
            )
        self._last = done
        self.cold_passes += scores.cold

    def _commit(self, rows: Sequence[int]) -> None:
        start, tokens, _, _ = self._last
        self._backend.commit(self._seq_id, start, rows)
        self._cached += [tokens[row] for row in rows]
