"""A linear layer on a GPU, in each precision. Only weights are quantized, so rows don't affect each other."""

from collections.abc import Callable
from functools import partial

from . import quantize
from .graph import Array, GraphWriter, Value

Product = Callable[[GraphWriter, Value, Array, str], Value]  # the last argument is the working type

_TENSORRT_BLOCK = 64  # classic TensorRT takes int4 in blocks of 64 or 128 only


def _floats(graph: GraphWriter, x: Value, weight: Array, dtype: str) -> Value:
    return graph.op("MatMul", x, graph.floats(weight.T, dtype))


def _dequantized_int8(graph: GraphWriter, x: Value, weight: Array, dtype: str) -> Value:
    values, scales = quantize.symmetric(weight, bits=8, block=weight.shape[1])
    matrix = graph.op("DequantizeLinear", graph.weight(values.T), graph.floats(scales[:, 0], dtype), axis=1)
    return graph.op("MatMul", x, matrix)


def _dequantized_int4(graph: GraphWriter, x: Value, weight: Array, dtype: str) -> Value:
    """TensorRT fuses this into the product if the values are signed and the blocks whole."""
    values, scales = quantize.symmetric(weight, bits=4, block=_TENSORRT_BLOCK)
    packed = graph.int4_weight(quantize.pack_nibbles(values.T.reshape(-1)), values.T.shape)
    matrix = graph.op("DequantizeLinear", packed, graph.floats(scales.T, dtype), axis=0, block_size=_TENSORRT_BLOCK)
    if extra := values.shape[1] - weight.shape[1]:
        x = graph.op("Pad", x, graph.constant([0, 0, 0, 0, 0, extra]))  # [B, T, width], without the newer `axes` input
    return graph.op("MatMul", x, matrix)


def _n_bits(graph: GraphWriter, x: Value, weight: Array, dtype: str, bits: int) -> Value:
    values, scales = quantize.symmetric(weight, bits, quantize.INT4_BLOCK)
    unsigned = values.view("uint8") + (1 << bits - 1)  # wraps around
    packed = (quantize.pack_nibbles(unsigned) if bits == 4 else unsigned).reshape(*scales.shape, -1)
    if extra := values.shape[1] - weight.shape[1]:
        x = graph.op("Pad", x, graph.constant([0, extra]), "", graph.constant([-1]))
    return graph.op(
        "com.microsoft.MatMulNBits",
        x,
        graph.weight(packed),
        graph.floats(scales, dtype),
        N=values.shape[0],
        K=values.shape[1],
        bits=bits,
        block_size=quantize.INT4_BLOCK,
    )


_FLOATS: dict[str, Product] = {"fp32": _floats, "fp16": _floats, "bf16": _floats}
STANDARD_PRODUCTS: dict[str, Product] = _FLOATS | {"int8": _dequantized_int8, "int4": _dequantized_int4}
ORT_PRODUCTS: dict[str, Product] = _FLOATS | {"int8": partial(_n_bits, bits=8), "int4": partial(_n_bits, bits=4)}
