"""A linear layer on a GPU, in each precision. Only weights are quantized, so rows don't affect each other."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ..graph.writer import GraphWriter, Value
from ..layers.basic import Array, Linear
from . import quantize

Product = Callable[[GraphWriter, Value, Linear, str], Value]  # the last argument is the working type

CUDA_TILE = 64  # its tensor cores, in quantized and grouped products, take widths that are multiples of this

_ORT_BLOCK = 32


def _floats(graph: GraphWriter, x: Value, linear: Linear, dtype: str) -> Value:
    return graph.op("MatMul", x, graph.floats(linear.weight.T, dtype))


def _balanced_int4(graph: GraphWriter, x: Value, linear: Linear, dtype: str) -> Value:
    x, factors = balance(graph, x, linear, dtype)
    return n_bits(graph, x, linear, dtype, 4, factors)


def n_bits(graph: GraphWriter, x: Value, linear: Linear, dtype: str, bits: int, factors: Array | None = None) -> Value:
    """Writes the layer's product as a `MatMulNBits` of `bits` bits. `x` must already be divided by any `factors`.

    The format is the one that CUDA's tensor cores take: blocks of 32, with no zero points or bias.
    """
    values, scales = quantize.blocked(linear.weight, bits, _ORT_BLOCK, factors)
    if extra := -values.shape[1] % CUDA_TILE:
        values = np.pad(values, ((0, 0), (0, extra)))
        scales = np.pad(scales, ((0, 0), (0, extra // _ORT_BLOCK)), "edge")
    if extra := values.shape[1] - linear.weight.shape[1]:
        x = graph.op("Pad", x, graph.constant([0, extra]), "", graph.constant([-1]))
    return graph.op(
        "com.microsoft.MatMulNBits",
        x,
        graph.weight(quantize.pack_unsigned(values, bits, _ORT_BLOCK)),
        graph.floats(scales, dtype),
        N=values.shape[0],
        K=values.shape[1],
        bits=bits,
        block_size=_ORT_BLOCK,
    )


def balance(graph: GraphWriter, x: Value, linear: Linear, dtype: str) -> tuple[Value, Array | None]:
    """Returns `x` divided by the factors that the weight's columns are to be enlarged by (AWQ), and those factors."""
    if (factors := quantize.balance(linear)) is None:
        return x, None
    return graph.op("Mul", x, graph.floats(1 / factors, dtype)), factors


FLOAT_PRODUCTS: dict[str, Product] = {"fp32": _floats, "fp16": _floats, "bf16": _floats}
ORT_PRODUCTS: dict[str, Product] = FLOAT_PRODUCTS | {"int8": partial(n_bits, bits=8), "int4": _balanced_int4}
