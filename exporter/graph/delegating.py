"""A dialect that hands everything on, for those that add something to a few of its methods."""

from ...engines.bundle.graph_io import Geometry
from ...engines.bundle.manifest import Activations
from .dialect import Dialect
from .layers import Attention, Embedding, Linear, Mlp, Norm
from .writer import Array, Value


class DelegatingDialect:
    def __init__(self, inner: Dialect) -> None:
        self._inner = inner

    @property
    def geometry(self) -> Geometry:
        return self._inner.geometry

    @property
    def opsets(self) -> dict[str, int]:
        return self._inner.opsets

    @property
    def activations(self) -> Activations:
        return self._inner.activations

    def embed(self, embedding: Embedding) -> Value:
        return self._inner.embed(embedding)

    def norm(self, x: Value, norm: Norm) -> Value:
        return self._inner.norm(x, norm)

    def add_norm(self, residual: Value, x: Value, norm: Norm, first: Norm | None = None) -> tuple[Value, Value]:
        return self._inner.add_norm(residual, x, norm, first)

    def attention(self, x: Value, index: int, layer: Attention) -> Value:
        return self._inner.attention(x, index, layer)

    def mlp(self, x: Value, layer: Mlp) -> Value:
        return self._inner.mlp(x, layer)

    def lm_head(self, x: Value, linear: Linear, common: Array | None = None) -> None:
        self._inner.lm_head(x, linear, common)
