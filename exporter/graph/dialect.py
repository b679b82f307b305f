"""What turns a family's layers into the operators of one backend."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from ...engines.bundle.graph_io import Geometry, HiddenStateCache
from ...engines.bundle.manifest import Activations
from .layers import Attention, Embedding, Linear, Mlp, Norm
from .writer import Array, Value


@dataclass(frozen=True)
class Plan:
    """What is asked of one graph."""

    precision: str
    context: int
    is_draft: bool = False  # it only guesses, so speed counts for more than the last bit
    draft_vocabulary: Array | None = None  # the ids that its head covers, if not all
    state_width: int = 0  # of the hidden states that it keeps for each token
    keeps_last_state: bool = False  # one of them is from the last layer, which must then run for every row
    target_states: HiddenStateCache | None = None  # what a head reads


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

    def lm_head(self, x: Value, linear: Linear, common: Array | None = None) -> None:
        """Score the requested rows, and end the graph. `common` is added to every token's weights, and not rounded."""


class HeadDialect(Dialect, Protocol):
    """What a head and its target need beyond a family's layers. These take and give float32."""

    def keep_states(self, states: Sequence[Value]) -> None:
        """Put these in the cache, side by side. Call it once, before `lm_head`, if the plan has a `state_width`."""

    def linear(self, x: Value, linear: Linear) -> Value: ...

    def wide_norm(self, x: Value, norm: Norm) -> Value: ...

    def narrow(self, x: Value) -> Value:
        """To the type that `attention`, `mlp` and `lm_head` take."""

    def widen(self, x: Value) -> Value:
        """And back."""

    def substitute(self, tokens: Value, mask: Value) -> None:
        """Use these in place of the graph's inputs. Call it first."""
