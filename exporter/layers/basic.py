"""The parts that all kinds of layer are made of. Those that compute do so in numpy and float32."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...engines.bundle.geometry import Recurrence, SlidingLayers
from .grid import Grid, join_grids
from .lazy_matrix import LazyMatrix, Matrix, stack

Array = NDArray[Any]

_OUTPUTS_A_TASK = 256


@dataclass(frozen=True)
class Shape:
    """What must be known of a model before its first layer."""

    vocabulary: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    max_positions: int
    width: int  # of the residual stream
    recurrence: Recurrence | None = None
    sliding: SlidingLayers | None = None  # their heads may differ from the others'
    sharing_layers: int = 0  # how many layers attend to an earlier layer's keys and values
    lookup_width: int = 0  # of a `PerLayerEmbedding`
    logit_scale: float = 1.0
    logit_cap: float | None = None  # logits become cap * tanh(logit / cap)
    short_rope_length: int = 0  # see `RopeSettings.short_length`

    @property
    def cached_layers(self) -> int:
        """The number of layers that have a KV cache of their own."""
        return self.layers - self.sharing_layers - (self.recurrence.layers if self.recurrence else 0)

    def of_layer(self, sliding: bool) -> "Shape":
        """Returns this shape with the KV heads and head size of a sliding layer, or of a full one."""
        if sliding and self.sliding:
            return replace(self, kv_heads=self.sliding.kv_heads, head_size=self.sliding.head_size)
        return self


@dataclass(frozen=True)
class Embedding:
    table: Array  # [vocabulary, width]
    scale: float = 1.0
    positions: Array | None = None  # [context, width], added to the scaled rows
    per_layer: "PerLayerEmbedding | None" = None


@dataclass(frozen=True)
class Linear:
    weight: Matrix  # [outputs, inputs], in the checkpoint's type
    bias: Array | None = None
    input_power: Array | None = None  # [inputs]: the mean square of each on real text, where that was computed
    grid: Grid | None = None  # the same weights, if the checkpoint has them as integers

    def rows(self, index: slice | Array) -> "Linear":
        """Returns a layer that has only the outputs at `index`."""
        bias = None if self.bias is None else self.bias[index]
        return Linear(self.weight[index], bias, self.input_power, self.grid.rows(index) if self.grid else None)

    def scaled(self, factor: float) -> "Linear":
        """Returns a layer whose outputs are `factor` times this one's."""
        if factor == 1:
            return self
        outputs, inputs = self.weight.shape
        weight = LazyMatrix(outputs, inputs, lambda rows: self.weight[rows].astype(np.float32) * np.float32(factor))
        bias = None if self.bias is None else self.bias.astype(np.float32) * factor
        grid = self.grid and replace(self.grid, scales=self.grid.scales * np.float32(factor))
        return Linear(weight, bias, self.input_power, grid)

    def compute(self, x: Array) -> Array:
        """Applies the layer to `x`.

        It works in fixed blocks of outputs, each on one thread, so that the bits don't depend on the number of cores.
        """
        weight = self.weight.astype(np.float32, copy=False)
        product = np.empty((*x.shape[:-1], len(weight)), np.result_type(x, weight))

        def multiply(first: int) -> None:
            outputs = slice(first, first + _OUTPUTS_A_TASK)
            with np.errstate(over="ignore", invalid="ignore"):  # callers look for an overflow in the result
                product[..., outputs] = x @ weight[outputs].T

        with ThreadPoolExecutor() as pool:
            list(pool.map(multiply, range(0, len(weight), _OUTPUTS_A_TASK)))
        if self.bias is not None:
            product += self.bias.astype(np.float32)
        return product


@dataclass(frozen=True)
class Norm:
    """An RMSNorm, or a LayerNorm if it has a bias. Always computed in float32."""

    weight: Array
    epsilon: float
    bias: Array | None = None
    folded: Array | None = None  # factors in the weight and the bias that belong to the next layer

    def channels(self, order: Array) -> "Norm":
        """Returns the equivalent norm for inputs whose channels are permuted by `order`."""
        return Norm(self.weight[order], self.epsilon, None if self.bias is None else self.bias[order])

    def compute(self, x: Array) -> Array:
        if self.bias is not None:
            x = x - x.mean(axis=-1, keepdims=True)
        normalized: Array = x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + self.epsilon)
        normalized *= self.weight.astype(np.float32)
        if self.bias is not None:
            normalized += self.bias.astype(np.float32)
        return normalized


@dataclass(frozen=True)
class PerLayerEmbedding:
    """Each layer's own input: (norm(its part of projection(embedding)) + its part of the table's row) * scale."""

    table: Matrix  # [vocabulary, layers * size]
    table_scale: float
    projection: Linear
    norm: Norm
    scale: float

    def compute(self, embedded: Array, tokens: Array) -> Array:
        """Returns each layer's own input for these tokens: [layers, tokens, size]."""
        by_layer = len(tokens), -1, len(self.norm.weight)
        looked_up = self.table[tokens].astype(np.float32).reshape(by_layer) * self.table_scale
        x: Array = (self.norm.compute(self.projection.compute(embedded).reshape(by_layer)) + looked_up) * self.scale
        return x.swapaxes(0, 1)


def join(*parts: Linear) -> Linear:
    """One layer whose outputs are those of `parts` side by side."""
    biases = []
    if any(part.bias is not None for part in parts):
        biases = [np.zeros(len(part.weight), np.float32) if part.bias is None else part.bias for part in parts]
    weights = [part.weight for part in parts]
    arrays = [weight for weight in weights if isinstance(weight, np.ndarray)]
    weight = _concatenate(arrays) if len(arrays) == len(weights) else stack(weights)
    grid = join_grids([part.grid for part in parts])
    return Linear(weight, _concatenate(biases) if biases else None, parts[0].input_power, grid)


def split(linear: Linear, *outputs: int) -> list[Linear]:
    """Splits a layer into several with these numbers of `outputs`, for a checkpoint that stores them joined."""
    ends = np.cumsum(outputs)
    return [linear.rows(slice(end - count, end)) for end, count in zip(ends, outputs, strict=True)]


def _concatenate(arrays: list[Array]) -> Array:
    mixed = len({array.dtype for array in arrays}) > 1  # numpy has no common type for bf16 and fp16
    return np.concatenate(arrays, dtype=np.float32 if mixed else None)
