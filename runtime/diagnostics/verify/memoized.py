"""A backend that runs each sequence through the real one once, so that thousands of short answers take seconds."""

from collections.abc import Mapping, Sequence

import numpy as np

from ....engines.backend import Backend, Execution, ForwardInput, PassScores, Scores
from ...decoding.draft import NeuralDrafter
from ...decoding.model_runner import ModelRunner
from ...decoding.passes import Passes, run
from ...sampling.sampler import Branch


class MemoizedBackend:
    """A backend for one sequence slot that remembers the real backend's scores for each sequence of tokens."""

    per_pass = 1
    states = storage = cache_bytes = backlog = None

    def __init__(self, backend: Backend, role: str) -> None:
        self.limits = backend.limits
        self.model = ModelRunner(backend, role)
        self._slots: list[int] = []
        self._rows: dict[tuple[int, ...], Scores] = {}

    def open(self, seq_id: int) -> None:
        pass

    def forward(self, passes: Mapping[int, ForwardInput]) -> Mapping[int, PassScores]:
        start, tokens, parents, num_logits, *_ = passes[0]
        self._slots[start:] = tokens
        sequences = [tuple(self._slots[:start])]
        for token, parent in zip(tokens, parents, strict=True):
            sequences.append((*sequences[parent + 1], token))
        return {0: _joined([self._row(sequence) for sequence in sequences[-num_logits:]])}

    def commit(self, seq_id: int, start: int, rows: Sequence[int]) -> None:
        self._slots[start:] = [self._slots[start + row] for row in rows]

    def copy(self, source: int, destination: int, slots: int) -> None:
        raise ValueError("there is only one sequence")

    def trim(self, seq_id: int, slots: int) -> None:
        pass

    def last_pass(self) -> Execution:
        return Execution()

    def close(self) -> None:
        """Do nothing: the real backend is closed by its owner."""

    def _row(self, sequence: tuple[int, ...]) -> Scores:
        if sequence not in self._rows:
            self.model.use_rope_for(len(sequence))
            self._rows[sequence] = _copied(run(self.model.score(list(sequence))))
        return self._rows[sequence]


class MemoizedHead:
    """Wraps a head, and remembers its scores for each text and path.

    The head reads the real target's KV cache, so that is given the same tokens before the head runs.
    """

    name = "head"
    guesses_at_once = False
    cold_passes = 0
    tree = None

    def __init__(self, head: NeuralDrafter, target: MemoizedBackend) -> None:
        self._head = head
        self._target = target.model
        self._found: dict[tuple[tuple[int, ...], Branch], Scores | None] = {}

    def as_read(self, tokens: list[int]) -> list[int]:
        return self._head.as_read(tokens)

    def num_to_run(self, tokens: list[int]) -> int | None:
        return 1

    def prefill(self, tokens: list[int]) -> Passes[None]:
        """Do nothing: `scores` prefills when it has to run the head."""
        yield from ()

    def scores(self, tokens: list[int], path: Branch) -> Passes[Scores | None]:
        if (key := (tuple(tokens), path)) not in self._found:
            self._target.use_rope_for(len(tokens))
            run(self._target.prefill(tokens))
            scores = yield from self._head.scores(tokens, path)
            self._found[key] = scores and _copied(scores)
        return self._found[key]

    def forget(self) -> None:
        """Do nothing: the remembered scores depend only on their tokens, and so stay valid."""


def _joined(rows: Sequence[Scores]) -> PassScores:
    """Return scores that are made of the first row of each of `rows`."""
    top_ids = np.array([row.top_ids[0] for row in rows])
    top_logits = np.array([row.top_logits[0] for row in rows])
    totals = [row.logsumexp[0] for row in rows if row.logsumexp is not None]
    scores = PassScores(top_ids, top_logits, True, False, lambda row: rows[row].logits(0))
    scores.logsumexp = np.array(totals) if totals else None
    return scores


def _copied(scores: Scores) -> PassScores:
    """Copy the first row of `scores`, so that it outlasts the next pass."""
    copy = _joined([scores])
    copy.fetch = [scores.logits(0).copy()].__getitem__
    return copy
