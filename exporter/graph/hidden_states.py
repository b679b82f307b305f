"""Storing hidden states in the tensors of a KV cache, and reading them back. See `geometry.HiddenStateCache`."""

from collections.abc import Sequence

from onnx import TensorProto

from ...engines.bundle import graph_io
from ...engines.bundle.geometry import Geometry
from .writer import GraphWriter, Value

SHRINK = 32.0  # states are divided by this in float16, whose range a residual stream may exceed: Gemma 3's does tenfold


def into_lines(graph: GraphWriter, states: Sequence[Value], geometry: Geometry, width: int) -> Value:
    """Joins hidden states and pads them to the layout of the KV cache's state tensors.

    `states` are float32 [B, T, `width` in all], and the result is float32 [B, T, tensors * kv heads, head size]. For a
    float16 cache, it is divided by `SHRINK`.
    """
    lines = geometry.state_tensors * geometry.kv_heads
    x = graph.op("Concat", *states, axis=2) if len(states) > 1 else states[0]
    if spare := lines * geometry.head_size - width:
        x = graph.op("Pad", x, graph.constant([0, 0, 0, 0, 0, spare]))
    if geometry.cache_type == "float16":
        x = graph.op("Mul", x, graph.constant(1 / SHRINK, "float32"))
    return graph.op("Reshape", x, graph.constant([0, 0, lines, geometry.head_size]))


def from_cache(
    graph: GraphWriter,
    tensors: Sequence[graph_io.Tensor],
    slots: Value,
    width: int,
    lane: Value | None = None,
    first: int = 0,
) -> Value:
    """Reads the hidden states in `slots` [T] from a KV cache's `tensors`, as float32 [1, T, `width`].

    The result has the channels from `first` on. `lane` [1] picks the sequence. Without it, the tensors must have only
    one lane.
    """
    _, heads, _, head_size = tensors[0].sized({graph_io.BATCH: 1})
    skipped, first = divmod(first, heads * head_size)
    tensors = tensors[skipped:][: -(-(first + width) // (heads * head_size))]
    op = graph.op
    constant = graph.constant
    x = op("Concat", *(op("Gather", tensor.name, slots, axis=2) for tensor in tensors), axis=1)
    x = op("Transpose", op("Gather", x, lane) if lane else x, perm=[0, 2, 1, 3])
    x = op("Slice", op("Reshape", x, constant([0, 0, -1])), constant([first]), constant([first + width]), constant([2]))
    x = x if tensors[0].dtype == "float32" else op("Cast", x, to=TensorProto.FLOAT)
    return op("Mul", x, constant(SHRINK, "float32")) if tensors[0].dtype == "float16" else x
