"""Choosing each row's experts."""

from onnx import TensorProto

from ..graph.writer import GraphWriter, Value
from ..layers.experts import Experts


def route(graph: GraphWriter, logits: Value, block: Experts) -> tuple[Value, Value]:
    """Chooses each row's experts from the router's float32 `logits` [rows, experts].

    Returns their shares and their int64 indices, each [rows, chosen].
    """
    chosen = graph.constant([block.chosen])
    if not block.renormalizes:
        shares, experts = graph.node("TopK", [graph.op("Softmax", logits, axis=-1), chosen], [None, None])
        return shares, experts
    best, experts = graph.node("TopK", [logits, chosen], [None, None])
    return graph.op("Softmax", best, axis=-1), experts


def as_int32(graph: GraphWriter, indices: Value) -> Value:
    """Casts `indices` to int32, which is what GPUs index in."""
    return graph.op("Cast", indices, to=TensorProto.INT32)
