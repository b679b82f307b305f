"""Writing an image encoder's graph in each backend's operators.

All tensors are float32 with a row for each patch, as in [1, patches, width]. Only products and attention are narrower.
"""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np
from onnx import TensorProto

from ...engines.bundle.vision import PATCHES, PLACES
from ..graph.hidden_states import SHRINK
from ..graph.projections import turn
from ..graph.writer import GraphWriter, Value, onnx_type
from ..layers.basic import Array, Linear, Norm
from ..quantization import cpu_matmul, gpu_matmul

_TYPES = {"fp32": "float32", "bf16": "bfloat16"}  # any other precision computes in float16 on a GPU


class PlainLayer(NamedTuple):
    """A vision transformer's usual layer: a norm before each block, and an MLP with tanh GELU and no gate."""

    attention_norm: Norm
    projections: Linear  # queries, keys and values side by side
    output: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear


class Encoder:
    """Writes an image encoder's graph in elementary operators, which TensorRT fuses by itself."""

    opsets: ClassVar[dict[str, int]] = {"": 21}

    def __init__(self, graph: GraphWriter, precision: str, patch: int) -> None:
        self.graph = graph
        self._precision = precision
        self._patch = patch
        self._type = self._table_type = _TYPES.get(precision, "float16")

    def patches(self, factors: Array, offsets: Array) -> Value:
        """Returns the graph's input patches, with each colour multiplied by its factor and shifted by its offset."""
        by_value = (np.tile(np.broadcast_to(each, 3), self._patch**2) for each in (factors, offsets))
        return self.affine(PATCHES, *by_value)

    def places(self, columns: Sequence[int] | Array) -> Value:
        """Returns these columns of the graph's input `vision.PLACES`, which locates each patch in its view."""
        return self.graph.op("Gather", PLACES, self.graph.constant(columns, "int32"), axis=2)

    def table(self, rows: Array) -> Value:
        """Stores a table of position embeddings as a weight, for `look_up`."""
        return self.graph.floats(rows, self._table_type)

    def look_up(self, table: Value, index: Value) -> Value:
        """Returns each patch's row of `table`, in float32.

        `index` is [1, patches, 1], and holds whole numbers as floats.
        """
        graph = self.graph
        index = graph.op("Cast", graph.op("Squeeze", index, graph.constant([2])), to=TensorProto.INT32)
        return self._cast(graph.op("Gather", table, index), self._table_type, "float32")

    def add(self, x: Value, y: Value) -> Value:
        return self.graph.op("Add", x, y)

    def affine(self, x: Value, factors: Array | float, offsets: Array | float | None = None) -> Value:
        x = self.graph.op("Mul", x, self._floats(factors))
        return x if offsets is None else self.add(x, self._floats(offsets))

    def clip(self, x: Value, least: float, most: float) -> Value:
        return self.graph.op("Clip", x, *map(self._floats, np.nan_to_num(np.array([least, most], np.float32))))

    def reshape(self, x: Value, *shape: int) -> Value:
        return self.graph.op("Reshape", x, self.graph.constant([1, -1, *shape]))

    def mean_of_cells(self, x: Value, patches: int, width: int) -> Value:
        """Averages the rows of each cell, which are `patches` consecutive ones, into one row."""
        return self.graph.op("ReduceMean", self.reshape(x, patches, width), self.graph.constant([2]), keepdims=0)

    def linear(self, x: Value, linear: Linear, is_delicate: bool = False, may_be_huge: bool = False) -> Value:
        """Applies a linear layer to `x`.

        With `is_delicate`, its weights are never quantized. With `may_be_huge`, a float16 product is scaled down and
        back up, so that it doesn't overflow.
        """
        shrinks = may_be_huge and self._type == "float16"
        x = self._product(self.affine(x, 1 / SHRINK) if shrinks else x, linear, is_delicate)
        x = self.affine(x, SHRINK) if shrinks else x
        return x if linear.bias is None else self.add(x, self._floats(linear.bias))

    def norm(self, x: Value, norm: Norm) -> Value:
        weight = self._floats(norm.weight)
        if norm.bias is None:
            return self._normalize(x, weight, norm.epsilon)
        return self.graph.op("LayerNormalization", x, weight, self._floats(norm.bias), epsilon=norm.epsilon)

    def gelu(self, x: Value, is_exact: bool = False) -> Value:
        return self.graph.op("Gelu", x, approximate="none" if is_exact else "tanh")

    def rotation(self, axes: Sequence[int], head_size: int, theta: float) -> list[Value]:
        """The `rotation_factors` of axial RoPE. Half of a head's pairs turn with each of these two `places`."""
        graph = self.graph
        frequencies = np.tile(theta ** -(np.arange(head_size // 4) * 4 / head_size), 2)
        places = self.places(np.tile(np.repeat(axes, head_size // 4), 2))
        angles = self.reshape(self.affine(places, np.hstack([-frequencies, frequencies])), 1, head_size)
        return [graph.op("Cos", angles), graph.op("Sin", angles)]

    def rotate(self, x: Value, rotation: Sequence[Value], heads: int, head_size: int) -> Value:
        return self.reshape(turn(self.graph, self.reshape(x, heads, head_size), rotation, head_size), heads * head_size)

    def attend(self, queries: Value, keys: Value, values: Value, heads: int, head_size: int, scale: float) -> Value:
        """Writes multi-head attention in which every patch sees all patches."""
        op = self.graph.op

        def in_heads(x: Value, order: list[int]) -> Value:
            return op("Transpose", self.reshape(self._narrow(x), heads, head_size), perm=order)

        scores = op("MatMul", in_heads(self.affine(queries, scale), [0, 2, 1, 3]), in_heads(keys, [0, 2, 3, 1]))
        x = op("MatMul", op("Softmax", scores, axis=-1), in_heads(values, [0, 2, 1, 3]))
        return self._widen(self.reshape(op("Transpose", x, perm=[0, 2, 1, 3]), heads * head_size))

    def plain_layer(self, x: Value, layer: PlainLayer, heads: int, rotation: Sequence[Value] = ()) -> Value:
        width = len(layer.output.weight)
        head_size = width // heads
        normed = self.norm(x, layer.attention_norm)
        parts = [self.linear(normed, layer.projections.rows(slice(n * width, (n + 1) * width))) for n in range(3)]
        if rotation:
            parts[:2] = [self.rotate(part, rotation, heads, head_size) for part in parts[:2]]
        queries, keys, values = parts
        x = self.add(
            x, self.linear(self.attend(queries, keys, values, heads, head_size, head_size**-0.5), layer.output)
        )
        hidden = self.gelu(self.linear(self.norm(x, layer.mlp_norm), layer.up))
        return self.add(x, self.linear(hidden, layer.down, may_be_huge=True))

    def _product(self, x: Value, linear: Linear, is_delicate: bool) -> Value:
        product = gpu_matmul.ORT_PRODUCTS["fp32" if is_delicate else self._precision]  # which takes the working type
        return self._widen(product(self.graph, self._narrow(x), linear, self._type))

    def _normalize(self, x: Value, weight: Value, epsilon: float) -> Value:
        op = self.graph.op
        mean = op("ReduceMean", op("Mul", x, x), self.graph.constant([-1]))
        return op("Mul", op("Div", x, op("Sqrt", op("Add", mean, self._floats(epsilon)))), weight)

    def _floats(self, values: Array | float) -> Value:
        array = np.asarray(values)
        return self.graph.floats(array, "float32") if array.ndim else self.graph.constant(array, "float32")

    def _narrow(self, x: Value) -> Value:
        return self._cast(x, "float32", self._type)

    def _widen(self, x: Value) -> Value:
        return self._cast(x, self._type, "float32")

    def _cast(self, x: Value, before: str, after: str) -> Value:
        return x if before == after else self.graph.op("Cast", x, to=onnx_type(after))


class OrtEncoder(Encoder):
    """Writes an image encoder with onnxruntime's fused operators, whose attention keeps no matrix of scores."""

    opsets: ClassVar = {"": 23, "com.microsoft": 1}

    def attend(self, queries: Value, keys: Value, values: Value, heads: int, head_size: int, scale: float) -> Value:
        parts = map(self._narrow, (queries, keys, values))
        return self._widen(self.graph.op("com.microsoft.MultiHeadAttention", *parts, num_heads=heads, scale=scale))

    def _normalize(self, x: Value, weight: Value, epsilon: float) -> Value:
        return self.graph.op("RMSNormalization", x, weight, epsilon=epsilon)


class GpuEncoder(OrtEncoder):
    """Writes an image encoder for CUDA, and a variant for WebGPU, whose fused attention is wrong on some devices."""

    def attend(self, queries: Value, keys: Value, values: Value, heads: int, head_size: int, scale: float) -> Value:
        graph = self.graph
        fused = super().attend(queries, keys, values, heads, head_size, scale)
        # One head at a time, or a large view's scores would not fit a buffer.
        split = (graph.node("Split", [x], [None] * heads, axis=2, num_outputs=heads) for x in (queries, keys, values))
        by_head = [Encoder.attend(self, q, k, v, 1, head_size, scale) for q, k, v in zip(*split, strict=True)]
        graph.add_variant("webgpu", [fused], [graph.op("Concat", *by_head, axis=2)])
        return fused


class CpuEncoder(OrtEncoder):
    """Writes an image encoder with the language model's CPU products, which give it a variant on our kernels."""

    def __init__(self, graph: GraphWriter, precision: str, patch: int) -> None:
        super().__init__(graph, precision, patch)
        self._type = self._table_type = "float32"

    def _product(self, x: Value, linear: Linear, is_delicate: bool) -> Value:
        return cpu_matmul.PRODUCTS["fp32" if is_delicate else self._precision].layers(self.graph, x, linear)


ENCODERS: dict[str, type[Encoder]] = {
    "cpu": CpuEncoder,
    "cuda": GpuEncoder,
    "tensorrt": Encoder,
    "tensorrt-legacy": Encoder,
    "webgpu": GpuEncoder,
}
