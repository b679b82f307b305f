"""The layers in which a family describes its model, and which a dialect turns into operators."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ..engines.contract import Geometry
from ..engines.manifest import Activations
from .graph import Array, Value
from .rope import Rope


@dataclass(frozen=True)
class Linear:
    weight: Array  # [outputs, inputs], in the checkpoint's type
    bias: Array | None = None
    input_power: Array | None = None  # [inputs]: the mean square of each on real text, where that was computed


@dataclass(frozen=True)
class Norm:
    """Root-mean-square normalization, always computed in float32."""

    weight: Array
    epsilon: float


@dataclass(frozen=True)
class Shape:
    """What a dialect must know of a model before its first layer."""

    vocabulary: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    max_positions: int


@dataclass(frozen=True)
class Plan:
    """What is asked of one graph."""

    precision: str
    context: int
    is_draft: bool = False  # it only guesses, so speed counts for more than the last bit
    head_tokens: Array | None = None  # the ids that its head covers, if not all


class Dialect(Protocol):
    """Activations are [B, T, width] throughout."""

    @property
    def geometry(self) -> Geometry: ...

    @property
    def opsets(self) -> dict[str, int]: ...

    @property
    def activations(self) -> Activations:
        """An estimate, once the head is built."""

    def embed(self, table: Array) -> Value: ...

    def norm(self, x: Value, norm: Norm) -> Value: ...

    def add_norm(self, residual: Value, x: Value, norm: Norm) -> tuple[Value, Value]:
        """Returns `residual + x`, and that sum normalized."""

    def attention(
        self, x: Value, layer: int, rope: Rope, *, query: Linear, key: Linear, value: Linear, output: Linear
    ) -> Value: ...

    def swiglu(self, x: Value, *, gate: Linear, up: Linear, down: Linear) -> Value: ...

    def head(self, x: Value, linear: Linear) -> None:
        """Score the requested rows, and end the graph."""


def join(*parts: Linear) -> Linear:
    """One layer whose outputs are those of `parts` side by side. All have a bias, or none has."""
    biases = [part.bias for part in parts if part.bias is not None]
    weight = _concatenate([part.weight for part in parts])
    return Linear(weight, _concatenate(biases) if biases else None, parts[0].input_power)


def _concatenate(arrays: list[Array]) -> Array:
    mixed = len({array.dtype for array in arrays}) > 1  # numpy has no common type for bf16 and fp16
    return np.concatenate(arrays, dtype=np.float32 if mixed else None)
