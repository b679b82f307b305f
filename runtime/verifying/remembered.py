"""A backend that runs each sequence through the real one once, so that thousands of short answers take seconds."""

from collections.abc import Sequence

import numpy as np

from ...engines.backend import Backend, Floats, Ids, PassScores
from ..cached_model import CachedModel


class Remembered:
    def __init__(self, backend: Backend, role: str) -> None:
        self.limits = backend.limits
        self._model = CachedModel(backend, role)
        self._slots: list[int] = []
        self._rows: dict[tuple[int, ...], tuple[Ids, Floats, Floats]] = {}

    def forward(self, start: int, tokens: Sequence[int], parents: Sequence[int], scored: int) -> PassScores:
        self._slots[start:] = tokens
        sequences = [tuple(self._slots[:start])]
        for token, parent in zip(tokens, parents, strict=True):
            sequences.append((*sequences[parent + 1], token))
        top_ids, top_logits, logits = zip(*map(self._row, sequences[-scored:]), strict=True)
        return PassScores(np.array(top_ids), np.array(top_logits), True, False, logits.__getitem__)

    def keep(self, start: int, rows: Sequence[int]) -> None:
        self._slots[start:] = [self._slots[start + row] for row in rows]

    def close(self) -> None:
        """The real backend is its owner's to close."""

    def _row(self, sequence: tuple[int, ...]) -> tuple[Ids, Floats, Floats]:
        if sequence not in self._rows:
            scores = self._model.score(list(sequence))
            self._rows[sequence] = scores.top_ids[0].copy(), scores.top_logits[0].copy(), scores.logits(0).copy()
        return self._rows[sequence]
