"""The protocols between a family, which describes layers, and a dialect, which writes one backend's operators."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from ...engines.bundle.geometry import Geometry, HiddenStateCache, ImageGeometry
from ...engines.bundle.manifest import Activations
from ...errors import ForedraftError
from ..layers.basic import Array, Embedding, Linear, Norm, Shape
from ..layers.layer import Activation, FeedForward, Layer, Mixer
from .paged_variant import PagedVariant
from .writer import GraphWriter, Value

# By the type of a block. A writer takes its input and the block. A mixer's stops before the output projection and
# returns that too, since the last layer's is written differently.
MixerWriters = Mapping[type, Callable[..., tuple[Value, Linear]]]
FeedForwardWriters = Mapping[type, Callable[..., Value]]

_Writer = TypeVar("_Writer")


@dataclass(frozen=True)
class Plan:
    """The options with which one graph is written: its precision, its context, and what it keeps or reads."""

    precision: str
    context: int
    paged_context: int = 0  # the context of its paged variant, if that is longer
    is_draft: bool = False  # it only guesses, so speed counts for more than the last bit
    draft_vocabulary: Array | None = None  # the ids that its output layer covers, if not all
    state_width: int = 0  # the total width of the hidden states that it keeps for each token
    copied_widths: tuple[int, ...] = ()  # the widths of the leading states that are copies of keys and values
    keeps_last_state: bool = False  # a kept state is from the last layer, which must then run for every row
    target_states: HiddenStateCache | None = None  # what a head reads
    flags_guesses: bool = False  # a head that takes `graph_io.IS_GUESS`
    features: int = 0  # the width of a head's `graph_io.FEATURES`
    images: ImageGeometry | None = None  # of a target that has an image encoder
    floats_from_spread: float = math.inf  # attention with this `score_spread` or more doesn't quantize its projections


class Stream(NamedTuple):
    """What one layer hands the next. Both are [B, T, width]."""

    residual: Value
    normed: Value


class Net(Protocol):
    """What a family builds its model in: a dialect, or a wrapper around one."""

    @property
    def context(self) -> int: ...

    def begin(self, embedding: Embedding, norm: Norm | None) -> Stream:
        """Embeds the pass's tokens, applies `norm` if there is one, and returns the first layer's input."""

    def layer(self, stream: Stream, layer: Layer) -> Stream: ...

    def lm_head(self, x: Value, linear: Linear, common: Array | None = None) -> None:
        """Score the requested rows, and end the graph. `common` is added to every token's weights, and not rounded."""


class Dialect(Net, Protocol):
    """Writes a model's graph in one backend's ONNX operators.

    The methods from `embed` on are for heads and their targets. They take and return float32 tensors.
    """

    def __init__(self, graph: GraphWriter, shape: Shape, plan: Plan) -> None: ...

    @classmethod
    def plan_geometry(cls, shape: Shape, plan: Plan) -> Geometry:
        """Returns the `geometry` that a graph of this shape and plan will have, without writing the graph."""

    @property
    def geometry(self) -> Geometry: ...

    @property
    def opsets(self) -> dict[str, int]: ...

    @property
    def activations(self) -> Activations:
        """An estimate of the memory that a pass's activations take. Valid once the graph has ended."""

    @property
    def paged(self) -> PagedVariant | None: ...

    def embed(self, embedding: Embedding) -> Value: ...

    def linear(self, x: Value, linear: Linear) -> Value: ...

    def norm(self, x: Value, norm: Norm) -> Value: ...

    def activate(self, x: Value, activation: Activation) -> Value: ...

    def mix(self, x: Value, block: Mixer) -> Value:
        """Writes a mixer alone, without norms or a residual sum, for a head whose layers don't fit `Layer`."""

    def feed_forward(self, x: Value, block: FeedForward) -> Value:
        """Writes a feed-forward alone, without norms or a residual sum, for a head whose layers don't fit `Layer`."""

    @property
    def positions(self) -> Value:
        """The tensor that holds the position of each row of a `Stream`."""

    def narrow(self, x: Value) -> Value:
        """Casts float32 `x` to the type of `Stream.normed`, which `lm_head` takes too."""

    def widen(self, x: Value) -> Value:
        """Casts `x` from the type of `Stream.normed` to float32."""

    def keep_states(self, states: Sequence[Value]) -> None:
        """Stores these hidden states side by side in the KV cache.

        Call it once, before `lm_head`, if the plan has a `state_width`.
        """

    def score(self, x: Value, linear: Linear, common: Array | None = None) -> tuple[Value, Value]:
        """Returns the requested rows of `x` and their logits, each [R, ...]. `lm_head` is this followed by `end`."""

    def end(self, logits: Value, features: Value = "") -> None:
        """Ends the graph by writing its outputs from `logits`, and from a head's `features` if it has any."""

    def largest(self, logits: Value, width: int, count: int) -> tuple[Value, Value]:
        """Returns the `count` largest of each row of `width` logits, best first, and their columns."""

    def use_mask(self, mask: Value) -> None:
        """Makes attention use `mask` in place of the graph's mask input. Call it before writing any layer."""


def writer_for(writers: Mapping[type, _Writer], block: object) -> _Writer:
    if type(block) not in writers:
        raise ForedraftError(f"This backend has no {type(block).__name__} layers. Export for another `--backend`.")
    return writers[type(block)]
