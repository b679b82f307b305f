"""Making a target keep the hidden states that a head reads, with no change to its family."""

from collections.abc import Sequence
from typing import NamedTuple

from ..layers.attention import Attention
from ..layers.basic import Array, Embedding, Linear, Norm, Shape
from ..layers.layer import Layer
from .dialect import Dialect, Stream
from .projections import rotate
from .writer import GraphWriter, Value


class KeysAndValues(NamedTuple):
    """Of the last layer of that kind that has its own, side by side."""

    sliding: bool


# Tap i is the residual stream after i layers. The tap after the last of those is what the output layer reads.
Tap = int | KeysAndValues


def tap_width(tap: Tap, shape: Shape) -> int:
    if isinstance(tap, int):
        return shape.width
    shape = shape.of_layer(tap.sliding)
    return 2 * shape.kv_heads * shape.head_size


class CaptureHiddenStates:
    def __init__(self, inner: Dialect, graph: GraphWriter, shape: Shape, taps: Sequence[Tap]) -> None:
        self.context = inner.context
        self._inner = inner
        self._graph = graph
        self._taps = taps
        self._states: list[Value] = []
        self._shape = shape
        self._norm: Norm | None = None  # the latest
        self._attending: dict[bool, tuple[Value, Norm | None, Attention]] = {}  # the latest, and what it reads

    def begin(self, embedding: Embedding, norm: Norm | None) -> Stream:
        stream = self._inner.begin(embedding, norm)
        self._states.append(stream.residual)
        self._norm = norm
        return stream

    def layer(self, stream: Stream, layer: Layer) -> Stream:
        block = layer.mixer
        if isinstance(block, Attention) and not block.shares_cache and KeysAndValues(block.sliding) in self._taps:
            self._attending[block.sliding] = stream.residual, self._norm, block
        stream = self._inner.layer(stream, layer)
        self._states.append(stream.residual)
        self._norm = layer.next_norm
        return stream

    def lm_head(self, x: Value, linear: Linear, common: Array | None = None) -> None:
        graph = self._graph
        final = self._inner.widen(x)
        graph.scope = "states"
        if self._norm and self._norm.folded is not None:
            final = graph.op("Div", final, graph.floats(self._norm.folded, "float32"))
        states = [*self._states, final]
        self._inner.keep_states([states[tap] if isinstance(tap, int) else self._projected(tap) for tap in self._taps])
        self._inner.lm_head(x, linear, common)

    def _projected(self, tap: KeysAndValues) -> Value:
        """Computed again, since the backends' attention keeps them to itself."""
        graph = self._graph
        net = self._inner
        x, norm, block = self._attending[tap.sliding]
        shape = self._shape.of_layer(tap.sliding)
        x = net.norm(x, norm) if norm else x
        parts = []
        for place, linear in enumerate(block.projections[1:], 1):
            part = graph.op("Reshape", net.linear(x, linear), graph.constant([0, 0, shape.kv_heads, shape.head_size]))
            parts.append(net.norm(part, block.norms[place]) if place < len(block.norms) else part)
        if block.rope:
            parts[0] = rotate(graph, parts[0], block.rope, net.positions, net.geometry.capacity)
        return graph.op(
            "Reshape", graph.op("Concat", *parts, axis=2), graph.constant([0, 0, tap_width(tap, self._shape)])
        )
