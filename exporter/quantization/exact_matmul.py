"""A linear layer in float32 whatever the precision, for one that is small and whose errors would add up."""

from ..graph.writer import GraphWriter, Value
from ..layers.basic import Linear


def exact_product(graph: GraphWriter, x: Value, linear: Linear) -> Value:
    """For a layer with no bias."""
    if linear.grid:
        graph.kept_weights += linear.weight.size
    return graph.op("MatMul", x, graph.floats(linear.weight.T, "float32"))
