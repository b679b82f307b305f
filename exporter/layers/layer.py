"""A decoder layer: a mixer, which relates tokens, and then a feed-forward, which takes each alone.

Both are blocks, whose output is added to the residual stream. A kind of block is a frozen dataclass of weights that can
`compute` itself. A dialect has a writer for each kind that it supports, and everything else takes blocks as they come.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

import numpy as np

from .basic import Array, Linear, Norm, Shape

Activation = Literal["silu", "gelu"]  # GELU in its tanh form


@dataclass(frozen=True)
class Sample:
    """A few sequences that a model is run on during export. Their rows lie one after another: [tokens, width]."""

    shape: Shape
    sequences: Sequence[slice]  # the rows of each
    calibrates: bool
    context: int  # of the graph
    peaks: list[float] = field(default_factory=list)  # the largest magnitude in each tensor that a GPU's graph narrows
    cache_errors: list[float] = field(default_factory=list)  # by attention layer: what float16 keys and values cost it
    # For layers that share them: each sequence's keys and values in the latest layer, by whether that slides.
    latest: dict[bool, tuple[list[Array], list[Array]]] = field(default_factory=dict)

    def watch(self, x: Array) -> None:
        self.peaks.append(float(max(x.max(initial=0), -x.min(initial=0))))

    def calibrator(self, inputs: Array) -> Callable[[Linear], Linear]:
        """Returns a function that sets `input_power` on a linear layer that reads `inputs`, and records their peak.

        The function returns the layer unchanged if this sample doesn't calibrate, or if the power is not finite.
        """
        self.watch(inputs)
        if not self.calibrates:
            return lambda linear: linear
        power = np.einsum("tc,tc->c", inputs, inputs) / len(inputs)
        if not np.isfinite(power).all():
            return lambda linear: linear
        return lambda linear: replace(linear, input_power=power)


class Mixer(Protocol):
    def compute(self, x: Array, sample: Sample) -> tuple[Array, "Mixer"]:
        """Runs the block on `x` in numpy.

        Returns its float32 output, and the block with its linear layers calibrated.
        """


class FeedForward(Protocol):
    def compute(self, x: Array, sample: Sample) -> tuple[Array, "FeedForward"]:
        """Runs the block on `x` in numpy.

        Returns its float32 output, and the block with its linear layers calibrated.
        """


@dataclass(frozen=True)
class PerLayerBlock:
    """A block that adds a layer's own input, from a `PerLayerEmbedding`, to the residual stream.

    It adds norm(output(activation(gate(the residual stream)) * the layer's own input)).
    """

    gate: Linear
    activation: Activation
    output: Linear
    norm: Norm


@dataclass(frozen=True)
class Layer:
    """One decoder layer: a mixer and a feed-forward, with their norms.

    Its input arrives already normalized, and it holds the next layer's norm, since backends fuse each residual sum with
    the norm that follows it.
    """

    index: int
    mixer: Mixer
    middle_norm: Norm | None  # of the feed-forward's input
    feed_forward: FeedForward
    next_norm: Norm | None  # of the next layer's input, or the output layer's
    # Norms of each block's output, before that is added to the residual stream:
    mixer_output_norm: Norm | None = None
    feed_forward_output_norm: Norm | None = None
    # Applied after both blocks:
    per_layer: PerLayerBlock | None = None
    adds_image: bool = False  # a further part of an image's features is added to its rows
    scale: float = 1.0  # of the residual stream

    @property
    def has_ending(self) -> bool:
        return self.per_layer is not None or self.adds_image or self.scale != 1
