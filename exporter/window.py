"""The mask of a sliding-window layer, which the graph derives from the caller's one mask."""

from onnx import TensorProto

from ..engines import contract
from .graph import GraphWriter, Value


def within_window(graph: GraphWriter, mask: Value, positions: Value, window: int) -> Value:
    """`mask` [B, 1, T, S], in which a row also loses the columns that are `window` or more positions behind it.

    A cached token's position is its slot. That of a pass's own row is not, since a tree's branches share positions.
    """
    op, constant = graph.op, graph.constant
    slots = op("Range", constant(0), graph.size(mask, 3), constant(1))
    rows = op("Sub", slots, op("Unsqueeze", contract.WRITE_INDEX, constant([1])))  # [B, S], negative in the cache
    last = op("Sub", graph.size(positions, 1), constant(1))
    own = op("GatherElements", positions, op("Min", op("Max", rows, constant(0)), last), axis=1)
    columns = op("Where", op("Less", rows, constant(0)), slots, own)

    def spread(numbers: Value, axes: list[int]) -> Value:  # WebGPU compares in int32
        return op("Cast", op("Unsqueeze", numbers, constant(axes)), to=TensorProto.INT32)

    seen = op("Greater", spread(columns, [1, 2]), spread(op("Sub", positions, constant(window)), [1, 3]))
    return op("Where", seen, mask, constant(contract.HIDDEN, "float32"))
