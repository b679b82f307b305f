"""The nodes of a `cpu` graph's variant for `engines/kernels`. Each follows the standard ones that it replaces."""

import numpy as np

from ...engines.bundle.graph_io import LEFT_OUT
from ...engines.bundle.manifest import KERNELS
from ..layers.basic import Array
from .writer import GraphWriter, Value

DOMAIN = "foredraft"
# The inputs of `Product`, in order.
X, RESIDUAL, VALUES, SCALES, LOW_BITS, ZERO_POINTS, INPUT_SCALES, NORM_WEIGHTS = range(8)


def bypass(graph: GraphWriter, result: Value, source: Value) -> Value:
    """Makes the kernels' variant use `source` for `result`, skipping the nodes between them. Returns `result`."""
    graph.add_variant(KERNELS, [result], [graph.op("Identity", source)])
    return result


def product(
    graph: GraphWriter,
    result: Value,
    x: Value,
    values: Value,
    scales: Value,
    inputs: int,
    rotation: int = 1,
    *,
    low_bits: Value = "",
    zero_points: Value = "",
    input_scales: Value = "",
) -> Value:
    """Writes a `Product` node that computes `result` in the kernels' variant, and returns `result`.

    `kernel_fusion.py` later folds a norm, a gate and a residual into the node.
    """
    given = [x, "", values, scales, low_bits, zero_points, input_scales, ""]
    own = graph.op(f"{DOMAIN}.Product", *given, K=inputs, rotation=rotation, epsilon=0.0, gate="none")
    graph.add_variant(KERNELS, [result], [own])
    return result


def spread(graph: GraphWriter, result: Value, logits: Value, ids: Array, vocabulary: int) -> None:
    """Writes a `Spread` node that computes `result` in the kernels' variant.

    `result` has rows of the whole vocabulary, with `logits` in the columns `ids` and `LEFT_OUT` in the others.
    """
    given = [logits, graph.weight(ids.astype(np.int32)), graph.constant(LEFT_OUT, "float32")]
    graph.add_variant(KERNELS, [result], [graph.op(f"{DOMAIN}.Spread", *given, width=vocabulary)])
