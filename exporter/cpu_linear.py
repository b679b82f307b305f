"""A linear layer on onnxruntime's CPU kernels, in each precision.

A row's result must not depend on the other rows of its pass. That rules out scaling activations per
tensor, as `DynamicQuantizeMatMul` does.
"""

from collections.abc import Callable
from dataclasses import dataclass

from . import quantize
from .graph import Array, GraphWriter, Value

Product = Callable[[GraphWriter, Value, Array], Value]


def _fp32(graph: GraphWriter, x: Value, weight: Array) -> Value:
    return graph.op("MatMul", x, graph.floats(weight.T, "float32"))


def _int8(graph: GraphWriter, x: Value, weight: Array) -> Value:
    hadamard = quantize.rotation(weight.shape[1])
    x = graph.op("Reshape", x, graph.constant([0, 0, -1, len(hadamard)]))
    x = graph.op("MatMul", x, graph.constant(hadamard, "float32"))
    x = graph.op("Reshape", x, graph.constant([0, 0, -1]))

    # An all-zero row divides to NaN and quantizes to anything, but its peak of 0 scales the product to 0.
    peak = graph.op("ReduceMax", graph.op("Abs", x), graph.constant([-1]))  # [B, T, 1]
    zero = graph.constant(128, "uint8")
    x = graph.op("QuantizeLinear", graph.op("Div", x, peak), graph.constant(1 / 127, "float32"), zero)

    values, scales = quantize.rotated_int8(weight)
    return graph.op(
        "com.microsoft.MatMulIntegerToFloat", x, graph.weight(values), peak, graph.weight(scales / 127), zero
    )


def _int4(graph: GraphWriter, x: Value, weight: Array) -> Value:
    packed, scales = quantize.blocked_int4(weight)
    return graph.op(
        "com.microsoft.MatMulNBits",
        x,
        graph.weight(packed),
        graph.weight(scales),
        N=weight.shape[0],
        K=weight.shape[1],
        bits=4,
        block_size=quantize.INT4_BLOCK,
        accuracy_level=4,  # int8 activations, scaled per block
    )


@dataclass(frozen=True)
class Kernels:
    layers: Product
    head: Product
    exact_from_rows: int = 1  # below this many rows, `layers` takes a kernel that rounds differently


KERNELS = {
    "fp32": Kernels(_fp32, _fp32),
    "int8": Kernels(_int8, _int8),
    "int4": Kernels(_int4, _int8, exact_from_rows=2),  # an error in the head goes straight into the logits
}
