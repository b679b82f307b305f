"""Names, shapes and types of a verification graph's tensors, for exporter and runtime alike."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

TOKENS = "tokens"
POSITIONS = "positions"
MASK = "mask"
TREE_MASK = "tree_mask"
WRITE_INDEX = "write_index"
LOGIT_ROWS = "logit_rows"
IS_GUESS = "is_guess"
LOGITS = "logits"
TOP_IDS = "top_ids"
TOP_LOGITS = "top_logits"
LOGIT_SUMS = "logit_sums"
LOGSUMEXP = "logsumexp"
PACKED_SUMMARIES = "packed_summaries"
NEW_ROWS = "new_rows"
FROM_SLOTS = "from_slots"
TO_SLOTS = "to_slots"
LANE_ROWS = "rows"
OWN_ROWS = "own_rows"
LANES_USED = "lanes_used"
TARGET_LANE = "target_lane"
REPLAYED = "replayed"
FOLDS = "folds"
SLIDING_INDEX = "sliding_index"
LOOKED_UP = "looked_up"
FEATURES = "features"
SLIDING = "sliding."  # in the names of the sliding layers' tensors

# A `cuda` or `webgpu` graph's companions are its variants, by provider, two `gatherers`, two `state_copiers`, and a
# second mover.
PICKER = "picker"
RESIZER = "resizer"
SAVER = "saver"
RESTORER = "restorer"
SLIDING_MOVER = "sliding.mover"
RESIZING_PROVIDERS = ("webgpu",)  # their variant attends to the whole KV cache, which must be as long as the mask

# Symbolic axes: requests, new tokens, mask columns, rows that need logits, and cache rows to move.
BATCH = "B"
ROWS = "T"
SPAN = "S"
SCORED = "R"
MOVED = "P"
TARGET_BATCH = "L"  # the target's B, in a head's graph
BLOCKS = "N"  # S, in blocks of SPAN_BUCKET slots
RECURRING = "Q"  # the rows that recurrent layers run: those that are replayed, and then T

# Added to the score of a slot that a row must not see. Finite, so that no kernel meets inf - inf.
HIDDEN = -1e30
HIDDEN_IN_FLOAT16 = -5e4  # there HIDDEN is -inf. This leaves room to add a score and stay finite

SPAN_BUCKET = 64
WIDEST_PASS = 64
WIDEST_GPU_PREFILL = 256  # a GPU spends most of a narrower pass reading weights
TOP_K = 64  # covers the top-k that checkpoints sample with: 20, 40, 50 or 64
BATCH_LANES = 8
MOST_UNSETTLED = 32  # tokens that can be taken back from a recurrent state
_SLIDING_SLACK = 128  # tokens that are decoded, at least, before a sliding layer drops more
_SLIDING_COPIES = 3  # of a lone sequence's windows: the live ones, and those that are saved

FloatType = Literal["float32", "float16", "bfloat16"]
ITEM_BYTES = {"int64": 8, "float32": 4, "float16": 2, "bfloat16": 2}

_Count = Annotated[int, msgspec.Meta(ge=1)]
_Size = Annotated[int, msgspec.Meta(ge=0)]


class Tensor(msgspec.Struct, frozen=True):
    name: str
    dtype: str
    shape: tuple[int | str, ...]

    def sized(self, axes: Mapping[str, int]) -> tuple[int, ...]:
        known = {TARGET_BATCH: 1, BLOCKS: axes.get(SPAN, 0) // SPAN_BUCKET}
        known |= {RECURRING: axes.get(ROWS, 0) + MOST_UNSETTLED, **axes}
        return tuple(known[size] if isinstance(size, str) else size for size in self.shape)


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
    """The KV cache of the sliding layers, where they have one apart. See `engines/states/sliding.py`."""

    layers: _Count
    kv_heads: _Count
    head_size: _Count
    window: _Count
    kept: _Count  # slots that take memory
    capacity: _Count  # those, or the other layers' capacity


class Geometry(msgspec.Struct, frozen=True, omit_defaults=True):
    """The sizes from which a graph's inputs and outputs follow. The defaults describe the CPU's graph."""

    vocabulary: _Count
    layers: _Size  # with attention
    kv_heads: _Count
    head_size: _Count
    context: _Count  # positions: prompt and output together
    capacity: _Count  # cache slots: the context, and room for one more pass
    widest_pass: _Count
    top_k: _Count
    widest_prefill: _Count = WIDEST_PASS  # a pass that scores one row may be this wide
    cache_type: FloatType = "float32"
    sums_logits: bool = False
    read_only_cache: bool = False  # a pass returns its keys and values, and the caller stores them
    state_sheets: _Size = 0  # in its own KV cache, after the keys and values
    target_states: HiddenStateCache | None = None  # what a head reads
    returns_logsumexp: bool = False
    tree_mask: bool = False  # it takes TREE_MASK in place of MASK, so no shape depends on the sequence's length
    capturable: bool = False  # onnxruntime can capture a pass as one graph. It also returns PACKED_SUMMARIES
    flags_guesses: bool = False  # a head that takes IS_GUESS
    recurrence: Recurrence | None = None
    sliding: SlidingCache | None = None  # its layers are not among `layers`
    prefix: str = ""  # SLIDING, in the `sliding_geometry` alone
    lookup_width: _Size = 0  # of LOOKED_UP
    features: _Size = 0  # of FEATURES

    def capacity_for(self, context: int) -> int:
        return span_for(context + max(self.widest_pass, self.widest_prefill))

    @property
    def in_cpu_dialect(self) -> bool:
        """True for the CPU's own graphs. Those for a GPU, Optimum's and a DFlash head's all sum their logits."""
        return not self.sums_logits

    @property
    def cache_in_blocks(self) -> bool:
        """The graph reads all the keys and values that it is given, which may be fewer than the capacity."""
        return self.read_only_cache and self.tree_mask

    @property
    def largest_axes(self) -> dict[str, int]:
        """A buffer of these sizes holds any pass."""
        return axes(self.widest_prefill, self.capacity, self.widest_pass)

    @property
    def states(self) -> HiddenStateCache | None:
        sizes = self.kv_heads, self.capacity, self.head_size
        return HiddenStateCache(self.state_sheets, *sizes, self.cache_type) if self.state_sheets else None

    @property
    def sheets(self) -> int:
        """How many tensors its KV cache has: keys, values and hidden states."""
        return 2 * self.layers + self.state_sheets

    @property
    def returned_sheets(self) -> int:
        """The last so many, which a pass doesn't write. It returns their new rows, for the caller to store."""
        if self.read_only_cache:
            return self.sheets
        return self.state_sheets if self.in_cpu_dialect else 0

    @property
    def slot_bytes(self) -> int:
        """What one token takes in the KV cache."""
        return self.sheets * self.kv_heads * self.row_bytes

    @property
    def row_bytes(self) -> int:
        """Of one head's key or value."""
        return self.head_size * ITEM_BYTES[self.cache_type]

    @property
    def all_layers(self) -> int:
        """Those that keep anything of earlier tokens."""
        return self.layers + sum(kind.layers for kind in (self.recurrence, self.sliding) if kind)

    @property
    def sliding_geometry(self) -> "Geometry":
        """As if the sliding layers' KV cache were the only one. Without those, it has no layers."""
        bare = {"state_sheets": 0, "target_states": None, "tree_mask": False, "recurrence": None, "sliding": None}
        sizes = msgspec.structs.replace(self, layers=0, prefix=SLIDING, **bare)
        if not (own := self.sliding):
            return sizes
        heads = {"kv_heads": own.kv_heads, "head_size": own.head_size}
        return msgspec.structs.replace(sizes, layers=own.layers, capacity=own.capacity, **heads)

    @property
    def state_bytes(self) -> int:
        """What one sequence's `state_pasts` take."""
        if self.sliding:
            return self.sliding.kept * self.sliding_geometry.slot_bytes
        return sum(4 * math.prod(tensor.sized({BATCH: 1})) for tensor in recurrent_pasts(self))


class SlidingLayers(NamedTuple):
    """Those of a model's layers with a KV cache that have a window."""

    layers: int
    kv_heads: int
    head_size: int
    window: int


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
) -> Geometry:
    """`gpu_type` is what a GPU's graph computes in. Without it, the graph is the CPU's. `layers` include `sliding`."""
    widest_prefill = WIDEST_GPU_PREFILL if gpu_type else WIDEST_PASS
    if tree_mask and recurrence and recurrence.state:
        widest_prefill //= 2  # TensorRT's delta rule takes time with the cube of the rows
    capacity = span_for(context + widest_prefill)
    apart = None
    if sliding:
        kept = span_for(sliding.window + WIDEST_PASS + widest_prefill + _SLIDING_SLACK)
        kept = kept if _SLIDING_COPIES * kept < capacity else capacity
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
        sums_logits=gpu_type is not None,
        read_only_cache=read_only_cache,
        state_sheets=-(-state_width // (kv_heads * head_size)),
        target_states=target_states,
        returns_logsumexp=gpu_type is not None,
        tree_mask=tree_mask,
        flags_guesses=flags_guesses,
        recurrence=recurrence,
        sliding=apart,
        lookup_width=lookup_width,
        features=features,
    )


def span_for(end: int) -> int:
    """Mask columns for a pass that fills the KV cache up to slot `end`: one spare for padding, then a bucket."""
    return (end // SPAN_BUCKET + 1) * SPAN_BUCKET


def power_of_two(count: int) -> int:
    """The least power of two that is at least `count`, for padding a shape to its bucket."""
    return 1 << (count - 1).bit_length()


def axes(rows: int, span: int, num_logits: int) -> dict[str, int]:
    """The sizes of a pass for one request."""
    return {BATCH: 1, ROWS: rows, SPAN: span, SCORED: num_logits}


def past_names(layer: int, prefix: str = "") -> tuple[str, str]:
    return f"past.{prefix}{layer}.key", f"past.{prefix}{layer}.value"


def present_names(layer: int, prefix: str = "") -> tuple[str, str]:
    return f"present.{prefix}{layer}.key", f"present.{prefix}{layer}.value"


def state_names(sheet: int) -> tuple[str, str]:
    return f"past.states.{sheet}", f"present.states.{sheet}"


def recent_names(layer: int) -> tuple[str, str]:
    """Past and present. `layer` counts the recurrent ones, here and in `recurrent_names`."""
    return f"past.recent.{layer}", f"present.recent.{layer}"


def recurrent_names(layer: int) -> tuple[str, str]:
    return f"past.recurrent.{layer}", f"present.recurrent.{layer}"


def recurrent_pasts(geometry: Geometry) -> tuple[Tensor, ...]:
    """Each recurrent layer's recent inputs, and then each one's state. See `engines/states/recurrent.py`.

    The inputs are those of the last `history` settled tokens, and of the unsettled ones after them.
    """
    return _recurrent(0, geometry)


def recurrent_presents(geometry: Geometry) -> tuple[Tensor, ...]:
    """Each may share its buffer with its past."""
    return _recurrent(1, geometry)


def state_pasts(geometry: Geometry) -> tuple[Tensor, ...]:
    """What can't simply be rolled back, and so is saved: the recurrent tensors, or the sliding layers' KV cache."""
    return recurrent_pasts(geometry) + pasts(geometry.sliding_geometry)


def state_presents(geometry: Geometry) -> tuple[Tensor, ...]:
    return recurrent_presents(geometry) + presents(geometry.sliding_geometry)


def pasts(geometry: Geometry) -> tuple[Tensor, ...]:
    """Key and value, layer by layer, and then any states. `presents` and NEW_ROWS keep this order."""
    return _caches(past_names, 0, geometry)


def presents(geometry: Geometry) -> tuple[Tensor, ...]:
    """Each shares its buffer with its past."""
    return _caches(present_names, 1, geometry)[: geometry.sheets - geometry.returned_sheets]


def target_states(geometry: Geometry) -> tuple[Tensor, ...]:
    """A head's graph reads these in place: they are the last tensors of the target's KV cache."""
    if not (sheets := geometry.target_states):
        return ()
    shape = (TARGET_BATCH, sheets.kv_heads, sheets.capacity, sheets.head_size)
    return tuple(Tensor(f"target.states.{index}", sheets.dtype, shape) for index in range(sheets.count))


def step_inputs(geometry: Geometry) -> tuple[Tensor, ...]:
    mask = Tensor(MASK, "float32", (BATCH, 1, ROWS, SPAN))
    if geometry.tree_mask:  # the pass's own columns. Every row sees the slots before them, and none sees those after
        mask = Tensor(TREE_MASK, "float32", (BATCH, 1, ROWS, ROWS))
    tensors = [
        Tensor(TOKENS, "int64", (BATCH, ROWS)),
        Tensor(POSITIONS, "int64", (BATCH, ROWS)),
        mask,
        Tensor(WRITE_INDEX, "int64", (BATCH,)),
        Tensor(LOGIT_ROWS, "int64", (SCORED,)),  # indices into the flattened [B * T] rows
    ]
    if geometry.flags_guesses:  # 1 for a row whose hidden state the target has yet to compute, else 0
        tensors.append(Tensor(IS_GUESS, "float32", (BATCH, ROWS)))
    if geometry.recurrence:
        tensors.append(Tensor(REPLAYED, "int64", (BATCH,)))
        tensors.append(Tensor(FOLDS, "float32", (BATCH, RECURRING)))  # 1 for each row that is settled, and then 0
    if geometry.sliding and not geometry.in_cpu_dialect:
        tensors.append(Tensor(SLIDING_INDEX, "int64", (BATCH,)))
    if geometry.lookup_width:  # each token's row of the graph's table, which stays on the host
        tensors.append(Tensor(LOOKED_UP, "float32", (BATCH, ROWS, geometry.lookup_width)))
    return tuple(tensors)


def summaries(geometry: Geometry) -> tuple[Tensor, ...]:
    """What a pass copies from a GPU. It settles every greedy token, and most sampled ones."""
    tensors = [
        Tensor(TOP_IDS, "int64", (SCORED, geometry.top_k)),  # best first: column 0 is the argmax
        Tensor(TOP_LOGITS, "float32", (SCORED, geometry.top_k)),
    ]
    if geometry.sums_logits:  # a row's sum is finite only if all its logits are
        tensors.append(Tensor(LOGIT_SUMS, "float32", (SCORED,)))
    if geometry.returns_logsumexp:
        tensors.append(Tensor(LOGSUMEXP, "float32", (SCORED,)))
    if geometry.features:  # what a head's drafter needs beside the logits
        tensors.append(Tensor(FEATURES, "float32", (SCORED, geometry.features)))
    return tuple(tensors)


def packed_summaries(geometry: Geometry) -> Tensor:
    """The `summaries` side by side, so that one copy brings them from the device. float32 holds any id exactly."""
    return Tensor(PACKED_SUMMARIES, "float32", (SCORED, 2 * geometry.top_k + 2 + geometry.features))


def unpack_summaries(packed: NDArray[np.float32], top_k: int) -> dict[str, NDArray[Any]]:
    return {
        TOP_IDS: packed[:, :top_k].astype(np.int64),
        TOP_LOGITS: packed[:, top_k : 2 * top_k],
        LOGIT_SUMS: packed[:, 2 * top_k],
        LOGSUMEXP: packed[:, 2 * top_k + 1],
        FEATURES: packed[:, 2 * top_k + 2 :],
    }


def step_outputs(geometry: Geometry) -> tuple[Tensor, ...]:
    scores = (Tensor(LOGITS, "float32", (SCORED, geometry.vocabulary)), *summaries(geometry))
    return scores + new_rows(geometry) + new_rows(geometry.sliding_geometry)


def new_rows(geometry: Geometry) -> tuple[Tensor, ...]:
    """One tensor, or none if a pass writes the whole KV cache itself."""
    rows = (geometry.returned_sheets, BATCH, geometry.kv_heads, ROWS, geometry.head_size)
    return (Tensor(geometry.prefix + NEW_ROWS, geometry.cache_type, rows),) if geometry.returned_sheets else ()


def bulk_outputs(geometry: Geometry) -> tuple[Tensor, ...]:
    """The step outputs that are no summaries, and stay where they are computed."""
    return tuple(tensor for tensor in step_outputs(geometry) if tensor not in summaries(geometry))


def inputs(geometry: Geometry) -> tuple[Tensor, ...]:
    lane = (Tensor(TARGET_LANE, "int64", (1,)),) if geometry.target_states else ()  # an index along TARGET_BATCH
    return step_inputs(geometry) + pasts(geometry) + target_states(geometry) + lane + state_pasts(geometry)


def outputs(geometry: Geometry) -> tuple[Tensor, ...]:
    packed = (packed_summaries(geometry),) if geometry.capturable else ()
    return step_outputs(geometry) + presents(geometry) + packed + state_presents(geometry)


def resizable(tensors: Iterable[Tensor], geometry: Geometry) -> tuple[Tensor, ...]:
    """The same, with S slots in place of the capacity for keys and values. Hidden states keep theirs."""
    names = {name for layer in range(geometry.layers) for name in past_names(layer) + present_names(layer)}
    shape = (BATCH, geometry.kv_heads, SPAN, geometry.head_size)
    return tuple(Tensor(tensor.name, tensor.dtype, shape) if tensor.name in names else tensor for tensor in tensors)


def mover_inputs(geometry: Geometry) -> tuple[Tensor, ...]:
    """Of the graph that moves accepted rows where a device's memory has no addresses. It returns `presents`."""
    return (Tensor(FROM_SLOTS, "int64", (BATCH, MOVED)), Tensor(TO_SLOTS, "int64", (BATCH, MOVED)), *pasts(geometry))


class Gatherer(NamedTuple):
    """A graph of one `Gather`, which copies a part of a buffer where a device's memory has no addresses."""

    source: Tensor
    indices: Tensor
    result: Tensor
    axis: int


def gatherers(geometry: Geometry) -> dict[str, Gatherer]:
    """The picker takes rows of logits. The resizer takes a layer's keys or values to a buffer of another length."""

    def gatherer(dtype: str, shape: tuple[int | str, ...], axis: int) -> Gatherer:
        taken = (*shape[:axis], MOVED, *shape[axis + 1 :])
        indices = Tensor("indices", "int32", (MOVED,))
        return Gatherer(Tensor("source", dtype, shape), indices, Tensor("result", dtype, taken), axis)

    return {
        PICKER: gatherer("float32", (SCORED, geometry.vocabulary), axis=0),
        RESIZER: gatherer(geometry.cache_type, (BATCH, geometry.kv_heads, SPAN, geometry.head_size), axis=2),
    }


class StateCopier(NamedTuple):
    """A graph that copies the `state_pasts` of the lane TARGET_LANE, where a device's memory has no addresses."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]


def saved_states(geometry: Geometry) -> tuple[Tensor, ...]:
    """One lane of each of `state_pasts`."""
    return tuple(Tensor(f"saved.{past.name}", past.dtype, (1, *past.shape[1:])) for past in state_pasts(geometry))


def state_copiers(geometry: Geometry) -> dict[str, StateCopier]:
    if not state_pasts(geometry):
        return {}
    live = (Tensor(TARGET_LANE, "int32", (1,)), *state_pasts(geometry))
    saved = saved_states(geometry)
    return {SAVER: StateCopier(live, saved), RESTORER: StateCopier(live + saved, state_presents(geometry))}


def in_lane(index: int, name: str) -> str:
    return f"lane.{index}.{name}"


def lane_cache_shape(geometry: Geometry) -> tuple[int, ...]:
    return 1, geometry.kv_heads, geometry.capacity, geometry.head_size


def shared_inputs(geometry: Geometry) -> tuple[Tensor, ...]:
    """Of a batch graph. T counts the rows of all its lanes, end to end."""
    looked_up = [Tensor(LOOKED_UP, "float32", (1, ROWS, geometry.lookup_width))] if geometry.lookup_width else []
    return (
        Tensor(TOKENS, "int64", (1, ROWS)),
        Tensor(POSITIONS, "int64", (1, ROWS)),
        Tensor(LOGIT_ROWS, "int64", (SCORED,)),
        Tensor(OWN_ROWS, "int64", (ROWS,)),  # where each is among the lanes' padded rows
        Tensor(LANES_USED, "int64", (1,)),  # the first so many
        *looked_up,
    )


def lane_inputs(geometry: Geometry) -> tuple[Tensor, ...]:
    """Of each lane of a batch graph. Here T is even, and the first says which of the shared rows they are."""
    own = [tensor for tensor in step_inputs(geometry) if tensor.name not in (TOKENS, LOGIT_ROWS, LOOKED_UP)]
    return Tensor(LANE_ROWS, "int64", (ROWS,)), *own


def batch_inputs(geometry: Geometry) -> tuple[Tensor, ...]:
    return shared_inputs(geometry) + _in_every_lane(lane_inputs(geometry) + pasts(geometry) + state_pasts(geometry))


def batch_outputs(geometry: Geometry) -> tuple[Tensor, ...]:
    return step_outputs(geometry) + _in_every_lane(presents(geometry) + state_presents(geometry))


def _in_every_lane(tensors: Iterable[Tensor]) -> tuple[Tensor, ...]:
    def size(lane: int, axis: int | str) -> int | str:
        return 1 if axis == BATCH else in_lane(lane, axis) if isinstance(axis, str) else axis

    return tuple(
        Tensor(in_lane(lane, tensor.name), tensor.dtype, tuple(size(lane, axis) for axis in tensor.shape))
        for tensor in tensors
        for lane in range(BATCH_LANES)
    )


def _recurrent(side: int, geometry: Geometry) -> tuple[Tensor, ...]:
    if not (sizes := geometry.recurrence):
        return ()
    recent = (BATCH, sizes.history + MOST_UNSETTLED, sizes.width)
    tensors = [Tensor(recent_names(layer)[side], "float32", recent) for layer in range(sizes.layers)]
    if sizes.state:
        state = (BATCH, *sizes.state)
        tensors += [Tensor(recurrent_names(layer)[side], "float32", state) for layer in range(sizes.layers)]
    return tuple(tensors)


def _caches(of_layer: Callable[[int, str], tuple[str, str]], side: int, geometry: Geometry) -> tuple[Tensor, ...]:
    whole = (BATCH, geometry.kv_heads, geometry.capacity, geometry.head_size)
    in_blocks = (BATCH, geometry.kv_heads, BLOCKS, SPAN_BUCKET, geometry.head_size)
    shape = in_blocks if geometry.cache_in_blocks else whole
    names = [name for layer in range(geometry.layers) for name in of_layer(layer, geometry.prefix)]
    layers = [Tensor(name, geometry.cache_type, shape) for name in names]
    states = [Tensor(state_names(sheet)[side], geometry.cache_type, whole) for sheet in range(geometry.state_sheets)]
    return (*layers, *states)
