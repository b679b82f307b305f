"""Running a little text through a model in float32, a layer at a time, while its graph is written."""

from dataclasses import replace

from ..graph.delegating import DelegatingDialect
from ..graph.dialect import Dialect
from ..graph.layers import Attention, Embedding, Linear, Mlp, Norm, Shape
from ..graph.writer import Array, Value
from .numpy_layers import NumpyLayers, normalize, project


class NumpyDialect(DelegatingDialect):
    """A dialect that computes each layer before `inner` writes it."""

    def __init__(self, inner: Dialect, shape: Shape, sequences: list[list[int]]) -> None:
        super().__init__(inner)
        self._pass = NumpyLayers(shape, sequences)
        self._arrays: dict[Value, Array] = {}  # each is dropped at its last use

    def embed(self, embedding: Embedding) -> Value:
        return self._holding(self._inner.embed(embedding), self._pass.embed(embedding))

    def norm(self, x: Value, norm: Norm) -> Value:
        return self._holding(self._inner.norm(x, norm), normalize(self._arrays[x], norm))

    def add_norm(self, residual: Value, x: Value, norm: Norm, first: Norm | None = None) -> tuple[Value, Value]:
        array = self._arrays.pop(x)
        array = self._arrays.pop(residual) + (normalize(array, first) if first else array)
        total, normed = self._inner.add_norm(residual, x, norm, first)
        return self._holding(total, array), self._holding(normed, normalize(array, norm))

    def attention(self, x: Value, index: int, layer: Attention) -> Value:
        inputs = self._arrays.pop(x)
        attended = self._pass.attend(inputs, layer)
        query, key, value = self._given(inputs, layer.query, layer.key, layer.value)
        layer = replace(layer, query=query, key=key, value=value, output=self._given(attended, layer.output)[0])
        return self._holding(self._inner.attention(x, index, layer), project(attended, layer.output))

    def mlp(self, x: Value, layer: Mlp) -> Value:
        inputs = self._arrays.pop(x)
        hidden = self._pass.expand(inputs, layer)
        up, gate = self._given(inputs, layer.up, layer.gate or layer.up)
        layer = replace(layer, gate=layer.gate and gate, up=up, down=self._given(hidden, layer.down)[0])
        return self._holding(self._inner.mlp(x, layer), project(hidden, layer.down))

    def lm_head(self, x: Value, linear: Linear, common: Array | None = None) -> None:
        self._inner.lm_head(x, self._given(self._arrays.pop(x), linear)[0], common)

    def _given(self, inputs: Array, *linears: Linear) -> list[Linear]:
        """What `inner` gets for the layers that read `inputs`."""
        return list(linears)

    def _holding(self, value: Value, array: Array) -> Value:
        self._arrays[value] = array
        return value
