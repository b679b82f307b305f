"""A linear layer on onnxruntime's CPU kernels, in each precision.

A row's result must not depend on the other rows of its pass. That rules out scaling activations per
tensor, as `DynamicQuantizeMatMul` does.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..graph.writer import GraphWriter, Value
from ..layers.basic import Linear
from . import quantize

Product = Callable[[GraphWriter, Value, Linear], Value]


def _fp32(graph: GraphWriter, x: Value, linear: Linear) -> Value:
    return graph.op("MatMul", x, graph.floats(linear.weight.T, "float32"))


def _rotated_int8(graph: GraphWriter, x: Value, linear: Linear) -> Value:
    x = _rotate(graph, x, linear.weight.shape[1])
    # An all-zero row divides to NaN and quantizes to anything, but its peak of 0 scales the product to 0.
    peak = graph.op("ReduceMax", graph.op("Abs", x), graph.constant([-1]))  # [B, T, 1]
    zero = graph.constant(128, "uint8")
    x = graph.op("QuantizeLinear", graph.op("Div", x, peak), graph.constant(1 / 127, "float32"), zero)

    values, scales = quantize.rotated_int8(linear.weight)
    return graph.op(
        "com.microsoft.MatMulIntegerToFloat", x, graph.weight(values), peak, graph.weight(scales / 127), zero
    )


def _int4(graph: GraphWriter, x: Value, linear: Linear, block: int, rotated: bool) -> Value:
    outputs, inputs = linear.weight.shape
    if (balance := quantize.balance(linear)) is not None:
        x = graph.op("Mul", x, graph.weight(1 / balance))
    if rotated:
        x = _rotate(graph, x, inputs)
    values, scales = quantize.blocked(linear.weight, 4, block, balance, rotated, signed_scales=True)
    return graph.op(
        "com.microsoft.MatMulNBits",
        x,
        graph.weight(quantize.pack_unsigned(values, 4, block)),
        graph.weight(scales),
        N=outputs,
        K=inputs,
        bits=4,
        block_size=block,
        accuracy_level=4,  # int8 activations, scaled per block
    )


def _rotate(graph: GraphWriter, x: Value, width: int) -> Value:
    hadamard = quantize.rotation(width)
    x = graph.op("Reshape", x, graph.constant([0, 0, -1, len(hadamard)]))
    x = graph.op("MatMul", x, graph.constant(hadamard, "float32"))
    return graph.op("Reshape", x, graph.constant([0, 0, -1]))


@dataclass(frozen=True)
class Kernels:
    layers: Product
    # Where errors cost most: queries, keys and values, and everything after the last attention.
    sensitive: Product
    # Whether `layers` rounds differently for a lone row, and with AVX-512 for the last of an odd number.
    pairs_rows: bool = False


# A target's pass has several rows. Each adds least in large blocks, which need the rotation to stay accurate.
TARGET_KERNELS = {
    "fp32": Kernels(_fp32, _fp32),
    "int8": Kernels(_rotated_int8, _rotated_int8),
    "int4": Kernels(partial(_int4, block=128, rotated=True), _rotated_int8, pairs_rows=True),
}
# A draft's has one, and matrices so small that the operators around them count.
DRAFT_KERNELS = TARGET_KERNELS | {"int4": Kernels(partial(_int4, block=32, rotated=False), _rotated_int8)}
