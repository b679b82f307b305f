"""What is done to queries and keys outside attention's own operators, in float32."""

from collections.abc import Callable, Sequence

import numpy as np

from ..layers.attention import Attention
from ..layers.basic import Array, Norm
from ..layers.rope import Rope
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


def rotation_factors(cosines: Array, sines: Array) -> tuple[Array, Array]:
    """What a head is multiplied by, as it is and with its halves swapped. The sum of both is the rotated head."""
    return np.hstack([cosines, cosines]), np.hstack([-sines, sines])


def rotate(graph: GraphWriter, x: Value, rope: Rope, positions: Value, most: int) -> Value:
    """`x` is [B, T, heads, head size], at `positions` [B, T] below `most`."""
    op = graph.op
    cosines, sines = rope.tables(most)
    tables = rotation_factors(cosines, sines)
    same, other = (op("Gather", graph.floats(table[:, None], "float32"), positions) for table in tables)
    halves = graph.node("Split", [x, graph.constant([cosines.shape[1]] * 2)], [None] * 2, axis=3)
    return op("Add", op("Mul", x, same), op("Mul", op("Concat", *reversed(halves), axis=3), other))
