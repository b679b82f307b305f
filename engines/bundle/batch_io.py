"""The tensors of the CPU's batch graph, which has a lane for each request."""

from collections.abc import Iterable

from .geometry import Geometry
from .graph_io import (
    BATCH,
    LOGIT_ROWS,
    LONG_ROPE,
    LOOKED_UP,
    POSITIONS,
    ROWS,
    SCORED,
    TOKENS,
    Tensor,
    pasts,
    presents,
    state_pasts,
    state_presents,
    step_inputs,
    step_outputs,
)

BATCH_LANES = 8
LANE_ROWS = "rows"
OWN_ROWS = "own_rows"
LANES_USED = "lanes_used"


def in_lane(index: int, name: str) -> str:
    return f"lane.{index}.{name}"


def lane_cache_shape(geometry: Geometry) -> tuple[int, ...]:
    return 1, geometry.kv_heads, geometry.capacity, geometry.head_size


def shared_inputs(geometry: Geometry) -> tuple[Tensor, ...]:
    """Of a batch graph. T counts the rows of all its lanes, end to end."""
    looked_up = [Tensor(LOOKED_UP, "float32", (1, ROWS, geometry.lookup_width))] if geometry.lookup_width else []
    long_rope = [Tensor(LONG_ROPE, "float32", (1, ROWS))] if geometry.short_rope_length else []
    return (
        Tensor(TOKENS, "int64", (1, ROWS)),
        Tensor(POSITIONS, "int64", (1, ROWS)),
        Tensor(LOGIT_ROWS, "int64", (SCORED,)),
        Tensor(OWN_ROWS, "int64", (ROWS,)),  # where each is among the lanes' padded rows
        Tensor(LANES_USED, "int64", (1,)),  # the first so many
        *looked_up,
        *long_rope,
    )


def lane_inputs(geometry: Geometry) -> tuple[Tensor, ...]:
    """Of each lane of a batch graph. The first lists its shared rows, padded to even for standard operators."""
    own = [tensor for tensor in step_inputs(geometry) if tensor.name not in (TOKENS, LOGIT_ROWS, LOOKED_UP, LONG_ROPE)]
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
