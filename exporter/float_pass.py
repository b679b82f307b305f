"""A model's layers in numpy and float32, for a few sequences whose tokens lie one after another: [tokens, width]."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from .dialect import Linear, Norm, Shape
from .graph import Array
from .rope import Rope


class FloatPass:
    def __init__(self, shape: Shape, lengths: Sequence[int]) -> None:
        self._shape = shape
        self._sequences = [slice(*ends) for ends in pairwise(accumulate(lengths, initial=0))]

    def attend(self, x: Array, rope: Rope, query: Linear, key: Linear, value: Linear) -> Array:
        """Attention, up to its output projection."""
        shape = self._shape
        queries, keys, values = (project(x, linear) for linear in (query, key, value))
        for rows in self._sequences:
            length = rows.stop - rows.start
            angles = rope.tables(length)
            future = np.triu(np.full((length, length), -np.inf, np.float32), 1)
            # [kv head, query heads that share it, token, head size]
            q, k, v = (
                part[rows].reshape(length, shape.kv_heads, -1, shape.head_size).transpose(1, 2, 0, 3)
                for part in (queries, keys, values)
            )
            scores = _rotate(q, *angles) @ _rotate(k, *angles).swapaxes(2, 3)
            scores *= shape.head_size**-0.5
            scores += future
            scores -= scores.max(axis=3, keepdims=True)
            weights = np.exp(scores, out=scores)
            attended = weights @ v / weights.sum(axis=3, keepdims=True)
            queries[rows] = attended.transpose(2, 0, 1, 3).reshape(length, -1)
        return queries

    def gate(self, x: Array, gate: Linear, up: Linear) -> Array:
        """SwiGLU, up to its down projection."""
        hidden = project(x, up)
        gate = Linear(gate.weight.astype(np.float32), gate.bias)
        for rows in self._sequences:
            gated = project(x[rows], gate)
            hidden[rows] *= gated / (1 + np.exp(-gated))
        return hidden


def project(x: Array, linear: Linear) -> Array:
    product: Array = x @ linear.weight.astype(np.float32, copy=False).T
    if linear.bias is not None:
        product += linear.bias.astype(np.float32)
    return product


def normalize(x: Array, norm: Norm) -> Array:
    normalized: Array = x / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + norm.epsilon)
    normalized *= norm.weight.astype(np.float32)
    return normalized


def _rotate(x: Array, cosines: Array, sines: Array) -> Array:
    first, second = np.split(x, 2, axis=3)
    return np.concatenate([first * cosines - second * sines, second * cosines + first * sines], axis=3)
