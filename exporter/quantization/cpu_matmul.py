"""A linear layer on the CPU in each precision: on standard operators, and on our kernels, which read the same weights.

A row's result must not depend on the other rows of its pass. That rules out scaling activations per
tensor, as `DynamicQuantizeMatMul` does.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ..graph import kernel_nodes
from ..graph.writer import GraphWriter, Value
from ..layers.basic import Array, Linear
from . import quantize

_BLOCK = 128  # inputs that share a scale. So many need the rotation to stay accurate


class Prepared(NamedTuple):
    """Rows that are ready for a product, in parts if need be, with any of several layers of one shape."""

    rows: Value
    multiply: Callable[[Value, Linear], Value]
    scales: Value | None = None  # [B, T, 1], by which the results have yet to be multiplied


class Product:
    """In float32."""

    needs_pairs = False  # its standard operator rounds differently for a lone row, or the last of an odd number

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
        rotated = _rotate(graph, x, like.weight.shape[1])
        # An all-zero row divides to NaN and quantizes to anything, but its peak of 0 scales the product to 0.
        peak = graph.op("ReduceMax", graph.op("Abs", rotated), graph.constant([-1]))  # [B, T, 1]
        step = graph.constant(1 / 127, "float32")
        quantized = graph.op("QuantizeLinear", graph.op("Div", rotated, peak), step, _zero(graph))
        multiply = partial(self._multiply, graph, graph.constant(1, "float32"))
        return Prepared(kernel_nodes.bypass(graph, quantized, x), multiply, peak)

    def _multiply(self, graph: GraphWriter, peak: Value, x: Value, linear: Linear) -> Value:
        inputs = linear.weight.shape[1]
        integers, scales = quantize.rotated_int8(linear.weight)
        values = graph.weight(integers)
        result = graph.op(
            "com.microsoft.MatMulIntegerToFloat", x, values, peak, graph.weight(scales / 127), _zero(graph)
        )
        rotation = len(quantize.rotation(inputs))
        return kernel_nodes.product(graph, result, x, values, graph.weight(scales), inputs=inputs, rotation=rotation)


@dataclass(frozen=True)
class _Blocked(Product):
    """Six bits are stored as the high four and the low two, since `MatMulNBits` has kernels for those."""

    bits: int
    needs_pairs = True

    def prepare(self, graph: GraphWriter, x: Value, like: Linear) -> Prepared:
        balance = quantize.balance(like)
        input_scales = "" if balance is None else graph.weight(1 / balance)
        rows = _rotate(graph, graph.op("Mul", x, input_scales) if input_scales else x, like.weight.shape[1])
        return Prepared(kernel_nodes.bypass(graph, rows, x), partial(self._multiply, graph, balance, input_scales))

    def _multiply(
        self, graph: GraphWriter, balance: Array | None, input_scales: Value, x: Value, linear: Linear
    ) -> Value:
        outputs, inputs = linear.weight.shape
        integers, steps = quantize.blocked(linear.weight, self.bits, _BLOCK, balance, rotated=True, signed_scales=True)
        scales = graph.weight(steps)

        def n_bits(values: Value, bits: int) -> Value:
            """With int8 activations, scaled per block."""
            sizes = {"N": outputs, "K": inputs, "bits": bits, "block_size": _BLOCK}
            return graph.op("com.microsoft.MatMulNBits", x, values, scales, accuracy_level=4, **sizes)

        if self.bits == 4:
            values, low_bits = graph.weight(quantize.pack_unsigned(integers, 4, _BLOCK)), ""
            result = n_bits(values, 4)
        else:
            values, low_bits = map(graph.weight, quantize.pack_six_bits(integers, _BLOCK))
            high = graph.op("Mul", n_bits(values, 4), graph.constant(4, "float32"))
            result = graph.op("Add", high, n_bits(low_bits, 2))
        sizes = inputs, len(quantize.rotation(inputs))
        return kernel_nodes.product(
            graph, result, x, values, scales, *sizes, low_bits=low_bits, input_scales=input_scales
        )


def _zero(graph: GraphWriter) -> Value:
    return graph.constant(128, "uint8")


def _rotate(graph: GraphWriter, x: Value, width: int) -> Value:
    hadamard = quantize.rotation(width)
    x = graph.op("Reshape", x, graph.constant([0, 0, -1, len(hadamard)]))
    x = graph.op("MatMul", x, graph.constant(hadamard, "float32"))
    return graph.op("Reshape", x, graph.constant([0, 0, -1]))


@dataclass(frozen=True)
class Products:
    layers: Product
    # Where errors cost most: queries, keys and values, and everything after the last attention.
    sensitive: Product


_FP32 = Product()
_INT8 = _RotatedInt8()
_INT6 = _Blocked(6)
PRODUCTS = {
    "fp32": Products(_FP32, _FP32),
    "int8": Products(_INT8, _INT8),
    "int6": Products(_INT6, _INT6),
    "int4": Products(_Blocked(4), _INT6),
}
