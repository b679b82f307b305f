"""The mask of a sliding-window layer, which the graph derives from the caller's one mask."""

from onnx import TensorProto

from ...engines.bundle import graph_io
from .kv_cache_ops import count_along_mask
from .writer import GraphWriter, Value


def within_window(graph: GraphWriter, mask: Value, positions: Value, window: int) -> Value:
    """Returns `mask` [B, 1, T, S] with the columns hidden that are `window` or more positions behind each row.

    Columns count slots, and a tree's branches share positions. So the pass's own columns look their positions up, and
    the cached ones count back from row 0's.
    """
    op = graph.op
    constant = graph.constant
    slots = op("Range", constant(0), graph.size(mask, 3), constant(1))
    rows = op("Sub", slots, op("Unsqueeze", graph_io.WRITE_INDEX, constant([1])))  # [B, S], negative in the KV cache
    padded = op("Concat", positions, rows, axis=1)  # anything will do for the columns after the pass, which are hidden
    own = op("GatherElements", padded, op("Max", rows, constant(0)), axis=1)
    columns = op("Add", own, op("Min", rows, constant(0)))

    def spread(numbers: Value, axes: list[int]) -> Value:  # WebGPU compares in int32
        return op("Cast", op("Unsqueeze", numbers, constant(axes)), to=TensorProto.INT32)

    seen = op("Greater", spread(columns, [1, 2]), spread(op("Sub", positions, constant(window)), [1, 3]))
    return op("Where", seen, mask, constant(graph_io.HIDDEN, "float32"))


def within_window_on_device(graph: GraphWriter, mask: Value, window: int, capacity: int) -> Value:
    """Returns `mask` with the columns hidden that are `window` or more positions behind each row.

    This is the form of `within_window` for a captured graph. It computes in float32, for which WebGPU has every kernel.
    """
    op = graph.op
    constant = graph.constant
    zero = constant(0, "float32")
    positions = op("Cast", graph_io.POSITIONS, to=TensorProto.FLOAT)
    starts = op("Unsqueeze", op("Cast", graph_io.WRITE_INDEX, to=TensorProto.FLOAT), constant([1]))
    rows = op("Sub", count_along_mask(graph, 3, capacity), starts)  # [B, S], negative in the KV cache
    padded = op("Concat", positions, rows, axis=1)
    own = op("GatherElements", padded, op("Cast", op("Max", rows, zero), to=TensorProto.INT32), axis=1)
    columns = op("Unsqueeze", op("Add", own, op("Min", rows, zero)), constant([1, 2]))
    too_old = op("Unsqueeze", op("Sub", positions, constant(window, "float32")), constant([1, 3]))
    return op("Where", op("Greater", columns, too_old), mask, constant(graph_io.HIDDEN, "float32"))
