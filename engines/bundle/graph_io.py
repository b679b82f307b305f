"""Names, shapes and types of a verification graph's tensors, for exporter and runtime alike."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from .geometry import MOST_UNSETTLED, SPAN_BUCKET, Geometry
from .paging import Row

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
TARGET_LANE = "target_lane"
REPLAYED = "replayed"
FOLDS = "folds"
SLIDING_INDEX = "sliding_index"
LOOKED_UP = "looked_up"
LONG_ROPE = "long_rope"
FEATURES = "features"
IMAGE_ROWS = "image_rows"
IMAGE_INDEX = "image_index"
AXIS_POSITIONS = "axis_positions"
# The tensors that only a paged graph has: see `paging.py`.
ROW_TABLE = "row_table"
PAGES = "pages"
TARGET_PAGES = "target.pages"
KEPT = "kept"
RESUMED = "resumed"
SLIDING_PAGES = "sliding.pages"
TARGET_SLIDING_PAGES = "target.sliding.pages"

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
IMAGE_LINES = "I"  # the lines of IMAGE_ROWS: one of zeros and, in a pass with an image, one more for each row
SEQUENCES = "sequences"  # this and the next three are the axes of the page tables
PAGES_EACH = "pages_each"
TARGET_SEQUENCES = "target.sequences"
TARGET_PAGES_EACH = "target.pages_each"

# Added to the score of a slot that a row must not see. Finite, so that no kernel meets inf - inf.
HIDDEN = -1e30
HIDDEN_IN_FLOAT16 = -5e4  # there HIDDEN is -inf. This leaves room to add a score and stay finite
LEFT_OUT = -1e4  # the logit of a token that a draft gives no score


class Tensor(msgspec.Struct, frozen=True):
    name: str
    dtype: str
    shape: tuple[int | str, ...]

    def sized(self, axes: Mapping[str, int]) -> tuple[int, ...]:
        known = {TARGET_BATCH: 1, IMAGE_LINES: 1, BLOCKS: axes.get(SPAN, 0) // SPAN_BUCKET}
        known |= {RECURRING: axes.get(ROWS, 0) + MOST_UNSETTLED, **axes}
        return tuple(known[size] if isinstance(size, str) else size for size in self.shape)


def axes(rows: int, span: int, num_logits: int) -> dict[str, int]:
    """Returns the size of each symbolic axis in a pass for one request."""
    return {BATCH: 1, ROWS: rows, SPAN: span, SCORED: num_logits}


def largest_axes(geometry: Geometry) -> dict[str, int]:
    """Returns the axes' largest sizes, so that a buffer of these sizes holds any pass."""
    return with_images(axes(geometry.widest_prefill, geometry.capacity, geometry.widest_pass))


def with_images(sizes: dict[str, int]) -> dict[str, int]:
    """Returns `sizes` with room in IMAGE_ROWS for every row of the pass to belong to an image."""
    return sizes | {IMAGE_LINES: 1 + sizes[BATCH] * sizes[ROWS]}


def past_names(layer: int, prefix: str = "") -> tuple[str, str]:
    return f"past.{prefix}{layer}.key", f"past.{prefix}{layer}.value"


def present_names(layer: int, prefix: str = "") -> tuple[str, str]:
    return f"present.{prefix}{layer}.key", f"present.{prefix}{layer}.value"


def state_names(tensor: int) -> tuple[str, str]:
    return f"past.states.{tensor}", f"present.states.{tensor}"


def recent_names(layer: int) -> tuple[str, str]:
    """Returns the past and present names of a recurrent layer's recent inputs.

    `layer` counts only recurrent layers, here and in `recurrent_names`.
    """
    return f"past.recent.{layer}", f"present.recent.{layer}"


def recurrent_names(layer: int) -> tuple[str, str]:
    return f"past.recurrent.{layer}", f"present.recurrent.{layer}"


def recurrent_pasts(geometry: Geometry) -> tuple[Tensor, ...]:
    """Each recurrent layer's recent inputs, and then each one's state. See `engines/states/recurrent.py`.

    The inputs are those of the last `history` settled tokens, and of the unsettled ones after them.
    """
    return _recurrent(0, geometry)


def recurrent_presents(geometry: Geometry) -> tuple[Tensor, ...]:
    """Returns the outputs that update `recurrent_pasts`. Each may share its buffer with its past."""
    return _recurrent(1, geometry)


def state_pasts(geometry: Geometry) -> tuple[Tensor, ...]:
    """Returns the inputs that can't be rolled back, and so must be saved.

    They are the recurrent tensors, or the sliding layers' KV cache.
    """
    return recurrent_pasts(geometry) + (() if geometry.paging else pasts(geometry.sliding_geometry))


def state_presents(geometry: Geometry) -> tuple[Tensor, ...]:
    return recurrent_presents(geometry) + (() if geometry.paging else presents(geometry.sliding_geometry))


def pasts(geometry: Geometry) -> tuple[Tensor, ...]:
    """Returns the KV cache's input tensors: key and value, layer by layer, and then any hidden states.

    `presents` and NEW_ROWS keep this order.
    """
    return _caches(past_names, 0, geometry)


def presents(geometry: Geometry) -> tuple[Tensor, ...]:
    """Returns the KV cache's output tensors, which a pass writes in place: each shares its buffer with its past."""
    return _caches(present_names, 1, geometry)[: geometry.tensors - geometry.returned_tensors]


def target_states(geometry: Geometry) -> tuple[Tensor, ...]:
    """Returns a head's inputs for the target's hidden states.

    The head reads them in place, from the last tensors of the target's KV cache.
    """
    if not (tensors := geometry.target_states):
        return ()
    shape = (TARGET_BATCH, tensors.kv_heads, tensors.capacity, tensors.head_size)
    return tuple(Tensor(f"target.states.{index}", tensors.dtype, shape) for index in range(tensors.count))


def step_inputs(geometry: Geometry) -> tuple[Tensor, ...]:
    mask = Tensor(MASK, "float32", (BATCH, 1, ROWS, SPAN))
    if geometry.tree_mask:  # the pass's own columns. Every row sees the slots before them, and none sees those after
        mask = Tensor(TREE_MASK, "float32", (BATCH, 1, ROWS, ROWS))
    placing = [mask, Tensor(WRITE_INDEX, "int64", (BATCH,))]
    if geometry.paging:
        placing = [Tensor(ROW_TABLE, "int32", (BATCH, ROWS, len(Row._fields)))]
    tensors = [
        Tensor(TOKENS, "int64", (BATCH, ROWS)),
        Tensor(POSITIONS, "int64", (BATCH, ROWS)),
        *placing,
        Tensor(LOGIT_ROWS, "int64", (SCORED,)),  # indices into the flattened [B * T] rows
    ]
    if geometry.flags_guesses:  # 1 for a row whose hidden state the target has yet to compute, else 0
        tensors.append(Tensor(IS_GUESS, "float32", (BATCH, ROWS)))
    if geometry.pads_recurrent_lanes:
        tensors.append(Tensor(REPLAYED, "int64", (BATCH,)))
        tensors.append(Tensor(FOLDS, "float32", (BATCH, RECURRING)))  # 1 for each row that is settled, and then 0
    if geometry.sliding and not (geometry.in_cpu_dialect or geometry.paging):
        tensors.append(Tensor(SLIDING_INDEX, "int64", (BATCH,)))
    if geometry.lookup_width:  # each token's row of the graph's table, which stays on the host
        tensors.append(Tensor(LOOKED_UP, "float32", (BATCH, ROWS, geometry.lookup_width)))
    if geometry.short_rope_length:  # 1 for a row whose sequence is longer than that, else 0
        tensors.append(Tensor(LONG_ROPE, "float32", (BATCH, ROWS)))
    if images := geometry.images:
        tensors.append(Tensor(IMAGE_INDEX, "int64", (BATCH, ROWS)))  # each row's line of IMAGE_ROWS, or 0 for text
        tensors.append(Tensor(IMAGE_ROWS, "float32", (IMAGE_LINES, images.width)))
        if images.has_axes:
            tensors.append(Tensor(AXIS_POSITIONS, "int64", (BATCH, ROWS, 3)))
    return tuple(tensors)


def summaries(geometry: Geometry) -> tuple[Tensor, ...]:
    """Returns the small outputs that a pass copies from a GPU in place of the whole logits.

    They settle every greedy token, and most sampled ones.
    """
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
    """Returns the output that has the `summaries` side by side, so that one copy brings them from the device.

    It is float32, which holds any token id exactly.
    """
    return Tensor(PACKED_SUMMARIES, "float32", (SCORED, 2 * geometry.top_k + 2 + geometry.features))


def unpack_summaries(packed: NDArray[np.float32], top_k: int) -> dict[str, NDArray[Any]]:
    return {
        TOP_IDS: packed[:, :top_k].astype(np.int64),
        TOP_LOGITS: packed[:, top_k : 2 * top_k],
        LOGIT_SUMS: packed[:, 2 * top_k],
        LOGSUMEXP: packed[:, 2 * top_k + 1],
        FEATURES: packed[:, 2 * top_k + 2 :],
    }


def branches_width(branches: int, candidates: int) -> int:
    """Returns the width of DSpark's FEATURES: for each branch a token, and its candidates' ids and logits."""
    return branches * (1 + 2 * candidates)


def split_branches(features: NDArray[np.float32], branches: int) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Splits DSpark's FEATURES into each branch's last token, its candidates' ids, and their logits.

    There is a row for each depth. The tokens are [R, branches], and the others [R, branches, candidates], best first.
    """
    parts = features[:, branches:].reshape(len(features), 2, branches, -1)
    return features[:, :branches].astype(np.int64), parts[:, 0].astype(np.int64), parts[:, 1].copy()


def step_outputs(geometry: Geometry) -> tuple[Tensor, ...]:
    scores = (Tensor(LOGITS, "float32", (SCORED, geometry.vocabulary)), *summaries(geometry))
    return scores + new_rows(geometry) + new_rows(geometry.sliding_geometry)


def new_rows(geometry: Geometry) -> tuple[Tensor, ...]:
    """Returns the output for the rows that the caller must store, or () if a pass writes the whole cache itself."""
    rows = (geometry.returned_tensors, BATCH, geometry.kv_heads, ROWS, geometry.head_size)
    return (Tensor(geometry.prefix + NEW_ROWS, geometry.cache_type, rows),) if geometry.returned_tensors else ()


def bulk_outputs(geometry: Geometry) -> tuple[Tensor, ...]:
    """Returns the step outputs other than the `summaries`. They stay on the device that computed them."""
    return tuple(tensor for tensor in step_outputs(geometry) if tensor not in summaries(geometry))


def page_tables(geometry: Geometry) -> tuple[Tensor, ...]:
    """Returns the inputs that hold the addresses of pages: a paged graph's own tables, and for a head its target's.

    Each model has a main table and one for sliding layers. They are the same unless those layers have pages of their
    own.
    """
    tables = dict.fromkeys((PAGES, SLIDING_PAGES), (SEQUENCES, PAGES_EACH))
    if geometry.target_states:
        tables |= dict.fromkeys((TARGET_PAGES, TARGET_SLIDING_PAGES), (TARGET_SEQUENCES, TARGET_PAGES_EACH))
    return tuple(Tensor(name, "int64", shape) for name, shape in tables.items())


def inputs(geometry: Geometry) -> tuple[Tensor, ...]:
    if geometry.paging:
        # For each sequence: the address of its recurrent states, the rows that it replays, and those that it folds.
        resumed = (Tensor(RESUMED, "int64", (SEQUENCES, 3)),) if geometry.recurrence and geometry.paging.on_host else ()
        return step_inputs(geometry) + page_tables(geometry) + state_pasts(geometry) + resumed
    lane = (Tensor(TARGET_LANE, "int64", (1,)),) if geometry.target_states else ()  # an index along TARGET_BATCH
    return step_inputs(geometry) + pasts(geometry) + target_states(geometry) + lane + state_pasts(geometry)


def outputs(geometry: Geometry) -> tuple[Tensor, ...]:
    if geometry.paging:
        kept = (Tensor(KEPT, "float32", (1,)),) if geometry.state_tensors else ()
        return step_outputs(geometry) + kept + state_presents(geometry)
    packed = (packed_summaries(geometry),) if geometry.capturable else ()
    return step_outputs(geometry) + presents(geometry) + packed + state_presents(geometry)


def resizable(tensors: Iterable[Tensor], geometry: Geometry) -> tuple[Tensor, ...]:
    """Returns `tensors` with S slots in place of the capacity for keys and values. Hidden states are unchanged."""
    names = {name for layer in range(geometry.layers) for name in past_names(layer) + present_names(layer)}
    shape = (BATCH, geometry.kv_heads, SPAN, geometry.head_size)
    return tuple(Tensor(tensor.name, tensor.dtype, shape) if tensor.name in names else tensor for tensor in tensors)


def _recurrent(side: int, geometry: Geometry) -> tuple[Tensor, ...]:
    if not ((sizes := geometry.recurrence) and geometry.pads_recurrent_lanes):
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
    layers = [Tensor(name, geometry.kv_type, shape) for name in names]
    states = [Tensor(state_names(tensor)[side], geometry.cache_type, whole) for tensor in range(geometry.state_tensors)]
    return (*layers, *states)
