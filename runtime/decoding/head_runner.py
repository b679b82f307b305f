"""Running a head, whose KV cache has two kinds of row.

A token that the target has read is run with the target's hidden state. A guess has none yet. So an accepted guess is
run again, and only the first kind counts as cached.
"""

from collections.abc import Sequence

from ...engines.backend import ForwardInput, Scores
from ..images.rows import graph_token
from .model_runner import ModelRunner, common_prefix
from .passes import Passes


class HeadRunner(ModelRunner):
    # The slot at which the last guesses began, and their tokens. Any other pass may overwrite them.
    _guessed: tuple[int, Sequence[int]] = (0, ())

    def score_path(self, tokens: list[int], path: Sequence[int]) -> Passes[Scores]:
        """Score the token after `tokens` and then `path`.

        Each guess reads the state that the row before it left, so it needs a pass of its own.
        """
        if not path:
            return (yield from super().score_path(tokens, ()))
        if not self.holds(tokens):
            yield from super().score_path(tokens, ())
        del self._cached[len(tokens) :]
        start, guesses = self._guessed
        kept = common_prefix(guesses, path[:-1]) if start == len(tokens) else 0
        for depth in range(kept, len(path)):
            slot = len(tokens) + depth
            scores = yield from self.score_rows(slot, path[depth : depth + 1], num_guesses=1)
            self._backend.commit(self.seq_id, slot, [0])
            self._guessed = (len(tokens), path[: depth + 1])
        return scores

    def score_block(self, tokens: list[int], block: Sequence[int], num_logits: int) -> Passes[Scores]:
        """Runs a `block` of guesses in the place of the last of `tokens`, in one pass with a few uncached ones."""
        if self.num_uncached(tokens) + len(block) > self.limits.widest_pass:
            yield from self.prefill(tokens)
        start = self.roll_back(tokens)
        uncached = tokens[start:-1]
        planned = ForwardInput.chain(start, [*uncached, *block], num_logits)
        return (yield from self._run(planned._replace(num_guesses=len(block)), kept=len(uncached)))

    def score_rows(self, slot: int, tokens: Sequence[int], num_guesses: int = 0) -> Passes[Scores]:
        """Run `tokens` as a chain that starts at `slot`, and return scores for every row. No row is committed."""
        return self._run(ForwardInput.chain(slot, tokens, len(tokens))._replace(num_guesses=num_guesses), kept=0)

    def forget(self) -> None:
        self._guessed = (0, ())
        super().forget()

    def _run(self, planned: ForwardInput, kept: int | None = None) -> Passes[Scores]:
        self._guessed = (0, ())
        return super()._run(planned, kept)

    def _for_graph(self, planned: ForwardInput) -> ForwardInput:
        if min(planned.tokens) < 0:
            planned = planned._replace(tokens=[*map(graph_token, planned.tokens)])
        offset = self.limits.guess_offset
        if not offset:
            return planned
        first = len(planned.tokens) - planned.num_guesses
        marked = [token + offset for token in planned.tokens[first:]]
        return planned._replace(tokens=[*planned.tokens[:first], *marked])
