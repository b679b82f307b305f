"""What a few families do to queries and keys between their projection and their division into heads."""

from collections.abc import Callable, Sequence

from ..layers.attention import Attention
from ..layers.basic import Norm
from .writer import GraphWriter, Value


def adjust_projections(
    graph: GraphWriter,
    x: Value,
    block: Attention,
    widths: Sequence[int],
    positions: Value,
    normalize: Callable[[Value, Norm], Value],
) -> Value:
    """`x` is float32: queries, keys and values of these `widths`, side by side. So is the result."""
    parts = graph.node("Split", [x, graph.constant(widths)], [None] * 3, axis=2)
    for place, norm in enumerate(block.whole_norms or ()):
        parts[place] = normalize(parts[place], norm)
    if block.query_scales is not None:
        scales = graph.op("Gather", graph.floats(block.query_scales[:, None], "float32"), positions)
        parts[0] = graph.op("Mul", parts[0], scales)
    return graph.op("Concat", *parts, axis=2)
