"""Medusa: each head turns the target's final state into a guess at one distance, through residual layers.

A pass has a row for each head, and reads the state at the first row's position.
"""

import itertools
from typing import Any

import msgspec
import numpy as np

from ...engines.bundle.geometry import WIDEST_PASS
from ...engines.bundle.manifest import Head
from ..checkpoint.weights import Tensors
from ..families.loading import Size, Weights
from ..layers.basic import Array, Shape
from .base import HeadBuilder, HeadSpec, TargetSpec

_PREFIX = "medusa_head."  # where they are stored with the whole model


class _Config(msgspec.Struct):
    hidden_size: Size | None = None
    vocab_size: Size | None = None
    num_target_layers: Size | None = None


class Medusa:
    def __init__(self, source: str, config: dict[str, Any], target: Shape) -> None:
        read = msgspec.convert(config, _Config)
        self._target = target
        self.target_spec = TargetSpec(read.hidden_size, read.vocab_size, read.num_target_layers)
        self.taps = [target.layers + 1]

    def spec(self, tensors: Tensors) -> HeadSpec:
        prefix, heads, layers = _count(tensors)
        found = tensors.shape(f"{prefix}0.{layers}.weight")
        target_spec = TargetSpec(found[-1], found[0], self.target_spec.layers) if found else self.target_spec
        shape = Shape(self._target.vocabulary, 0, 1, 1, 2, self._target.max_positions, self._target.width)
        # A token whose weights are all zero is one that the heads were not trained to guess.
        known = np.flatnonzero(tensors.read(f"{prefix}0.{layers}.weight", *found).any(axis=-1))
        return HeadSpec(
            Head("medusa", heads), shape, target_spec, None, known=known if 0 < len(known) < found[0] else None
        )

    def build(self, builder: HeadBuilder, tensors: Tensors, rows: Array | slice) -> None:
        graph = builder.graph
        net = builder.net
        width = self._target.width
        prefix, heads, layers = _count(tensors)
        state = builder.target_states(graph.op("Gather", builder.slots(), graph.constant([0])), width)
        logits = []
        for index in range(heads):
            graph.scope = f"head.{index}"
            head = Weights(tensors, f"{prefix}{index}.")
            x = state
            for layer in range(layers):
                inner = net.linear(x, head.linear(f"{layer}.linear", width, width, biased=True))
                added = graph.op("Mul", inner, graph.op("Sigmoid", inner))
                # TensorRT-RTX 1.7 finds no kernel for a float32 sum with what was gathered from a narrower cache.
                x = net.widen(graph.op("Add", net.narrow(x), net.narrow(added)))
            logits.append(net.linear(x, head.linear(str(layers), self._target.vocabulary, width).rows(rows)))
        builder.score(logits)
        tensors.refuse_unread(prefix)


def _count(tensors: Tensors) -> tuple[str, int, int]:
    """The prefix, the heads and the residual layers of each. Published configs have these wrong."""
    prefix = _PREFIX if any(f"{_PREFIX}0.0.{name}" in tensors for name in ("linear.weight", "weight")) else ""
    layers = next(n for n in itertools.count() if f"{prefix}0.{n}.linear.weight" not in tensors)
    heads = next(n for n in itertools.count(1) if f"{prefix}{n}.{layers}.weight" not in tensors)
    return prefix, min(heads, WIDEST_PASS), layers
