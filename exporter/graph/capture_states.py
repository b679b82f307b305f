"""Making a target keep the hidden states that a head reads, with no change to its family."""

from collections.abc import Sequence

from ..layers.basic import Array, Embedding, Linear, Norm
from ..layers.layer import Layer
from .dialect import Dialect, Stream
from .writer import GraphWriter, Value


class CaptureHiddenStates:
    """Tap i is the residual stream after i layers. The tap after the last of those is what the output layer reads."""

    def __init__(self, inner: Dialect, graph: GraphWriter, taps: Sequence[int]) -> None:
        self.context = inner.context
        self._inner = inner
        self._graph = graph
        self._taps = taps
        self._states: list[Value] = []
        self._folded: Array | None = None  # into the latest norm

    def begin(self, embedding: Embedding, norm: Norm | None) -> Stream:
        stream = self._inner.begin(embedding, norm)
        self._states.append(stream.residual)
        return stream

    def layer(self, stream: Stream, layer: Layer) -> Stream:
        stream = self._inner.layer(stream, layer)
        self._states.append(stream.residual)
        self._folded = layer.next_norm.folded if layer.next_norm else None
        return stream

    def lm_head(self, x: Value, linear: Linear, common: Array | None = None) -> None:
        graph = self._graph
        final = self._inner.widen(x)
        graph.scope = "states"
        if self._folded is not None:
            final = graph.op("Div", final, graph.floats(self._folded, "float32"))
        states = [*self._states, final]
        self._inner.keep_states([states[tap] for tap in self._taps])
        self._inner.lm_head(x, linear, common)
