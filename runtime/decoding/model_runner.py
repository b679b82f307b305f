"""Running a model for one sequence, and keeping the record of which tokens its KV cache holds."""

from collections.abc import Iterator, Sequence

import numpy as np

from ...engines.backend import Backend, Floats, ForwardInput, Scores
from ...errors import ForedraftError
from ..images.rows import first_image_row
from .draft import Draft
from .passes import Passes, Wanted, run
from .save_points import SavePoints
from .token_sequence import Bookmark

_NO_DRAFT = Draft()
_COMPARED_AT_ONCE = 128  # tokens


class ModelRunner:
    """Runs a model for one sequence, and records which tokens its KV cache holds.

    Callers give the whole sequence each time, and only what the KV cache lacks is run. That one rule covers prefill,
    rollback, a drafter's catching up, and recovery after an abandoned call. The record is shortened before a pass and
    extended after it, so it is true wherever an interrupt lands.

    A pass is planned, run and recorded. The decoding step does those separately for the target. The methods that return
    `Passes` do all three, for drafts and for checks.
    """

    def __init__(self, backend: Backend, role: str, seq_id: int = 0) -> None:
        backend.open(seq_id)
        self.limits = backend.limits
        self.cold_passes = 0
        self.long_rope = False  # whether the cached tokens were rotated by long RoPE's long factors
        self._backend = backend
        self.seq_id = seq_id
        self._role = role
        self._cached: list[int] = []
        self._agreed = Bookmark()  # the tokens before it are in the KV cache
        self._states = backend.states
        self._save_points = self._states and SavePoints(self._states, seq_id)
        self._settles_to: int | None = None
        self._stops: Sequence[int] = ()

    @property
    def num_cached(self) -> int:
        return len(self._cached)

    @property
    def keeps_states(self) -> bool:
        """Whether the model has recurrent or sliding layers, which can't roll back to just any token."""
        return self._states is not None

    def reusable(self, tokens: list[int]) -> int:
        """Count the leading `tokens` that need not be run again. The last token is always run, for its logits."""
        shared = self.shared_prefix(tokens)
        return self._states.resumable(self.seq_id, shared) if self._states else shared

    def shared_prefix(self, tokens: list[int]) -> int:
        """Count the leading `tokens`, never including the last, that match those in the KV cache.

        With recurrent or sliding layers, `reusable` may be less, since a pass can't start at just any token.
        """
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

    def admit(self, tokens: list[int], shared: int = 0, stops: Sequence[int] = ()) -> int:
        """Start on a new prompt: roll back to its reusable prefix, and return the length of that.

        This also plans where to save states. `shared` is how many of the prompt's leading tokens an earlier text, in
        any sequence, had too. A chunk of the prefill ends at each of `stops`.
        """
        self._stops = stops
        shared = max(shared, self.shared_prefix(tokens))
        start = self.roll_back(tokens)
        if self._save_points:
            self._save_points.plan(start, shared, len(tokens))
        return start

    def expect_changes_from(self, slot: int) -> None:
        """Keep the tokens from `slot` on unsettled until further notice: they aren't guesses, but may be taken back."""
        self._settles_to = slot

    def fits_one_pass(self, tokens: list[int]) -> bool:
        """True if all that is not cached, the last token too, is one chunk of prefill."""
        return self._chunk_end(tokens, self.reusable(tokens), len(tokens)) == len(tokens)

    def plan_prefill(self, tokens: list[int]) -> ForwardInput:
        """Plan a pass over as many uncached `tokens` as one chunk of prefill takes, but never the last token."""
        start = self.roll_back(tokens)
        return self._plan(ForwardInput.chain(start, tokens[start : self._chunk_end(tokens, start, len(tokens) - 1)]))

    def plan_scoring(self, tokens: list[int], first: int) -> ForwardInput:
        """Plan a chunk of prefill that starts at index `first` and returns logits for every row.

        The KV cache must hold all the tokens before `first`.
        """
        self.roll_back(tokens[: first + 1])
        end = self._chunk_end(tokens, first, min(len(tokens) - 1, first + self.limits.widest_pass))
        end = first_image_row(tokens, first, end)
        return self._plan(ForwardInput.chain(first, tokens[first:end], end - first))

    def plan_draft(self, tokens: list[int], draft: Draft = _NO_DRAFT) -> ForwardInput:
        """Plan a pass over the uncached `tokens` and `draft`, which must fit in one pass together.

        In its scores, row 0 is for the last of `tokens`, and row n + 1 for node n of the draft.
        """
        start = self.roll_back(tokens)
        new = tokens[start:]
        if not draft.tokens:
            return self._plan(ForwardInput.chain(start, new))
        parents = [*range(-1, len(new) - 1), *[len(new) + parent for parent in draft.parents]]
        guesses = len(draft.tokens)
        return self._plan(ForwardInput(start, [*new, *draft.tokens], parents, 1 + guesses, guesses))

    def record(self, done: ForwardInput, scores: Scores, has_draft: bool) -> None:
        """Check a finished pass's scores, and commit its rows. A pass with a draft is committed later, by `keep`."""
        self._check(done, scores)
        if not has_draft:
            self._commit(range(len(done.tokens)))

    def keep(self, draft: Draft, nodes: Sequence[int]) -> None:
        """Commit the pass just scored, with only its draft's accepted `nodes`. The next pass overwrites the rest."""
        if draft.tokens:
            trunk = len(self._last.tokens) - len(draft.tokens)
            self._commit([*range(trunk), *[trunk + node for node in nodes]])

    def prefill(self, tokens: list[int]) -> Passes[None]:
        """Cache all but the last of `tokens`."""
        while self.roll_back(tokens) < len(tokens) - 1:
            yield from self._run(self.plan_prefill(tokens))

    def score(self, tokens: list[int], draft: Draft = _NO_DRAFT) -> Passes[Scores]:
        """Prefill as needed, then score the last of `tokens` in row 0 and node n of `draft` in row n + 1.

        A pass with a draft is not committed until `keep`.
        """
        widest = self.limits.widest_pass if draft.tokens else self.limits.widest_prefill
        while self.num_uncached(tokens) + len(draft.tokens) >= widest:
            yield from self._run(self.plan_prefill(tokens))
        return (yield from self._run(self.plan_draft(tokens, draft), kept=0 if draft.tokens else None))

    def score_path(self, tokens: list[int], path: Sequence[int]) -> Passes[Scores]:
        """Score the token after `tokens` and then `path`. The path stays cached, for a longer one to build on."""
        if self._states:  # the last of `tokens` stays unsettled with the path, since it is run again if that is empty
            whole = [*tokens, *path]
            while self.num_uncached(whole) >= self.limits.widest_prefill:
                yield from self._run(self._plan(self.plan_prefill(whole), settled=len(tokens) - 1))
            return (yield from self._run(self._plan(self.plan_draft(whole), settled=len(tokens) - 1)))
        start = self.reusable(tokens)
        if len(tokens) - start + len(path) > self.limits.widest_prefill:
            yield from self.prefill(tokens)
            start = len(tokens) - 1
        new = [*tokens[start:], *path]
        kept = common_prefix(self._cached[start : start + len(new) - 1], new)
        del self._cached[start + kept :]
        return (yield from self._run(ForwardInput.chain(start + kept, new[kept:])))

    def score_tree(
        self, tokens: list[int], nodes: Sequence[int], parents: Sequence[int], num_logits: int
    ) -> Passes[Scores]:
        """Scores the last `num_logits` rows of `tokens` and a tree after them, in one pass with a few uncached ones.

        Node n runs in slot `len(tokens) + n`. A draft model keeps the first branch cached, for a later tree to skip.
        """
        kept = 0
        if not (self._states or self.limits.is_head):
            while kept < len(nodes) and parents[kept] == kept - 1:
                kept += 1
        if num_logits <= len(nodes) and self.holds(tokens):
            trunk = min(kept, len(nodes) - num_logits, min(parents[kept:], default=kept) + 1)
            skipped = common_prefix(self._cached[len(tokens) :], nodes[:trunk])
            del self._cached[len(tokens) + skipped :]
            own_parents = [parent - skipped for parent in parents[skipped:]]
            planned = ForwardInput(len(tokens) + skipped, nodes[skipped:], own_parents, num_logits, len(own_parents))
        else:
            if self.num_uncached(tokens) + len(nodes) >= self.limits.widest_pass:
                yield from self.prefill(tokens)
            planned = self.plan_draft(tokens, Draft(nodes, parents))._replace(num_logits=num_logits)
        return (yield from self._run(planned, kept=len(tokens) + kept - planned.start))

    def score_each(self, tokens: list[int], first: int = 0) -> Iterator[tuple[Scores, int]]:
        """Yield the scores and the row that predict the next token, for each of `tokens` from index `first` on.

        Each pair is valid only until the next is yielded.
        """
        self.use_rope_for(len(tokens))
        run(self.prefill(tokens[: first + 1]))
        for start in range(first, len(tokens), self.limits.widest_pass):
            chunk = tokens[start : start + self.limits.widest_pass]
            scores = run(self._run(ForwardInput.chain(start, chunk, len(chunk))._replace(long_rope=self.long_rope)))
            yield from ((scores, row) for row in range(len(chunk)))

    def all_logits(self, tokens: list[int]) -> Floats:
        """Return the logits after each of `tokens`: float32 [tokens, vocabulary]."""
        logits = np.empty((len(tokens), self.limits.vocabulary), np.float32)
        for index, (scores, row) in enumerate(self.score_each(tokens)):
            logits[index] = scores.logits(row)
        return logits

    def roll_back(self, tokens: list[int]) -> int:
        """Drop all of the KV cache but the reusable prefix of `tokens`, and return the length of that prefix."""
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
        """Record that the KV cache now holds `tokens`, which were copied into it from elsewhere."""
        self.forget()
        self._cached = tokens

    def _chunk_end(self, tokens: list[int], start: int, end: int) -> int:
        if self.limits.whole_images and tokens[start] < 0:
            return next(slot for slot in range(start, len(tokens)) if tokens[slot] >= 0)
        end = min([end, start + self.limits.widest_prefill, *(stop for stop in self._stops if stop > start)])
        end = self._save_points.chunk_end(start, end) if self._save_points else end
        return first_image_row(tokens, start, end) if self.limits.whole_images else end

    def _plan(self, part: ForwardInput, settled: int | None = None) -> ForwardInput:
        """Return `part` with its choice of RoPE set, and with the rows that must stay unsettled marked as guesses.

        The model folds no such row into a state. They include at least every token after the first `settled`.
        """
        if self.long_rope:
            part = part._replace(long_rope=True)
        if not self._save_points:
            return part
        end = part.start + len(part.tokens)
        limits = (end - part.num_guesses, settled, self._settles_to, self._save_points.first_ahead)
        return part._replace(num_guesses=end - min(limit for limit in limits if limit is not None))

    def _run(self, planned: ForwardInput, kept: int | None = None) -> Passes[Scores]:
        """Run the `planned` pass, commit its first `kept` rows (by default all), and return its scores."""
        scores = yield Wanted(self._backend, self.seq_id, self._for_graph(planned))
        self._check(planned, scores)
        if kept != 0:
            self._commit(range(kept or len(planned.tokens)))
        return scores

    def _for_graph(self, planned: ForwardInput) -> ForwardInput:
        """Replace the token ids that are outside this model's vocabulary with 0.

        A draft's vocabulary may be shorter than the target's. Any id will do there, since the target checks every
        guess.
        """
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
        self._backend.commit(self.seq_id, last.start, rows)
        self._cached += [last.tokens[row] for row in rows]
        if self._save_points:
            self._save_points.reached(len(self._cached))


def common_prefix(one: Sequence[int], other: Sequence[int]) -> int:
    """How many leading tokens the two share."""
    length = 0
    most = min(len(one), len(other))
    while (
        length + _COMPARED_AT_ONCE < most
        and one[length : length + _COMPARED_AT_ONCE] == other[length : length + _COMPARED_AT_ONCE]
    ):
        length += _COMPARED_AT_ONCE
    while length < most and one[length] == other[length]:
        length += 1
    return length
