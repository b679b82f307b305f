"""The mask of a sliding-window layer, which the graph derives from the caller's one mask."""

from onnx import TensorProto

from ..engines import contract
from .graph import GraphWriter, Value


def within_window(
    graph: GraphWriter, mask: Value, positions: Value, window: int, write_index: Value = contract.WRITE_INDEX
) -> Value:
    """`mask` [B, 1, T, S], in which a row also loses the columns that are `window` or more positions behind it.

    Columns count slots, and a tree's branches share positions. So the pass's own columns look their positions up,
    and the cached ones count back from row 0's.
    """
    op, constant = graph.op, graph.constant
    slots = op("Range", constant(0), graph.size(mask, 3), constant(1))
    rows = op("Sub", slots, op("Unsqueeze", write_index, constant([1])))  # [B, S], negative in the cache
    padded = op("Concat", positions, rows, axis=1)  # anything will do for the columns after the pass, which are hidden
    own = op("GatherElements", padded, op("Max", rows, constant(0)), axis=1)
    columns = op("Add", own, op("Min", rows, constant(0)))

    def spread(numbers: Value, axes: list[int]) -> Value:  # WebGPU compares in int32
        return op("Cast", op("Unsqueeze", numbers, constant(axes)), to=TensorProto.INT32)

    seen = op("Greater", spread(columns, [1, 2]), spread(op("Sub", positions, constant(window)), [1, 3]))
    return op("Where", seen, mask, constant(contract.HIDDEN, "float32"))
