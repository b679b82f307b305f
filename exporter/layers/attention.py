"""Softmax attention, with grouped queries and a KV cache: a mixer."""

from dataclasses import dataclass, replace

import numpy as np

from .basic import Array, Linear, Norm, Shape
from .layer import Sample
from .mlp import sigmoid
from .rope import Rope


@dataclass(frozen=True)
class Attention:
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    scale: float  # of the scores
    rope: Rope | None = None
    window: int | None = None  # how many positions a token sees, its own included
    head_norms: tuple[Norm, Norm] | None = None  # of each query head and each key head, before they are rotated
    causal: bool = True  # else every row sees all that any row does. Only heads use that, and they aren't computed
    gate: Linear | None = None  # the result is multiplied by its sigmoid
    whole_norms: tuple[Norm, Norm] | None = None  # of the queries and of the keys, over all their heads
    query_scales: Array | None = None  # by position

    @property
    def adjusts_projections(self) -> bool:
        return self.whole_norms is not None or self.query_scales is not None

    def compute(self, x: Array, sample: Sample) -> tuple[Array, "Attention"]:
        attended = self.query.compute(x)  # each sequence's result takes the place of its queries
        keys = self.key.compute(x)
        values = self.value.compute(x)
        if self.whole_norms:
            attended = self.whole_norms[0].compute(attended)
            keys = self.whole_norms[1].compute(keys)
        for rows in sample.sequences:
            if self.query_scales is not None:
                attended[rows] *= self.query_scales[: rows.stop - rows.start, None]
            attended[rows] = self._attend(attended[rows], keys[rows], values[rows], sample.shape)
        if self.gate:
            attended *= sigmoid(self.gate.compute(x))

        reading_x = sample.calibrator(x)
        calibrated = replace(
            self,
            query=reading_x(self.query),
            key=reading_x(self.key),
            value=reading_x(self.value),
            gate=self.gate and reading_x(self.gate),
            output=sample.calibrator(attended)(self.output),
        )
        return self.output.compute(attended), calibrated

    def _attend(self, queries: Array, keys: Array, values: Array, shape: Shape) -> Array:
        """For one sequence."""
        length = len(queries)
        # [kv head, query heads that share it, token, head size]
        q, k, v = (
            part.reshape(length, shape.kv_heads, -1, shape.head_size).transpose(1, 2, 0, 3)
            for part in (queries, keys, values)
        )
        if self.head_norms:
            q = self.head_norms[0].compute(q)
            k = self.head_norms[1].compute(k)
        if self.rope:
            angles = self.rope.tables(length)
            q = _rotate(q, *angles)
            k = _rotate(k, *angles)
        scores = q @ k.swapaxes(2, 3)
        scores *= self.scale
        behind = np.subtract.outer(np.arange(length), np.arange(length))
        scores[..., (behind < 0) | (behind >= (self.window or length))] = -np.inf
        scores -= scores.max(axis=3, keepdims=True)
        weights = np.exp(scores, out=scores)
        attended: Array = weights @ v / weights.sum(axis=3, keepdims=True)
        return attended.transpose(2, 0, 1, 3).reshape(length, -1)


def _rotate(x: Array, cosines: Array, sines: Array) -> Array:
    first, second = np.split(x, 2, axis=3)
    return np.concatenate([first * cosines - second * sines, second * cosines + first * sines], axis=3)
