"""Softmax attention, with grouped queries and a KV cache: a mixer."""

import math
from dataclasses import dataclass, replace

import numpy as np

from . import float16_fit
from .basic import Array, Linear, Norm, Shape
from .layer import Sample
from .mlp import sigmoid
from .rope import Rope


@dataclass(frozen=True)
class Attention:
    query: Linear
    # Key and value are None if it reuses the keys and values of the latest layer with the same `sliding`.
    key: Linear | None
    value: Linear | None
    output: Linear
    scale: float  # of the scores
    rope: Rope | None = None
    window: int | None = None  # how many positions a token sees, its own included
    norms: tuple[Norm, ...] = ()  # of each query, key and value head, as far as given, before they are rotated
    sliding: bool = False  # true for a sliding layer even where its window is longer than the context
    # If False, every row sees all that any row does. Only drafters' heads use that, and `compute` is never called for
    # them.
    causal: bool = True
    whole_images: bool = False  # an image's rows see each other, the later ones too
    gate: Linear | None = None  # attention's result is multiplied by the sigmoid of this layer's output
    whole_norms: tuple[Norm, Norm] | None = None  # of the queries and of the keys, over all their heads
    query_scales: Array | None = None  # by position
    key_centre: Array | None = None  # [kv head, head size], which a graph subtracts from each key after its rotation
    score_spread: float = 0.0  # about the standard deviation of a query's scores, in the head where that is largest

    @property
    def shares_cache(self) -> bool:
        return self.key is None

    @property
    def projections(self) -> list[Linear]:
        return [linear for linear in (self.query, self.key, self.value) if linear]

    def compute(self, x: Array, sample: Sample) -> tuple[Array, "Attention"]:
        """Returns the block's output for `x`, and the block calibrated and fitted to float16: see `float16_fit.py`."""
        projected = [linear.compute(x) for linear in self.projections]
        shape = sample.shape.of_layer(self.sliding)
        fitted = self._rescaled(projected, shape)
        if fitted is self:
            return self._compute_from(projected, x, sample)
        # The result is the unfitted block's, so that export's check covers the fitting.
        result, _ = self._compute_from(projected, x, replace(sample, peaks=[], cache_errors=[]))
        return result, fitted._compute_from([linear.compute(x) for linear in fitted.projections], x, sample)[1]

    def _rescaled(self, projected: list[Array], shape: Shape) -> "Attention":
        """Returns an equivalent block with no projection that is huge, tiny, or drowned in its bias. Usually `self`."""
        if not (self.key and self.value) or shape.sharing_layers:
            return self
        queries, keys, values = projected
        block = self
        if not (self.norms or self.whole_norms):
            for_queries, for_keys = float16_fit.rescaling(queries), float16_fit.rescaling(keys)
            if for_queries != 1 or for_keys != 1:
                # The scores' scale stays, so what the queries can't take back stays with the keys.
                factor = 2.0 ** round(math.log2(for_keys / for_queries) / 2)
                block = replace(block, query=self.query.scaled(1 / factor), key=self.key.scaled(factor))
        if len(self.norms) > 2:
            return block
        value, output = self.value, self.output
        bias = None if value.bias is None else value.bias.astype(np.float32)
        if bias is not None and not self.gate and float16_fit.is_drowned(values, bias):
            for_each_head = np.repeat(bias.reshape(shape.kv_heads, -1), shape.heads // shape.kv_heads, axis=0)
            value = replace(value, bias=None)
            output = replace(output, bias=output.compute(for_each_head.reshape(1, -1))[0])
            values = values - bias
        factor = float16_fit.rescaling(values)
        if factor != 1:
            value = value.scaled(factor)
            output = replace(output.scaled(1 / factor), bias=output.bias)
        return block if value is self.value else replace(block, value=value, output=output)

    def _compute_from(self, projected: list[Array], x: Array, sample: Sample) -> tuple[Array, "Attention"]:
        shape = sample.shape.of_layer(self.sliding)
        for place, norm in enumerate(self.whole_norms or ()):
            projected[place] = norm.compute(projected[place])
        attended = projected[0]  # results take the place of the queries
        if self.query_scales is not None:
            for rows in sample.sequences:
                attended[rows] *= self.query_scales[: rows.stop - rows.start, None]
        queries, *own = (self._heads(part, place, shape) for place, part in enumerate(projected))
        key_centre = self.key_centre
        score_spread = self.score_spread or (self._score_spread(queries, own[0]) if own else 0.0)
        if own:
            if key_centre is None:
                key_centre = float16_fit.key_centre(queries, own[0], self.scale, self.rope, sample.context)
            keys = [self._rotated(own[0][:, :, rows]) for rows in sample.sequences]
            values = [own[1][:, :, rows] for rows in sample.sequences]
            if shape.sharing_layers:
                sample.latest[self.sliding] = keys, values
        else:
            keys, values = sample.latest[self.sliding]
        cache_errors = []  # by sequence: what float16 keys and values would add to the results
        for rows, own_keys, own_values in zip(sample.sequences, keys, values, strict=True):
            own_queries = self._rotated(queries[:, :, rows])
            exact = self._attend(own_queries, own_keys, own_values)
            if own and not sample.calibrates:
                centred = own_keys if key_centre is None else own_keys - key_centre[:, None, None]
                cache_errors.append(self._attend(own_queries, *map(float16_fit.rounded, (centred, own_values))) - exact)
            attended[rows] = exact
        if self.gate:
            attended *= sigmoid(self.gate.compute(x))

        reading_x = sample.calibrator(x)
        calibrated = replace(
            self,
            key_centre=key_centre,
            score_spread=score_spread,
            query=reading_x(self.query),
            key=self.key and reading_x(self.key),
            value=self.value and reading_x(self.value),
            gate=self.gate and reading_x(self.gate),
            output=sample.calibrator(attended)(self.output),
        )
        result = self.output.compute(attended)
        if cache_errors:
            error = replace(self.output, bias=None).compute(np.vstack(cache_errors))
            sample.cache_errors.append(float16_fit.share_lost(result, error))
        return result, calibrated

    def _heads(self, projected: Array, place: int, shape: Shape) -> Array:
        """Splits the queries, keys or values (`place` 0, 1 or 2) into heads, and applies their norm if they have one.

        The result is [kv head, query heads that share it, token, head size].
        """
        x = projected.reshape(len(projected), shape.kv_heads, -1, shape.head_size).transpose(1, 2, 0, 3)
        return self.norms[place].compute(x) if place < len(self.norms) else x

    def _score_spread(self, queries: Array, keys: Array) -> float:
        return self.scale * math.sqrt((np.square(queries).mean(axis=2) * keys.var(axis=2)).sum(axis=-1).max())

    def _rotated(self, x: Array) -> Array:
        """Applies the block's RoPE, if any, to the queries or keys of one sequence."""
        return Rope.turn(x, *self.rope.tables(x.shape[2])) if self.rope else x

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
