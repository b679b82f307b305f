"""Running a model for one sequence, and keeping the record of which tokens its KV cache holds."""

from collections.abc import Iterator, Sequence

import numpy as np

from ...engines.backend import Backend, Floats, ForwardInput, Scores
from ...errors import ForedraftError
from .draft import Draft
from .save_points import SavePoints
from .token_sequence import Bookmark

_NO_DRAFT = Draft()


class ModelRunner:
    """Callers give the whole sequence each time, and only what the KV cache lacks is run.

    That one rule covers prefill, rollback, a drafter's catching up, and recovery after an abandoned call. The
    record is shortened before a pass and extended after it, so it is true wherever an interrupt lands.
    """

    def __init__(self, backend: Backend, role: str, seq_id: int = 0) -> None:
        backend.open(seq_id)
        self.limits = backend.limits
        self.cold_passes = 0
        self.long_rope = False  # of all that is cached
        self._backend = backend
        self._seq_id = seq_id
        self._role = role
        self._cached: list[int] = []
        self._agreed = Bookmark()  # the tokens before it are in the KV cache
        self._states = backend.states
        self._save_points = self._states and SavePoints(self._states, seq_id)
        self._settles_to: int | None = None

    @property
    def num_cached(self) -> int:
        return len(self._cached)

    @property
    def keeps_states(self) -> bool:
        """True if it has recurrent or sliding layers, which can't go back to just any token."""
        return self._states is not None

    def reusable(self, tokens: list[int]) -> int:
        """How many leading tokens need not be run again. The last always is, for its logits."""
        shared = self.shared_prefix(tokens)
        return self._states.resumable(self._seq_id, shared) if self._states else shared

    def shared_prefix(self, tokens: list[int]) -> int:
        """As `reusable`, if a pass could start anywhere, as it can without recurrent or sliding layers."""
        cached = self._cached
        shared = max(min(len(cached), len(tokens) - 1), 0)
        first = self._agreed.place_in(tokens)
        if first < shared and cached[first:shared] != tokens[first:shared]:
            shared = first + common_prefix(cached[first:shared], tokens[first:shared])
        self._agreed = Bookmark(tokens, shared)
        return shared

    def num_uncached(self, tokens: list[int]) -> int:
        """How many tokens before the last one the KV cache lacks."""
        return len(tokens) - 1 - self.reusable(tokens)

    def holds(self, tokens: list[int]) -> bool:
        """True if the KV cache has all of `tokens`, the last one too."""
        last = len(tokens) - 1
        return len(self._cached) > last and self._cached[last] == tokens[last] and self.reusable(tokens) == last

    def admit(self, tokens: list[int], shared: int = 0) -> int:
        """As `roll_back`, for a new prompt. An earlier text, in any sequence, began with `shared` of its tokens."""
        shared = max(shared, self.shared_prefix(tokens))
        start = self.roll_back(tokens)
        if self._save_points:
            self._save_points.plan(start, shared, len(tokens))
        return start

    def expect_changes_from(self, slot: int) -> None:
        """Until further notice, tokens from `slot` on may be taken back although they are no guesses."""
        self._settles_to = slot

    def fits_one_pass(self, tokens: list[int]) -> bool:
        """True if all that is not cached, the last token too, is one chunk of prefill."""
        return self._chunk_end(self.reusable(tokens), len(tokens)) == len(tokens)

    def prefill_chunk(self, tokens: list[int]) -> ForwardInput:
        """The input for as many uncached tokens as one pass takes. Whoever runs it must `record` it."""
        start = self.roll_back(tokens)
        return self._with_unsettled(ForwardInput.chain(start, tokens[start : self._chunk_end(start, len(tokens) - 1)]))

    def scoring_chunk(self, tokens: list[int], first: int) -> ForwardInput:
        """As `prefill_chunk`, with logits for every row. It starts at `first`, and the KV cache holds all before."""
        self.roll_back(tokens[: first + 1])
        end = self._chunk_end(first, min(len(tokens) - 1, first + self.limits.widest_pass))
        return self._with_unsettled(ForwardInput.chain(first, tokens[first:end], end - first))

    def verify_input(self, tokens: list[int], draft: Draft) -> ForwardInput:
        """The input for the pass of `score`, where the uncached tokens fit beside the draft. `record` it likewise."""
        start = self.roll_back(tokens)
        new = tokens[start:]
        if not draft.tokens:
            return self._with_unsettled(ForwardInput.chain(start, new))
        parents = [*range(-1, len(new) - 1), *[len(new) + parent for parent in draft.parents]]
        guesses = len(draft.tokens)
        return self._with_unsettled(ForwardInput(start, [*new, *draft.tokens], parents, 1 + guesses, guesses))

    def with_rope(self, planned: ForwardInput) -> ForwardInput:
        """As the backend must be given it."""
        return planned._replace(long_rope=True) if self.long_rope else planned

    def record(self, done: ForwardInput, scores: Scores, has_draft: bool) -> None:
        """A pass with no draft is committed whole. One with a draft waits for `keep`."""
        self._check(done, scores)
        if not has_draft:
            self._commit(range(len(done.tokens)))

    def keep(self, draft: Draft, nodes: Sequence[int]) -> None:
        """Commit the pass just scored, with these accepted nodes of its draft. The next overwrites the rest."""
        if draft.tokens:
            trunk = len(self._last.tokens) - len(draft.tokens)
            self._commit([*range(trunk), *[trunk + node for node in nodes]])

    def prefill(self, tokens: list[int]) -> None:
        """Cache all but the last of `tokens`."""
        while self.roll_back(tokens) < len(tokens) - 1:
            self._run(self.prefill_chunk(tokens))

    def score(self, tokens: list[int], draft: Draft = _NO_DRAFT) -> Scores:
        """Scores the last of `tokens` in row 0, and node n of `draft` in row n + 1."""
        widest = self.limits.widest_pass if draft.tokens else self.limits.widest_prefill
        while self.num_uncached(tokens) + len(draft.tokens) >= widest:
            self._run(self.prefill_chunk(tokens))
        return self._run(self.verify_input(tokens, draft))

    def score_path(self, tokens: list[int], path: Sequence[int]) -> Scores:
        """Scores the token that ends `tokens` and then `path`. The path stays cached, for a longer one to build on."""
        if self._states:
            return self._score_path_from_state(tokens, path)
        start = self.reusable(tokens)
        if len(tokens) - start + len(path) > self.limits.widest_prefill:
            self.prefill(tokens)
            start = len(tokens) - 1
        new = [*tokens[start:], *path]
        kept = common_prefix(self._cached[start : start + len(new) - 1], new)
        del self._cached[start + kept :]
        return self._run(ForwardInput.chain(start + kept, new[kept:]))

    def score_tree(self, tokens: list[int], nodes: Sequence[int], parents: Sequence[int], num_logits: int) -> Scores:
        """Scores the last `num_logits` nodes of a tree that follows `tokens`, in one pass with a few uncached ones.

        Node n runs in slot `len(tokens) + n`. None of them is committed.
        """
        if self.holds(tokens):
            del self._cached[len(tokens) :]
            return self._forward(ForwardInput(len(tokens), tuple(nodes), tuple(parents), num_logits, len(nodes)))
        if self.num_uncached(tokens) + len(nodes) >= self.limits.widest_pass:
            self.prefill(tokens)
        planned = self.verify_input(tokens, Draft(nodes, parents))
        scores = self._forward(planned._replace(num_logits=num_logits))
        self._commit(range(len(tokens) - planned.start))
        return scores

    def score_each(self, tokens: list[int], first: int = 0) -> Iterator[tuple[Scores, int]]:
        """The scores and row that follow each of `tokens` from index `first` on. Each is valid until the next."""
        self.use_rope_for(len(tokens))
        self.prefill(tokens[: first + 1])
        for start in range(first, len(tokens), self.limits.widest_pass):
            chunk = tokens[start : start + self.limits.widest_pass]
            scores = self._forward(ForwardInput.chain(start, chunk, len(chunk)))
            self._commit(range(len(chunk)))
            yield from ((scores, row) for row in range(len(chunk)))

    def all_logits(self, tokens: list[int]) -> Floats:
        """[tokens, vocabulary]"""
        logits = np.empty((len(tokens), self.limits.vocabulary), np.float32)
        for index, (scores, row) in enumerate(self.score_each(tokens)):
            logits[index] = scores.logits(row)
        return logits

    def roll_back(self, tokens: list[int]) -> int:
        """Keep only what is `reusable`, and return how much that is."""
        start = self.reusable(tokens)
        del self._cached[start:]
        if start < self._agreed.length:
            self._agreed = Bookmark(tokens, start)
        return start

    def use_rope_for(self, length: int) -> None:
        """Chooses long RoPE's factors for a sequence of this length. A change voids the KV cache."""
        long_rope = 0 < self.limits.short_rope_length < length
        if long_rope != self.long_rope:
            self.forget()
            self.long_rope = long_rope

    def forget(self) -> None:
        self._agreed = Bookmark()
        self._cached = []
        if self._save_points:
            self._save_points.clear()

    def assume(self, tokens: list[int]) -> None:
        """Record that these were copied into the KV cache from another."""
        self.forget()
        self._cached = tokens

    def _score_path_from_state(self, tokens: list[int], path: Sequence[int]) -> Scores:
        """The last of `tokens` stays unsettled with the path, since it is run again when the path is empty."""
        whole = [*tokens, *path]
        while self.num_uncached(whole) >= self.limits.widest_prefill:
            self._run(self._with_unsettled(self.prefill_chunk(whole), settled=len(tokens) - 1))
        return self._run(self._with_unsettled(self.verify_input(whole, _NO_DRAFT), settled=len(tokens) - 1))

    def _chunk_end(self, start: int, end: int) -> int:
        end = min(end, start + self.limits.widest_prefill)
        return self._save_points.chunk_end(start, end) if self._save_points else end

    def _with_unsettled(self, planned: ForwardInput, settled: int | None = None) -> ForwardInput:
        """Tells a recurrent model what it must not fold into its state: at least all after the first `settled`."""
        if not self._save_points:
            return planned
        end = planned.start + len(planned.tokens)
        limits = (end - planned.num_guesses, settled, self._settles_to, self._save_points.first_ahead)
        return planned._replace(num_guesses=end - min(limit for limit in limits if limit is not None))

    def _run(self, planned: ForwardInput) -> Scores:
        scores = self._forward(planned)
        if planned.num_logits == 1:
            self._commit(range(len(planned.tokens)))
        return scores

    def _forward(self, planned: ForwardInput) -> Scores:
        scores = self._backend.forward({self._seq_id: self._for_graph(planned)})[self._seq_id]
        self._check(planned, scores)
        return scores

    def _for_graph(self, planned: ForwardInput) -> ForwardInput:
        """A draft's vocabulary may be the shorter. Any id will do for a token it lacks, since the target checks."""
        planned = self.with_rope(planned)
        size = self.limits.vocabulary
        if max(planned.tokens) < size:
            return planned
        return planned._replace(tokens=[token if token < size else 0 for token in planned.tokens])

    def _check(self, done: ForwardInput, scores: Scores) -> None:
        if not scores.finite:
            self.forget()  # a NaN spreads through the KV cache
            raise ForedraftError(
                f"The {self._role} model's logits are not finite: its activations overflowed. Export it again in "
                "a precision with more range (bf16 in place of fp16, else fp32), and check its weights. On `cpu`, "
                "FOREDRAFT_KERNELS=off gives its KV cache the range of float32."
            )
        self._last = done
        self.cold_passes += scores.cold

    def _commit(self, rows: Sequence[int]) -> None:
        last = self._last
        self._backend.commit(self._seq_id, last.start, rows)
        self._cached += [last.tokens[row] for row in rows]
        if self._save_points:
            self._save_points.reached(len(self._cached))


def common_prefix(one: Sequence[int], other: Sequence[int]) -> int:
    """How many leading tokens the two share."""
    length = 0
    most = min(len(one), len(other))
    while length < most and one[length] == other[length]:
        length += 1
    return length
