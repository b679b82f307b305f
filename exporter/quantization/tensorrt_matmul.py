"""A linear layer for TensorRT, in each precision: `DequantizeLinear`, which the builder fuses into the product."""

import numpy as np

from ..graph.writer import GraphWriter, Value
from ..layers.basic import Array, Linear
from ..layers.lazy_matrix import Matrix
from . import quantize
from .gpu_matmul import FLOAT_PRODUCTS, Product, balance

INT4_TWICE = "int4 twice"

_BLOCK = 64  # classic TensorRT takes int4 in blocks of 64 or 128 only
_ROWS_AT_ONCE = 1024  # so that a whole output layer is never held in float32


def _int8(graph: GraphWriter, x: Value, linear: Linear, dtype: str) -> Value:
    values, scales = quantize.blocked(linear.weight, bits=8, block=linear.weight.shape[1])
    matrix = graph.op("DequantizeLinear", graph.weight(values.T), graph.floats(scales[:, 0], dtype), axis=1)
    return graph.op("MatMul", x, matrix)


def _int4(graph: GraphWriter, x: Value, linear: Linear, dtype: str) -> Value:
    x, factors = balance(graph, x, linear, dtype)
    values, scales = quantize.blocked(linear.weight, 4, _BLOCK, factors)
    return graph.op("MatMul", _padded(graph, x, linear), _int4_matrix(graph, values, scales, dtype))


def _int4_twice(graph: GraphWriter, x: Value, linear: Linear, dtype: str) -> Value:
    """Nearly eight bits on int4's kernel, the only weight-only one that classic TensorRT has.

    The matrix is the rounded weights and, beside them, their rounded errors. Both meet the same input.
    """
    outputs, inputs = linear.weight.shape
    blocks = -(-inputs // _BLOCK)
    values = np.empty((outputs, 2 * blocks * _BLOCK), np.int8)
    scales = np.empty((outputs, 2 * blocks), np.float32)
    for first in range(0, outputs, _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        values[rows], scales[rows] = round_twice(linear.weight[rows])
    x = _padded(graph, x, linear)
    return graph.op("MatMul", graph.op("Concat", x, x, axis=-1), _int4_matrix(graph, values, scales, dtype))


def round_twice(weight: Matrix) -> tuple[Array, Array]:
    """Values and scales as `quantize.blocked` gives them: of `weight`, and beside those, of its rounding error."""
    values, scales = quantize.blocked(weight, 4, _BLOCK)
    rounded = values * np.repeat(scales, _BLOCK, axis=1)
    errors, error_scales = quantize.blocked(weight.astype(np.float32) - rounded[:, : weight.shape[1]], 4, _BLOCK)
    return np.hstack([values, errors]), np.hstack([scales, error_scales])


def _int4_matrix(graph: GraphWriter, values: Array, scales: Array, dtype: str) -> Value:
    """TensorRT fuses this into the product if the values are signed and the blocks whole."""
    packed = graph.int4_weight(quantize.pack_nibbles(values.T.reshape(-1)), values.T.shape)
    return graph.op("DequantizeLinear", packed, graph.floats(scales.T, dtype), axis=0, block_size=_BLOCK)


def _padded(graph: GraphWriter, x: Value, linear: Linear) -> Value:
    """`x` with zeros up to whole blocks."""
    extra = -linear.weight.shape[1] % _BLOCK
    if not extra:
        return x
    return graph.op("Pad", x, graph.constant([0, 0, 0, 0, 0, extra]))  # [B, T, width], without the newer `axes` input


PRODUCTS: dict[str, Product] = FLOAT_PRODUCTS | {"int8": _int8, "int4": _int4, INT4_TWICE: _int4_twice}
