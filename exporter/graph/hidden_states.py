"""Hidden states on their way into the tensors of a KV cache, and out again. See `geometry.HiddenStateCache`."""

from collections.abc import Sequence

from onnx import TensorProto

from ...engines.bundle import graph_io
from ...engines.bundle.geometry import Geometry
from .writer import GraphWriter, Value

SHRINK = 32.0  # in float16, which a residual stream may exceed: Gemma 3's does tenfold


def into_lines(graph: GraphWriter, states: Sequence[Value], geometry: Geometry, width: int) -> Value:
    """From float32 [B, T, `width` in all] to float32 [B, T, tensors * kv heads, head size]."""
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
    """The states in `slots` [T], as float32 [1, T, `width`]. Without a `lane` [1], the tensors have but one.

    They are the channels from `first` on.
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
