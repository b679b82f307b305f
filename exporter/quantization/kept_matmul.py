"""Products on a pre-quantized layer's own integers. Each returns None if its backend's format can't hold them."""

from collections.abc import Sequence

import numpy as np
from onnx import helper

from ..graph import kernel_nodes
from ..graph.writer import GraphWriter, Value
from ..layers.basic import Array, Linear
from ..layers.grid import Grid
from . import quantize
from .gpu_matmul import CUDA_TILE

# Larger blocks are faster. But activations are quantized in the same ones, where an outlier spoils its neighbours.
_CPU_BLOCKS = (64, 32, 16)
_GPU_BLOCKS = (32, 16)  # CUDA's tensor cores take the first, if there are no zero points
_TENSORRT_BLOCKS = (128, 64)  # all that classic TensorRT takes


def grid_to_keep(linear: Linear, precision: str) -> Grid | None:
    """Returns the layer's pre-quantized integers if a bundle in `precision` keeps them, or else None.

    A bundle in `int4` keeps layers that have 8 bits too.
    """
    grid = linear.grid
    return grid if grid and precision in ("int4", f"int{grid.bits}") else None


def grid_for_cpu(linear: Linear, precision: str) -> Grid | None:
    grid = grid_to_keep(linear, precision)
    return grid if grid and grid.fits_blocks(_CPU_BLOCKS) else None


def has_kernel(grid: Grid) -> bool:
    """Whether our CPU kernels can multiply by this grid. Products with all eight bits would overflow AVX2's sums."""
    return grid.bits == 4


def on_cpu(graph: GraphWriter, x: Value, grid: Grid) -> Value:
    """Writes the CPU's product of `x` and a grid from `grid_for_cpu`, with a variant on our kernels if possible."""
    result = _n_bits(graph, x, grid, "float32", _CPU_BLOCKS, accuracy_level=4)  # int8 activations, scaled per block
    assert result
    if has_kernel(grid):
        standard = graph.nodes[-1]
        x, values, scales, zero_points = [*standard.input, ""][:4]
        inputs = helper.get_node_attr_value(standard, "K")
        kernel_nodes.product(graph, result, x, values, scales, inputs=inputs, zero_points=zero_points)
    return result


def on_gpu(graph: GraphWriter, x: Value, grid: Grid, dtype: str) -> Value | None:
    return _n_bits(graph, x, grid, dtype, _GPU_BLOCKS, CUDA_TILE)


def on_tensorrt(graph: GraphWriter, x: Value, grid: Grid, dtype: str) -> Value | None:
    """Writes TensorRT's product of `x` and the grid, or returns None if no block size fits the grid.

    `DequantizeLinear` takes signed values, positive scales and no zero points, so those become a second, small product:
    (value - zero) * scale = (value - middle) * scale + (middle - zero) * scale, where the last term is the same for a
    whole group.
    """
    inputs = grid.values.shape[1]
    blocked = grid.in_blocks(_TENSORRT_BLOCKS if grid.bits == 4 else [inputs])
    if blocked is None:
        return None
    x = _as_the_grid_reads(graph, x, grid, blocked)
    values, zeros, scales = _with_positive_scales(blocked)
    signed = (values - np.uint8(grid.middle)).view(np.int8).T
    if grid.bits == 4:
        packed = graph.int4_weight(quantize.pack_nibbles(signed.reshape(-1)), signed.shape)
        matrix = graph.op("DequantizeLinear", packed, graph.floats(scales.T, dtype), axis=0, block_size=blocked.group)
    else:
        matrix = graph.op("DequantizeLinear", graph.weight(signed), graph.floats(scales[:, 0], dtype), axis=1)
    product = graph.op("MatMul", x, matrix)

    offsets = (grid.middle - zeros.astype(np.float32)) * scales
    if not offsets.any():
        return product
    leading = graph.op("Shape", x, end=-1)
    groups = graph.op(
        "Reshape", x, graph.op("Concat", leading, graph.constant([offsets.shape[1], blocked.group]), axis=0)
    )
    means = graph.op("ReduceMean", groups, graph.constant([-1]), keepdims=0)  # a sum could overflow float16
    return graph.op("Add", product, graph.op("MatMul", means, graph.floats(offsets.T * blocked.group, dtype)))


def _n_bits(
    graph: GraphWriter, x: Value, grid: Grid, dtype: str, blocks: Sequence[int], multiple: int = 1, **attributes: int
) -> Value | None:
    blocked = grid.in_blocks(blocks, multiple)
    if blocked is None:
        return None
    x = _as_the_grid_reads(graph, x, grid, blocked)
    outputs, inputs = blocked.values.shape
    values = quantize.pack_nibbles(blocked.values) if grid.bits == 4 else blocked.values
    weights = [graph.weight(values.reshape(outputs, inputs // blocked.group, -1)), graph.floats(blocked.scales, dtype)]
    if not grid.is_symmetric:
        zeros = blocked.zeros
        if grid.bits == 4:
            zeros = quantize.pack_nibbles(np.pad(zeros, ((0, 0), (0, zeros.shape[1] % 2))))
        weights.append(graph.weight(zeros))
    return graph.op(
        "com.microsoft.MatMulNBits",
        x,
        *weights,
        N=outputs,
        K=inputs,
        bits=grid.bits,
        block_size=blocked.group,
        **attributes,
    )


def _as_the_grid_reads(graph: GraphWriter, x: Value, grid: Grid, blocked: Grid) -> Value:
    """Returns `x` in the grid's order of inputs, padded to whole blocks, and counts the grid's weights as kept.

    The padding's weights are zero, so any input serves there.
    """
    graph.kept_weights += grid.values.size
    inputs = grid.values.shape[1]
    extra = blocked.values.shape[1] - inputs
    if grid.order is None and not extra:
        return x
    order = np.arange(inputs) if grid.order is None else grid.order
    return graph.op("Gather", x, graph.weight(np.pad(order, (0, extra)).astype(np.int32)), axis=-1)


def _with_positive_scales(grid: Grid) -> tuple[Array, Array, Array]:
    """Returns the grid's values, zero points and scales, rewritten so that every scale is positive.

    A group with a negative scale is mirrored, and one whose scale is zero in float16 gets zero weights.
    """
    outputs, groups = grid.scales.shape
    values = grid.values.reshape(outputs, groups, -1).copy()
    zeros = grid.zeros.copy()
    highest = np.uint8(2 * grid.middle - 1)
    mirrored = grid.scales < 0
    values[mirrored] = highest - values[mirrored]
    zeros[mirrored] = highest - zeros[mirrored]
    empty = np.abs(grid.scales) < np.finfo(np.float16).smallest_subnormal
    values[empty] = zeros[empty] = grid.middle
    return values.reshape(outputs, -1), zeros, np.where(empty, np.float32(1), np.abs(grid.scales))
