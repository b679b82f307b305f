"""Gemma 4's per-layer embeddings, and what ends a layer that has an input of its own.

Every dialect writes them alike, in float32.
"""

from collections.abc import Callable

from ..layers.basic import PerLayerEmbedding
from ..layers.layer import Layer
from .dialect import Dialect
from .writer import GraphWriter, Value


def per_layer_inputs(
    graph: GraphWriter, net: Dialect, embedded: Value, looked_up: Value, embedding: PerLayerEmbedding
) -> list[Value]:
    """Writes the per-layer embeddings, and returns each layer's own input.

    `looked_up` is `graph_io.LOOKED_UP`, with the rows that `embedded` has.
    """
    op = graph.op
    size = len(embedding.norm.weight)
    layers = embedding.table.shape[1] // size
    graph.table = embedding.table
    x = op("Reshape", net.linear(embedded, embedding.projection), graph.constant([0, 0, layers, size]))
    x = op("Reshape", net.norm(x, embedding.norm), graph.constant([0, 0, layers * size]))
    x = op("Add", x, op("Mul", looked_up, graph.constant(embedding.table_scale, "float32")))
    x = op("Mul", x, graph.constant(embedding.scale, "float32"))
    return graph.node("Split", [x, graph.constant([size] * layers)], [None] * layers, axis=2)


def end_layer(graph: GraphWriter, net: Dialect, residual: Value, layer: Layer, own_input: Callable[[], Value]) -> Value:
    """Adds the layer's per-layer block and image features, if any, to `residual`, and returns the scaled sum."""
    op = graph.op
    if block := layer.per_layer:
        x = op("Mul", net.activate(net.linear(residual, block.gate), block.activation), own_input())
        residual = op("Add", residual, net.norm(net.linear(x, block.output), block.norm))
    if layer.adds_image:
        residual = op("Add", residual, own_input())
    return op("Mul", residual, graph.constant(layer.scale, "float32"))
