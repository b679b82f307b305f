"""Making a target keep the hidden states that a head reads, with no change to its family."""

from collections.abc import Sequence

from .delegating import DelegatingDialect
from .dialect import HeadDialect
from .layers import Embedding, Linear, Mlp, Norm
from .writer import Array, GraphWriter, Value


class CaptureHiddenStates(DelegatingDialect):
    """Tap i is the residual stream after i layers. The one after the last of those is what the output head reads."""

    _inner: HeadDialect

    def __init__(self, inner: HeadDialect, graph: GraphWriter, taps: Sequence[int]) -> None:
        super().__init__(inner)
        self._graph, self._taps = graph, taps
        self._states: list[Value] = []
        self._ends_layer = False  # the next sum
        self._folded: Array | None = None

    def embed(self, embedding: Embedding) -> Value:
        self._states.append(super().embed(embedding))
        return self._states[0]

    def mlp(self, x: Value, layer: Mlp) -> Value:
        self._ends_layer = True
        return super().mlp(x, layer)

    def add_norm(self, residual: Value, x: Value, norm: Norm, first: Norm | None = None) -> tuple[Value, Value]:
        total, normed = super().add_norm(residual, x, norm, first)
        if self._ends_layer:
            self._states.append(total)
        self._ends_layer, self._folded = False, norm.folded
        return total, normed

    def lm_head(self, x: Value, linear: Linear, common: Array | None = None) -> None:
        graph, final = self._graph, self._inner.widen(x)
        graph.scope = "states"
        if self._folded is not None:
            final = graph.op("Div", final, graph.floats(self._folded, "float32"))
        self._inner.keep_states([[*self._states, final][tap] for tap in self._taps])
        super().lm_head(x, linear, common)
