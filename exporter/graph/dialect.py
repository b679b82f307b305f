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
    """What is asked of one graph."""

    precision: str
    context: int
    paged_context: int = 0  # of its paged variant, if that is longer
    is_draft: bool = False  # it only guesses, so speed counts for more than the last bit
    draft_vocabulary: Array | None = None  # the ids that its output layer covers, if not all
    state_width: int = 0  # of the hidden states that it keeps for each token
    copied_widths: tuple[int, ...] = ()  # of the first of those, which are copies of keys and values
    keeps_last_state: bool = False  # one of them is from the last layer, which must then run for every row
    target_states: HiddenStateCache | None = None  # what a head reads
    flags_guesses: bool = False  # a head that takes `graph_io.IS_GUESS`
    features: int = 0  # of a head's `graph_io.FEATURES`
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
        """The first layer's input."""

    def layer(self, stream: Stream, layer: Layer) -> Stream: ...

    def lm_head(self, x: Value, linear: Linear, common: Array | None = None) -> None:
        """Score the requested rows, and end the graph. `common` is added to every token's weights, and not rounded."""


class Dialect(Net, Protocol):
    """The methods from `embed` on are for heads and their targets. They take and give float32."""

    def __init__(self, graph: GraphWriter, shape: Shape, plan: Plan) -> None: ...

    @classmethod
    def plan_geometry(cls, shape: Shape, plan: Plan) -> Geometry:
        """The `geometry` that a graph will have."""

    @property
    def geometry(self) -> Geometry: ...

    @property
    def opsets(self) -> dict[str, int]: ...

    @property
    def activations(self) -> Activations:
        """An estimate, once the graph has ended."""

    @property
    def paged(self) -> PagedVariant | None: ...

    def embed(self, embedding: Embedding) -> Value: ...

    def linear(self, x: Value, linear: Linear) -> Value: ...

    def norm(self, x: Value, norm: Norm) -> Value: ...

    def activate(self, x: Value, activation: Activation) -> Value: ...

    def mix(self, x: Value, block: Mixer) -> Value:
        """The block alone, for a head whose layers are no `Layer`."""

    def feed_forward(self, x: Value, block: FeedForward) -> Value:
        """Likewise."""

    @property
    def positions(self) -> Value:
        """Of the rows of a `Stream`."""

    def narrow(self, x: Value) -> Value:
        """To the type of `Stream.normed`, which `lm_head` takes too."""

    def widen(self, x: Value) -> Value:
        """And back."""

    def keep_states(self, states: Sequence[Value]) -> None:
        """Put these in the KV cache, side by side. Call it once, before `lm_head`, if the plan has a `state_width`."""

    def score(self, x: Value, linear: Linear, common: Array | None = None) -> tuple[Value, Value]:
        """The first half of `lm_head`: the requested rows of `x` and their logits, each [R, ...]."""

    def end(self, logits: Value, features: Value = "") -> None:
        """The second half."""

    def largest(self, logits: Value, width: int, count: int) -> tuple[Value, Value]:
        """The `count` largest of each row of `width` logits, best first, and their columns."""

    def use_mask(self, mask: Value) -> None:
        """Attend under this mask in place of the graph's input. Call it first."""


def writer_for(writers: Mapping[type, _Writer], block: object) -> _Writer:
    if type(block) not in writers:
        raise ForedraftError(f"This backend has no {type(block).__name__} layers. Export for another `--backend`.")
    return writers[type(block)]
