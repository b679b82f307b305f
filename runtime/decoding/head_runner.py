"""Running a head, whose KV cache has two kinds of row.

A token that the target has read is run with the target's hidden state. A guess has none yet. So an accepted guess is
run again, and only the first kind counts as cached.
"""

from collections.abc import Sequence

from ...engines.backend import ForwardInput, Scores
from .model_runner import ModelRunner, common_prefix


class HeadRunner(ModelRunner):
    # The slot at which the last guesses began, and their tokens. Any other pass may overwrite them.
    _guessed: tuple[int, Sequence[int]] = (0, ())

    def score_path(self, tokens: list[int], path: Sequence[int]) -> Scores:
        """Each guess reads the state that the row before it left, so it needs a pass of its own."""
        if not path:
            return super().score_path(tokens, ())
        if not self.holds(tokens):
            super().score_path(tokens, ())
        del self._cached[len(tokens) :]
        start, guesses = self._guessed
        kept = common_prefix(guesses, path[:-1]) if start == len(tokens) else 0
        for depth in range(kept, len(path)):
            slot = len(tokens) + depth
            scores = self._forward(ForwardInput(slot, [path[depth]], [-1], num_logits=1, num_guesses=1))
            self._backend.commit(self._seq_id, slot, [0])
            self._guessed = (len(tokens), path[: depth + 1])
        return scores

    def score_block(self, tokens: list[int], block: Sequence[int], num_logits: int) -> Scores:
        """Runs a `block` of guesses in the place of the last of `tokens`, in one pass with a few uncached ones."""
        if self.num_uncached(tokens) + len(block) > self.limits.widest_pass:
            self.prefill(tokens)
        start = self.roll_back(tokens)
        uncached = tokens[start:-1]
        planned = ForwardInput.chain(start, [*uncached, *block], num_logits)
        scores = self._forward(planned._replace(num_guesses=len(block)))
        self._commit(range(len(uncached)))
        return scores

    def score_state(self, slot: int, rows: int) -> Scores:
        """For a head that has no KV cache, and reads one of the target's states."""
        return self._forward(ForwardInput.chain(slot, [0] * rows, rows))

    def score_rows(self, slot: int, tokens: Sequence[int], first: int) -> Scores:
        """For a head that keeps only its own states. `tokens` are an anchor in `slot`, and guesses after it.

        Those before index `first` have been run.
        """
        for depth in range(first, len(tokens)):
            scores = self._forward(ForwardInput(slot + depth, [tokens[depth]], [-1], 1, num_guesses=int(depth > 0)))
        return scores

    def forget(self) -> None:
        self._guessed = (0, ())
        super().forget()

    def _forward(self, planned: ForwardInput) -> Scores:
        self._guessed = (0, ())
        return super()._forward(planned)

    def _for_graph(self, planned: ForwardInput) -> ForwardInput:
        offset = self.limits.guess_offset
        if not offset:
            return planned
        first = len(planned.tokens) - planned.num_guesses
        marked = [token + offset for token in planned.tokens[first:]]
        return planned._replace(tokens=[*planned.tokens[:first], *marked])
