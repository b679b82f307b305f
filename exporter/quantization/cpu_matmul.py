"""A linear layer on onnxruntime's CPU kernels, in each precision.

A row's result must not depend on the other rows of its pass. That rules out scaling activations per
tensor, as `DynamicQuantizeMatMul` does.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ..graph.writer import GraphWriter, Value
from ..layers.basic import Array, Linear
from . import quantize


class Prepared(NamedTuple):
    """Rows that are ready for a product, in parts if need be, with any of several layers of one shape."""

    rows: Value
    multiply: Callable[[Value, Linear], Value]
    scales: Value | None = None  # [B, T, 1], by which the results have yet to be multiplied


class Product:
    """In float32."""

    def __call__(self, graph: GraphWriter, x: Value, linear: Linear) -> Value:
        rows, multiply, _ = self.prepare(graph, x, linear)
        return multiply(rows, linear)

    def prepare(self, graph: GraphWriter, x: Value, like: Linear) -> Prepared:
        return Prepared(x, lambda rows, linear: graph.op("MatMul", rows, graph.floats(linear.weight.T, "float32")))


class _RotatedInt8(Product):
    def __call__(self, graph: GraphWriter, x: Value, linear: Linear) -> Value:
        """The kernel applies the rows' scales itself."""
        rows, _, peak = self.prepare(graph, x, linear)
        assert peak
        return self._multiply(graph, peak, rows, linear)

    def prepare(self, graph: GraphWriter, x: Value, like: Linear) -> Prepared:
        x = _rotate(graph, x, like.weight.shape[1])
        # An all-zero row divides to NaN and quantizes to anything, but its peak of 0 scales the product to 0.
        peak = graph.op("ReduceMax", graph.op("Abs", x), graph.constant([-1]))  # [B, T, 1]
        x = graph.op("QuantizeLinear", graph.op("Div", x, peak), graph.constant(1 / 127, "float32"), _zero(graph))
        return Prepared(x, lambda rows, linear: self._multiply(graph, graph.constant(1, "float32"), rows, linear), peak)

    def _multiply(self, graph: GraphWriter, peak: Value, x: Value, linear: Linear) -> Value:
        values, scales = quantize.rotated_int8(linear.weight)
        weights = graph.weight(values), peak, graph.weight(scales / 127)
        return graph.op("com.microsoft.MatMulIntegerToFloat", x, *weights, _zero(graph))


@dataclass(frozen=True)
class _Int4(Product):
    block: int
    rotated: bool

    def prepare(self, graph: GraphWriter, x: Value, like: Linear) -> Prepared:
        if (balance := quantize.balance(like)) is not None:
            x = graph.op("Mul", x, graph.weight(1 / balance))
        if self.rotated:
            x = _rotate(graph, x, like.weight.shape[1])
        return Prepared(x, partial(self._multiply, graph, balance))

    def _multiply(self, graph: GraphWriter, balance: Array | None, x: Value, linear: Linear) -> Value:
        outputs, inputs = linear.weight.shape
        values, scales = quantize.blocked(linear.weight, 4, self.block, balance, self.rotated, signed_scales=True)
        return graph.op(
            "com.microsoft.MatMulNBits",
            x,
            graph.weight(quantize.pack_unsigned(values, 4, self.block)),
            graph.weight(scales),
            N=outputs,
            K=inputs,
            bits=4,
            block_size=self.block,
            accuracy_level=4,  # int8 activations, scaled per block
        )


def _zero(graph: GraphWriter) -> Value:
    return graph.constant(128, "uint8")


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


_FP32 = Product()
_INT8 = _RotatedInt8()
# A target's pass has several rows. Each adds least in large blocks, which need the rotation to stay accurate.
TARGET_KERNELS = {
    "fp32": Kernels(_FP32, _FP32),
    "int8": Kernels(_INT8, _INT8),
    "int4": Kernels(_Int4(block=128, rotated=True), _INT8, pairs_rows=True),
}
# A draft's has one, and matrices so small that the operators around them count.
DRAFT_KERNELS = TARGET_KERNELS | {"int4": Kernels(_Int4(block=32, rotated=False), _INT8)}
