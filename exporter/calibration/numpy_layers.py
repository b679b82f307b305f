"""A model's layers in numpy and float32, for a few sequences whose tokens lie one after another: [tokens, width]."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from ..graph.layers import Activation, Attention, Embedding, Linear, Mlp, Norm, Shape
from ..graph.writer import Array


class NumpyLayers:
    def __init__(self, shape: Shape, sequences: Sequence[Sequence[int]]) -> None:
        self._shape = shape
        self._tokens = np.concatenate(sequences)
        self._sequences = [slice(*ends) for ends in pairwise(accumulate(map(len, sequences), initial=0))]

    def embed(self, embedding: Embedding) -> Array:
        x: Array = embedding.table[self._tokens].astype(np.float32) * embedding.scale
        if embedding.positions is not None:
            for rows in self._sequences:
                x[rows] += embedding.positions[: rows.stop - rows.start].astype(np.float32)
        return x

    def attend(self, x: Array, layer: Attention) -> Array:
        """Attention, up to its output projection."""
        shape = self._shape
        queries, keys, values = (project(x, linear) for linear in (layer.query, layer.key, layer.value))
        for rows in self._sequences:
            length = rows.stop - rows.start
            # [kv head, query heads that share it, token, head size]
            q, k, v = (
                part[rows].reshape(length, shape.kv_heads, -1, shape.head_size).transpose(1, 2, 0, 3)
                for part in (queries, keys, values)
            )
            if layer.head_norms:
                q, k = map(normalize, (q, k), layer.head_norms)
            if layer.rope:
                angles = layer.rope.tables(length)
                q, k = _rotate(q, *angles), _rotate(k, *angles)
            scores = q @ k.swapaxes(2, 3)
            scores *= layer.scale
            behind = np.subtract.outer(np.arange(length), np.arange(length))
            scores[..., (behind < 0) | (behind >= (layer.window or length))] = -np.inf
            scores -= scores.max(axis=3, keepdims=True)
            weights = np.exp(scores, out=scores)
            attended = weights @ v / weights.sum(axis=3, keepdims=True)
            queries[rows] = attended.transpose(2, 0, 1, 3).reshape(length, -1)
        return queries

    def expand(self, x: Array, layer: Mlp) -> Array:
        """The MLP, up to its down projection."""
        hidden = project(x, layer.up)
        gate = layer.gate and Linear(layer.gate.weight.astype(np.float32), layer.gate.bias)
        for rows in self._sequences:
            if gate:
                hidden[rows] *= _activate(project(x[rows], gate), layer.activation)
            else:
                hidden[rows] = _activate(hidden[rows], layer.activation)
        return hidden


def project(x: Array, linear: Linear) -> Array:
    product: Array = x @ linear.weight.astype(np.float32, copy=False).T
    if linear.bias is not None:
        product += linear.bias.astype(np.float32)
    return product


def normalize(x: Array, norm: Norm) -> Array:
    if norm.bias is not None:
        x = x - x.mean(axis=-1, keepdims=True)
    normalized: Array = x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + norm.epsilon)
    normalized *= norm.weight.astype(np.float32)
    if norm.bias is not None:
        normalized += norm.bias.astype(np.float32)
    return normalized


def _activate(x: Array, activation: Activation) -> Array:
    """Both are x times a sigmoid, since (1 + tanh(y)) / 2 is the sigmoid of 2y."""
    logit = x if activation == "silu" else math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)
    activated: Array = x / (1 + np.exp(-logit))
    return activated


def _rotate(x: Array, cosines: Array, sines: Array) -> Array:
    first, second = np.split(x, 2, axis=3)
    return np.concatenate([first * cosines - second * sines, second * cosines + first * sines], axis=3)
