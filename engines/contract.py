"""Names, shapes and types of a verification graph's tensors, for exporter and runtime alike."""

from typing import Annotated

import msgspec

TOKENS = "tokens"
POSITIONS = "positions"
MASK = "mask"
WRITE_INDEX = "write_index"
LOGIT_ROWS = "logit_rows"
LOGITS = "logits"
TOP_IDS = "top_ids"
TOP_LOGITS = "top_logits"

# Symbolic axes: requests, new tokens, mask columns, and rows that need logits.
BATCH, ROWS, SPAN, SCORED = "B", "T", "S", "R"

# Added to the score of a slot that a row must not see. Finite, so that no kernel meets inf - inf.
HIDDEN = -1e30

SPAN_BUCKET = 64
WIDEST_PASS = 64
TOP_K = 8

_Count = Annotated[int, msgspec.Meta(ge=1)]


class Tensor(msgspec.Struct, frozen=True):
    name: str
    dtype: str
    shape: tuple[int | str, ...]


class Geometry(msgspec.Struct, frozen=True):
    """The sizes from which a graph's inputs and outputs follow."""

    vocabulary: _Count
    layers: _Count
    kv_heads: _Count
    head_size: _Count
    context: _Count  # positions: prompt and output together
    capacity: _Count  # cache slots: the context, and room for one more pass
    widest_pass: _Count
    top_k: _Count


def plan_geometry(*, vocabulary: int, layers: int, kv_heads: int, head_size: int, context: int) -> Geometry:
    return Geometry(
        vocabulary=vocabulary,
        layers=layers,
        kv_heads=kv_heads,
        head_size=head_size,
        context=context,
        capacity=capacity_for(context),
        widest_pass=WIDEST_PASS,
        top_k=min(TOP_K, vocabulary),
    )


def capacity_for(context: int) -> int:
    return span_for(context + WIDEST_PASS)


def span_for(end: int) -> int:
    """Mask columns for a pass that fills the cache up to slot `end`: one spare for padding, then a bucket."""
    return (end // SPAN_BUCKET + 1) * SPAN_BUCKET


def past_names(layer: int) -> tuple[str, str]:
    return f"past.{layer}.key", f"past.{layer}.value"


def present_names(layer: int) -> tuple[str, str]:
    return f"present.{layer}.key", f"present.{layer}.value"


def step_inputs() -> tuple[Tensor, ...]:
    return (
        Tensor(TOKENS, "int64", (BATCH, ROWS)),
        Tensor(POSITIONS, "int64", (BATCH, ROWS)),
        Tensor(MASK, "float32", (BATCH, 1, ROWS, SPAN)),
        Tensor(WRITE_INDEX, "int64", (BATCH,)),
        Tensor(LOGIT_ROWS, "int64", (SCORED,)),  # indices into the flattened [B * T] rows
    )


def step_outputs(geometry: Geometry) -> tuple[Tensor, ...]:
    return (
        Tensor(LOGITS, "float32", (SCORED, geometry.vocabulary)),
        Tensor(TOP_IDS, "int64", (SCORED, geometry.top_k)),  # best first: column 0 is the argmax
        Tensor(TOP_LOGITS, "float32", (SCORED, geometry.top_k)),
    )


def inputs(geometry: Geometry) -> tuple[Tensor, ...]:
    names = [name for layer in range(geometry.layers) for name in past_names(layer)]
    return step_inputs() + _caches(names, geometry)


def outputs(geometry: Geometry) -> tuple[Tensor, ...]:
    names = [name for layer in range(geometry.layers) for name in present_names(layer)]
    return step_outputs(geometry) + _caches(names, geometry)


def _caches(names: list[str], geometry: Geometry) -> tuple[Tensor, ...]:
    shape = (BATCH, geometry.kv_heads, geometry.capacity, geometry.head_size)
    return tuple(Tensor(name, "float32", shape) for name in names)
