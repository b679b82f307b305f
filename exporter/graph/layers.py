"""The layers in which a family describes its model: weights and settings, with no operators."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from .rope import Rope
from .writer import Array

Activation = Literal["silu", "gelu"]  # GELU in its tanh form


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


@dataclass(frozen=True)
class Embedding:
    table: Array  # [vocabulary, width]
    scale: float = 1.0
    positions: Array | None = None  # [context, width], added to the scaled rows


@dataclass(frozen=True)
class Linear:
    weight: Array  # [outputs, inputs], in the checkpoint's type
    bias: Array | None = None
    input_power: Array | None = None  # [inputs]: the mean square of each on real text, where that was computed

    def rows(self, index: slice | Array) -> "Linear":
        """The layer that has these outputs alone."""
        return Linear(self.weight[index], None if self.bias is None else self.bias[index], self.input_power)


@dataclass(frozen=True)
class Norm:
    """By the root mean square, or with a bias, by mean and variance. Always computed in float32."""

    weight: Array
    epsilon: float
    bias: Array | None = None
    folded: Array | None = None  # factors in the weight and the bias that belong to the next layer


@dataclass(frozen=True)
class Attention:
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    scale: float  # of the scores
    rope: Rope | None = None
    window: int | None = None  # how many positions a token sees, its own included
    head_norms: tuple[Norm, Norm] | None = None  # of each query head and each key head, before they are rotated
    causal: bool = True  # else every row sees all that any row does. `CpuDialect` can't do that


@dataclass(frozen=True)
class Mlp:
    """down(activation(gate(x)) * up(x)), or without a gate, down(activation(up(x)))."""

    gate: Linear | None
    up: Linear
    down: Linear
    activation: Activation


def join(*parts: Linear) -> Linear:
    """One layer whose outputs are those of `parts` side by side. All have a bias, or none has."""
    biases = [part.bias for part in parts if part.bias is not None]
    weight = _concatenate([part.weight for part in parts])
    return Linear(weight, _concatenate(biases) if biases else None, parts[0].input_power)


def split(linear: Linear, *outputs: int) -> list[Linear]:
    """The inverse of `join`, for a checkpoint that stores several layers as one."""
    ends = np.cumsum(outputs)
    return [linear.rows(slice(end - count, end)) for end, count in zip(ends, outputs, strict=True)]


def _concatenate(arrays: list[Array]) -> Array:
    mixed = len({array.dtype for array in arrays}) > 1  # numpy has no common type for bf16 and fp16
    return np.concatenate(arrays, dtype=np.float32 if mixed else None)
