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
    key: Linear | None  # both None if it shares those of the latest layer that slides as it does, or doesn't
    value: Linear | None
    output: Linear
    scale: float  # of the scores
    rope: Rope | None = None
    window: int | None = None  # how many positions a token sees, its own included
    norms: tuple[Norm, ...] = ()  # of each query, key and value head, as far as given, before they are rotated
    sliding: bool = False  # also where the window is longer than the context
    causal: bool = True  # else every row sees all that any row does. Only heads use that, and they aren't computed
    gate: Linear | None = None  # the result is multiplied by its sigmoid
    whole_norms: tuple[Norm, Norm] | None = None  # of the queries and of the keys, over all their heads
    query_scales: Array | None = None  # by position

    @property
    def shares_cache(self) -> bool:
        return self.key is None

    @property
    def projections(self) -> list[Linear]:
        return [linear for linear in (self.query, self.key, self.value) if linear]

    @property
    def adjusts_projections(self) -> bool:
        return self.whole_norms is not None or self.query_scales is not None

    def compute(self, x: Array, sample: Sample) -> tuple[Array, "Attention"]:
        attended, *own = (linear.compute(x) for linear in self.projections)  # results take the place of the queries
        if self.whole_norms:
            attended = self.whole_norms[0].compute(attended)
            own[0] = self.whole_norms[1].compute(own[0])
        shape = sample.shape.of_layer(self.sliding)
        if own:
            keys, values = (
                [self._heads(part, place, rows, shape) for rows in sample.sequences]
                for place, part in enumerate(own, 1)
            )
            if shape.sharing_layers:
                sample.latest[self.sliding] = keys, values
        else:
            keys, values = sample.latest[self.sliding]
        for rows, own_keys, own_values in zip(sample.sequences, keys, values, strict=True):
            if self.query_scales is not None:
                attended[rows] *= self.query_scales[: rows.stop - rows.start, None]
            attended[rows] = self._attend(self._heads(attended, 0, rows, shape), own_keys, own_values)
        if self.gate:
            attended *= sigmoid(self.gate.compute(x))

        reading_x = sample.calibrator(x)
        calibrated = replace(
            self,
            query=reading_x(self.query),
            key=self.key and reading_x(self.key),
            value=self.value and reading_x(self.value),
            gate=self.gate and reading_x(self.gate),
            output=sample.calibrator(attended)(self.output),
        )
        return self.output.compute(attended), calibrated

    def _heads(self, projected: Array, place: int, rows: slice, shape: Shape) -> Array:
        """A sequence's queries, keys or values, by `place`: [kv head, query heads that share it, token, head size]."""
        length = rows.stop - rows.start
        x = projected[rows].reshape(length, shape.kv_heads, -1, shape.head_size).transpose(1, 2, 0, 3)
        if place < len(self.norms):
            x = self.norms[place].compute(x)
        return _rotate(x, *self.rope.tables(length)) if self.rope and place < 2 else x

    def _attend(self, q: Array, k: Array, v: Array) -> Array:
        length = q.shape[2]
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
