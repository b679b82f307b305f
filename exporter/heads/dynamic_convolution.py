"""DFlash 2's convolutions along a block, before and after each part of a layer. Their taps depend on each row."""

import numpy as np

from ..families.loading import Weights
from ..graph.writer import Value
from .base import HeadBuilder


class DynamicConvolution:
    """A tap is a channel's own weight, plus one that the part's input gives to each group of channels."""

    def __init__(self, builder: HeadBuilder, weights: Weights, x: Value, width: int, taps: int, group: int) -> None:
        """`x` is the part's input."""
        self._builder = builder
        self._grouped = [width // group, group]
        self._own = weights.read("base_kernel", 2, taps, width).astype(np.float32).reshape(2, taps, *self._grouped)
        graph = builder.graph
        given = builder.net.linear(x, weights.linear("kernel_projection", 2 * taps * width // group, width))
        parts = graph.node("Split", [given, graph.constant([width // group] * 2 * taps)], [None] * 2 * taps, axis=2)
        self._given = [parts[:taps], parts[taps:]]

    def before(self, x: Value) -> Value:
        return self._convolve(x, 0)

    def after(self, x: Value) -> Value:
        return self._convolve(x, 1)

    def _convolve(self, x: Value, side: int) -> Value:
        """The rows before the block count as zeros."""
        graph = self._builder.graph
        op = graph.op
        x = op("Where", self._builder.is_guess(), x, graph.constant(0, "float32"))
        x = op("Reshape", x, graph.constant([0, 0, *self._grouped]))
        total = ""
        for back, (own, given) in enumerate(zip(self._own[side], self._given[side], strict=True)):
            earlier = x
            if back:
                padded = op("Pad", x, graph.constant([0, back, 0, 0, 0, 0, 0, 0]))
                earlier = op("Slice", padded, graph.constant([0]), graph.constant([-back]), graph.constant([1]))
            term = op("Mul", earlier, op("Add", graph.weight(own), op("Unsqueeze", given, graph.constant([3]))))
            total = op("Add", total, term) if total else term
        return op("Reshape", total, graph.constant([0, 0, int(np.prod(self._grouped))]))
