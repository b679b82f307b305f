"""The matrices of a layer's experts as one tensor [experts, outputs, inputs], written an expert at a time."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from ..graph.writer import GraphWriter, Value, onnx_type
from ..layers.basic import Array
from ..layers.lazy_matrix import Matrix
from . import quantize

ORT_BLOCK = 32

_TENSORRT_BLOCK = 64
_BITS = {"int8": 8, "int4": 4}


class Matrices(NamedTuple):
    experts: int
    read: Callable[[int], Matrix]
    factors: Array | None = None  # see `quantize.balance`


class Stack(NamedTuple):
    values: Value
    inputs: int  # with the padding to whole blocks
    scales: Value = ""  # if the values are still integers
    bits: int = 0


Store = Callable[[GraphWriter, Matrices, str, str], Stack]  # the last two are the precision and the working type


def for_onnxruntime(graph: GraphWriter, matrices: Matrices, precision: str, dtype: str) -> Stack:
    """Stores the experts' matrices in the layout that `QMoE`, `MoE` and `GatherBlockQuantized` take."""
    count = matrices.experts
    outputs, inputs = matrices.read(0).shape
    if precision not in _BITS:
        return _floats(graph, matrices, (count, outputs, inputs), dtype)
    bits = _BITS[precision]
    inputs += -inputs % ORT_BLOCK
    scales: list[Array] = []
    packed = (quantize.pack_unsigned(each, bits, ORT_BLOCK) for each in _rounded(matrices, bits, ORT_BLOCK, scales))
    values = graph.streamed(packed, TensorProto.UINT8, (count, outputs, inputs * bits // 8))
    return Stack(values, inputs, _scales(graph, scales, dtype, (count, outputs, inputs // ORT_BLOCK)), bits)


def gather(graph: GraphWriter, stack: Stack, experts: Value) -> Value:
    """Returns the matrices of these `experts` in floats, from a stack that `for_onnxruntime` stored."""
    if not stack.scales:
        return graph.op("Gather", stack.values, experts)
    settings = {"bits": stack.bits, "block_size": ORT_BLOCK, "gather_axis": 0, "quantize_axis": 2}
    return graph.op("com.microsoft.GatherBlockQuantized", stack.values, experts, stack.scales, **settings)


def for_tensorrt(graph: GraphWriter, matrices: Matrices, precision: str, dtype: str) -> Stack:
    """Stores the experts' matrices for TensorRT.

    The stack's `values` are floats even if the weights are quantized: the builder fuses `DequantizeLinear` into the
    `Gather` that follows.
    """
    count = matrices.experts
    outputs, inputs = matrices.read(0).shape
    if precision not in _BITS:
        return _floats(graph, matrices, (count, outputs, inputs), dtype)
    rows = count * outputs
    scales: list[Array] = []
    # Dequantized as one matrix, since TensorRT before 10.7 takes blocks in no tensor of three axes.
    if precision == "int8":
        values = graph.streamed(_rounded(matrices, 8, inputs, scales), TensorProto.INT8, (rows, inputs))
        matrix = graph.op("DequantizeLinear", values, _scales(graph, scales, dtype, (rows,)), axis=0)
    else:
        inputs += -inputs % _TENSORRT_BLOCK
        packed = map(quantize.pack_nibbles, _rounded(matrices, 4, _TENSORRT_BLOCK, scales))
        values = graph.streamed(packed, TensorProto.INT4, (rows, inputs))
        blocks = _scales(graph, scales, dtype, (rows, inputs // _TENSORRT_BLOCK))
        matrix = graph.op("DequantizeLinear", values, blocks, axis=1, block_size=_TENSORRT_BLOCK)
    return Stack(graph.op("Reshape", matrix, graph.constant([count, outputs, inputs])), inputs)


def _floats(graph: GraphWriter, matrices: Matrices, shape: tuple[int, int, int], dtype: str) -> Stack:
    converted = (graph.converted(np.asarray(matrices.read(expert)), dtype) for expert in range(shape[0]))
    return Stack(graph.streamed(converted, onnx_type(dtype), shape), shape[2])


def _rounded(matrices: Matrices, bits: int, block: int, scales: list[Array]) -> Iterator[Array]:
    """Yields each expert's quantized values, and appends its scales to `scales`, in the float16 that holds them."""
    for expert in range(matrices.experts):
        values, own = quantize.blocked(matrices.read(expert), bits, block, matrices.factors)
        scales.append(own.astype(np.float16) if own.max() <= np.finfo(np.float16).max else own)
        yield values


def _scales(graph: GraphWriter, scales: list[Array], dtype: str, shape: tuple[int, ...]) -> Value:
    return graph.streamed((graph.converted(each, dtype) for each in scales), onnx_type(dtype), shape)
