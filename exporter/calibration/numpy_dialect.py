"""Running a little text through a model in float32, a layer at a time, while its graph is written."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from ..graph.dialect import Net, Stream
from ..graph.writer import Value
from ..layers.attention import Attention
from ..layers.basic import Array, Embedding, Linear, Norm, Shape
from ..layers.layer import Layer, Sample
from ..layers.mlp import activate


class NumpyDialect:
    """A `Net` that computes each layer in numpy on sample `sequences`, and then has `inner` write it.

    With `calibrates`, it also sets each linear layer's `input_power`.
    """

    def __init__(self, inner: Net, shape: Shape, sequences: Sequence[Sequence[int]], calibrates: bool = False) -> None:
        self.context = inner.context
        self.score_spreads: list[float] = []  # of each attention layer
        self.residual_peak = 0.0
        self._inner = inner
        self._tokens = np.concatenate(sequences)
        ends = accumulate(map(len, sequences), initial=0)
        self._sample = Sample(shape, [slice(first, last) for first, last in pairwise(ends)], calibrates, inner.context)

    @property
    def peak(self) -> float:
        """The largest magnitude so far among the activations that every GPU holds in its working type."""
        return max(self._sample.peaks, default=0.0)

    @property
    def cache_error(self) -> float:
        """The largest relative error that a float16 KV cache has caused in a layer: see `float16_fit.share_lost`."""
        return max(self._sample.cache_errors, default=0.0)

    def begin(self, embedding: Embedding, norm: Norm | None) -> Stream:
        stream = self._inner.begin(embedding, norm)
        self._residual: Array = embedding.table[self._tokens].astype(np.float32) * embedding.scale
        if embedding.positions is not None:
            for rows in self._sample.sequences:
                self._residual[rows] += embedding.positions[: rows.stop - rows.start].astype(np.float32)
        if embedding.per_layer:
            self._own_inputs = embedding.per_layer.compute(self._residual, self._tokens)
        self._normed = self._through(norm)
        return stream

    def layer(self, stream: Stream, layer: Layer) -> Stream:
        x, mixer = layer.mixer.compute(self._normed, self._sample)
        if isinstance(mixer, Attention):
            self.score_spreads.append(mixer.score_spread)
        self._add(x, layer.mixer_output_norm, layer.middle_norm)
        x, feed_forward = layer.feed_forward.compute(self._normed, self._sample)
        self._add(x, layer.feed_forward_output_norm, layer.next_norm)
        if layer.has_ending:
            self._end(layer)
        return self._inner.layer(stream, replace(layer, mixer=mixer, feed_forward=feed_forward))

    def lm_head(self, x: Value, linear: Linear, common: Array | None = None) -> None:
        self._inner.lm_head(x, self._sample.calibrator(self._normed)(linear), common)

    def _add(self, x: Array, output_norm: Norm | None, next_norm: Norm | None) -> None:
        self._residual += output_norm.compute(x) if output_norm else x
        self._sample.watch(x)
        if not output_norm:  # a model with output norms always keeps its residual stream in float32
            self.residual_peak = max(self.residual_peak, float(np.abs(self._residual).max()))
        self._normed = self._through(next_norm)

    def _end(self, layer: Layer) -> None:
        if block := layer.per_layer:
            x = activate(block.gate.compute(self._residual), block.activation) * self._own_inputs[layer.index]
            self._residual += block.norm.compute(block.output.compute(x))
        self._residual *= layer.scale
        self._normed = self._through(layer.next_norm)

    def _through(self, norm: Norm | None) -> Array:
        return norm.compute(self._residual) if norm else self._residual.copy()
