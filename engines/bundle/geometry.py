"""The sizes of a graph: of its passes, its KV cache and its other state."""

import math
from typing import Annotated, Literal, NamedTuple

import msgspec

from .paging import LINE_BYTES, PageLayout, Paging

SLIDING = "sliding."  # in the names of the sliding layers' tensors
BATCH_LANES = 8  # the default `max_batch`, and the most lanes that an engine is built for
SPAN_BUCKET = 64
WIDEST_PASS = 64
WIDEST_GPU_PREFILL = 256  # a GPU spends most of a narrower pass reading weights
SHORTEST_GPU_SPAN = 256
TOP_K = 64  # covers the top-k that checkpoints sample with: 20, 40, 50 or 64
MOST_UNSETTLED = 32  # tokens that can be taken back from a recurrent state
_WIDE_STEP = 128  # a GPU's widest passes are padded to a multiple of this many rows
_SLIDING_SLACK = 128  # tokens that are decoded, at least, before a sliding layer drops more
_SLIDING_COPIES = 3  # copies of a lone sequence's windows: the live one, and those that are saved

FloatType = Literal["float32", "float16", "bfloat16"]
ITEM_BYTES = {"int64": 8, "int32": 4, "float32": 4, "float16": 2, "bfloat16": 2}

_Count = Annotated[int, msgspec.Meta(ge=1)]
_Size = Annotated[int, msgspec.Meta(ge=0)]


class HiddenStateCache(msgspec.Struct, frozen=True):
    """Hidden states, stored as `count` extra tensors of the KV cache with the shape and type of a layer's keys.

    So rollback and prefix copying apply to them too, and a head that was paused finds them all there.
    """

    count: _Count
    kv_heads: _Count
    capacity: _Count
    head_size: _Count
    dtype: FloatType


class Recurrence(msgspec.Struct, frozen=True):
    """A model's recurrent layers. Each convolves its recent inputs, and may fold the result into a state."""

    layers: _Count
    history: _Count  # earlier inputs that the convolution reads
    width: _Count  # of an input
    state: tuple[_Count, _Count, _Count] | None  # heads, key size and value size


class SlidingCache(msgspec.Struct, frozen=True):
    """The sizes of the sliding layers' KV cache, where it is separate. See `engines/states/sliding.py`."""

    layers: _Count
    kv_heads: _Count
    head_size: _Count
    window: _Count
    kept: _Count  # slots that take memory
    capacity: _Count  # either `kept`, or the other layers' capacity


class ImageGeometry(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a target takes the features of images."""

    width: _Count  # of a row: its embedding, and then what is added after each of the first layers
    has_axes: bool = False  # its RoPE takes three positions for each token: time, height and width
    most_together: _Size = 0  # rows of the largest image, if those see each other and so must share a pass


class Geometry(msgspec.Struct, frozen=True, omit_defaults=True):
    """The sizes from which a graph's inputs and outputs follow."""

    vocabulary: _Count
    layers: _Size  # those with attention
    kv_heads: _Count
    head_size: _Count
    context: _Count  # positions: prompt and output together
    capacity: _Count  # cache slots: the context, and room for one more pass
    widest_pass: _Count
    top_k: _Count
    widest_prefill: _Count = WIDEST_PASS  # a pass that scores one row may be this wide
    cache_type: FloatType = "float32"
    in_cpu_dialect: bool = False  # the CPU's own graph: not one for a GPU, Optimum's or a DFlash head's
    sums_logits: bool = False
    read_only_cache: bool = False  # a pass returns its keys and values, and the caller stores them
    # How many tensors of hidden states its KV cache has, after the keys and values.
    state_tensors: _Size = msgspec.field(default=0, name="state_sheets")
    target_states: HiddenStateCache | None = None  # for a head: the target's hidden states, which it reads
    returns_logsumexp: bool = False
    tree_mask: bool = False  # it takes TREE_MASK in place of MASK, so no shape depends on the sequence's length
    capturable: bool = False  # onnxruntime can capture a pass as one graph. It also returns PACKED_SUMMARIES
    flags_guesses: bool = False  # a head that takes IS_GUESS
    guess_offset: _Size = 0  # for a head without IS_GUESS: a guess is marked by adding this to its token id
    recurrence: Recurrence | None = None
    sliding: SlidingCache | None = None  # its layers are not among `layers`
    prefix: str = ""  # SLIDING, in the `sliding_geometry` alone
    lookup_width: _Size = 0  # the width of the input LOOKED_UP, or 0 without it
    features: _Size = 0  # the width of the output FEATURES, or 0 without it
    # Under long RoPE, the longest sequence that uses the short factors. It is set only if the context is longer than
    # that, and the graph then takes LONG_ROPE.
    short_rope_length: _Size = 0
    images: ImageGeometry | None = None
    # Never in a manifest. Keys and values are float16, and each SPAN_BUCKET slots' keys are stored transposed.
    transposes_keys: bool = False
    paging: Paging | None = None  # set by `paged`. A manifest stores it in `Graph.paging`, never here

    def paged(self, paging: Paging, widest_prefill: int = 0) -> "Geometry":
        """Returns the geometry of the graph's paged variant. `widest_prefill` can widen its prefill, not narrow it."""
        own = {
            "widest_prefill": max(widest_prefill, self.widest_prefill),
            "short_rope_length": paging.short_rope_length,
        }
        geometry = msgspec.structs.replace(self, paging=paging, context=paging.context, capturable=False, **own)
        capacity = geometry.capacity_for(paging.context)
        sliding = None
        if paging.sliding:
            layers = SlidingLayers(*paging.sliding)
            sliding = SlidingCache(*layers, min(layers.kept(geometry.widest_prefill), capacity), capacity)
        return msgspec.structs.replace(geometry, capacity=capacity, sliding=sliding)

    @property
    def page_layouts(self) -> list[PageLayout]:
        """The layout of each group of pages in a paged variant: the main one, then any for the sliding layers."""
        assert self.paging
        whole = PageLayout(self.paging.lines, self.head_size, self.paging.state_width)
        return [whole, PageLayout(self.paging.sliding_lines, self.sliding.head_size)] if self.sliding else [whole]

    @property
    def pads_recurrent_lanes(self) -> bool:
        """Whether recurrent layers take their states as tensors, and so need a lane for each sequence."""
        return bool(self.recurrence) and not (self.paging and self.paging.on_host)

    def capacity_for(self, context: int) -> int:
        return span_for(context + max(self.widest_pass, self.widest_prefill))

    def span_holding(self, slots: int) -> int:
        """Returns the shortest of `spans` that has at least `slots` slots."""
        span = max(power_of_two(slots), SHORTEST_GPU_SPAN)
        return span if span < self.context else self.capacity

    @property
    def spans(self) -> list[int]:
        """The lengths of KV cache for which a GPU's passes are captured at load. They double, up to the capacity."""
        spans = [self.span_holding(1)]
        while spans[-1] < self.capacity:
            spans.append(self.span_holding(spans[-1] + 1))
        return spans

    @property
    def cache_in_blocks(self) -> bool:
        """Whether the graph takes keys and values in blocks of slots.

        It reads all that it is given, which may be fewer than the capacity.
        """
        return self.read_only_cache and self.tree_mask

    @property
    def kv_type(self) -> FloatType:
        """The element type of keys and values. Hidden states always have the `cache_type`."""
        return "float16" if self.transposes_keys else self.cache_type

    @property
    def states(self) -> HiddenStateCache | None:
        sizes = self.kv_heads, self.capacity, self.head_size
        return HiddenStateCache(self.state_tensors, *sizes, self.cache_type) if self.state_tensors else None

    @property
    def tensors(self) -> int:
        """How many tensors its KV cache has: keys, values and hidden states."""
        return 2 * self.layers + self.state_tensors

    @property
    def returned_tensors(self) -> int:
        """How many of the KV cache's tensors, counted from the last, a pass doesn't write.

        The pass returns their new rows instead, for the caller to store.
        """
        if self.read_only_cache:
            return self.tensors
        return self.state_tensors if self.in_cpu_dialect and not self.paging else 0

    @property
    def slot_bytes(self) -> int:
        """The bytes that one token takes in the KV cache."""
        if self.paging:
            return self.paging.slot_bytes
        states = self.state_tensors * self.head_size * ITEM_BYTES[self.cache_type]
        return self.kv_heads * (2 * self.layers * self.row_bytes + states)

    @property
    def row_bytes(self) -> int:
        """The bytes of one head's key or value for one token."""
        return self.head_size * ITEM_BYTES[self.kv_type]

    @property
    def all_layers(self) -> int:
        """The number of layers that keep anything of earlier tokens: attention, recurrent and sliding."""
        return self.layers + sum(kind.layers for kind in (self.recurrence, self.sliding) if kind)

    @property
    def sliding_geometry(self) -> "Geometry":
        """A geometry whose only KV cache is the sliding layers'. It has no layers if `sliding` is None."""
        bare = {"state_tensors": 0, "target_states": None, "tree_mask": False, "recurrence": None, "sliding": None}
        geometry = msgspec.structs.replace(self, layers=0, prefix=SLIDING, paging=None, **bare)
        if not (own := self.sliding):
            return geometry
        heads = {"kv_heads": own.kv_heads, "head_size": own.head_size}
        return msgspec.structs.replace(geometry, layers=own.layers, capacity=own.capacity, **heads)

    @property
    def state_bytes(self) -> int:
        """The bytes of one sequence's `graph_io.state_pasts`: its recurrent states or its sliding windows."""
        if self.sliding:
            slot_bytes = self.paging.sliding_lines * LINE_BYTES if self.paging else self.sliding_geometry.slot_bytes
            return self.sliding.kept * slot_bytes
        if not (own := self.recurrence):
            return 0
        values = (own.history + MOST_UNSETTLED) * own.width + (math.prod(own.state) if own.state else 0)
        return own.layers * values * ITEM_BYTES["float32"]

    @property
    def spare_saves(self) -> int:
        """How many saved states there is room for, beyond one for each sequence."""
        return 2 if self.recurrence else 1


class SlidingLayers(NamedTuple):
    """The sizes of a model's sliding-window layers, counting only those that have a KV cache."""

    layers: int
    kv_heads: int
    head_size: int
    window: int

    def kept(self, widest_prefill: int) -> int:
        """Returns how many slots take memory if the layers drop what lies before their window."""
        return span_for(self.window + WIDEST_PASS + widest_prefill + _SLIDING_SLACK)

    def should_drop(self, widest_prefill: int, capacity: int) -> bool:
        return _SLIDING_COPIES * self.kept(widest_prefill) < capacity


def plan_geometry(
    *,
    vocabulary: int,
    layers: int,
    kv_heads: int,
    head_size: int,
    context: int,
    gpu_type: FloatType | None = None,
    read_only_cache: bool = False,
    tree_mask: bool = False,
    state_width: int = 0,
    target_states: HiddenStateCache | None = None,
    flags_guesses: bool = False,
    recurrence: Recurrence | None = None,
    sliding: SlidingLayers | None = None,
    lookup_width: int = 0,
    features: int = 0,
    short_rope_length: int = 0,
    images: ImageGeometry | None = None,
) -> Geometry:
    """Works out a graph's geometry from its model's sizes.

    `gpu_type` is the type that a GPU's graph computes in. Without it, the graph is the CPU's. `layers` includes the
    `sliding` ones.
    """
    widest_prefill = WIDEST_GPU_PREFILL if gpu_type else WIDEST_PASS
    if tree_mask and recurrence and recurrence.state:
        widest_prefill //= 2  # TensorRT's delta rule takes time with the cube of the rows
    if images and images.most_together > widest_prefill:
        widest_prefill = images.most_together + -images.most_together % _WIDE_STEP
    capacity = span_for(context + widest_prefill)
    apart = None
    if sliding:
        kept = sliding.kept(widest_prefill) if sliding.should_drop(widest_prefill, capacity) else capacity
        if kept < capacity or (sliding.kv_heads, sliding.head_size) != (kv_heads, head_size):
            apart = SlidingCache(*sliding, kept=kept, capacity=kept if gpu_type else capacity)
    return Geometry(
        vocabulary=vocabulary,
        layers=layers - (apart.layers if apart else 0),
        kv_heads=kv_heads,
        head_size=head_size,
        context=context,
        capacity=capacity,
        widest_pass=WIDEST_PASS,
        top_k=min(TOP_K, vocabulary),
        widest_prefill=widest_prefill,
        cache_type=gpu_type or "float32",
        in_cpu_dialect=gpu_type is None,
        sums_logits=gpu_type is not None,
        read_only_cache=read_only_cache,
        state_tensors=-(-state_width // (kv_heads * head_size)),
        target_states=target_states,
        returns_logsumexp=gpu_type is not None,
        tree_mask=tree_mask,
        flags_guesses=flags_guesses,
        recurrence=recurrence,
        sliding=apart,
        lookup_width=lookup_width,
        features=features,
        short_rope_length=short_rope_length if short_rope_length < context else 0,
        images=images,
    )


def span_for(end: int) -> int:
    """Returns the mask's width for a pass that fills the KV cache up to slot `end`.

    That is one spare column for padding, rounded up to a multiple of SPAN_BUCKET.
    """
    return (end // SPAN_BUCKET + 1) * SPAN_BUCKET


def power_of_two(count: int) -> int:
    """The least power of two that is at least `count`, for padding a shape to its bucket."""
    return 1 << (count - 1).bit_length()
