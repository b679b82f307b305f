"""What turns a family's layers into the operators of one backend."""

from dataclasses import dataclass
from typing import Protocol

from ..engines.contract import Geometry
from ..engines.manifest import Activations
from .graph import Array, Value
from .layers import Attention, Embedding, Linear, Mlp, Norm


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

    def embed(self, embedding: Embedding) -> Value: ...

    def norm(self, x: Value, norm: Norm) -> Value: ...

    def add_norm(self, residual: Value, x: Value, norm: Norm, first: Norm | None = None) -> tuple[Value, Value]:
        """Returns `residual + x`, and that sum normalized. `first` normalizes `x` before it is added."""

    def attention(self, x: Value, index: int, layer: Attention) -> Value: ...

    def mlp(self, x: Value, layer: Mlp) -> Value: ...

    def head(self, x: Value, linear: Linear, common: Array | None = None) -> None:
        """Score the requested rows, and end the graph. `common` is added to every token's weights, and not rounded."""
