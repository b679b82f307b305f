"""Attention on `GroupQueryAttention`, and on our own kernel. Both cost the live length, not the KV cache's capacity."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from ....engines.bundle import graph_io
from ....engines.bundle.geometry import Geometry
from ...graph.cache_groups import CacheGroup
from ...graph.projections import Projections
from ...graph.sliding_window import within_window
from ...graph.writer import GraphWriter, Value
from ...layers.attention import Attention
from ...layers.basic import Array, Linear, Norm
from ...layers.rope import Rope
from ..images import seeing_whole_images
from .paged import HostPaged


class PassTensors:
    """The tensors that describe a pass to every layer's `GroupQueryAttention`: positions, masks and bounds."""

    def __init__(self, graph: GraphWriter, geometry: Geometry, padded: Callable[[Value, int], Value]) -> None:
        """`padded(x, axis)` pads a graph input along that axis to the number of rows that attention has."""
        images = geometry.images
        self.positions = positions = padded(graph_io.POSITIONS, 1)
        self.mask = padded(graph_io.MASK, 2)
        self.masks: dict[tuple[int | None, bool], Value] = {}  # by a layer's `window` and `whole_images`
        self.long_rope = padded(graph_io.LONG_ROPE, 1) if geometry.short_rope_length else ""
        self.axis_positions = padded(graph_io.AXIS_POSITIONS, 1) if images and images.has_axes else ""
        self.image_index = padded(graph_io.IMAGE_INDEX, 1) if images and images.most_together else ""
        end = graph.op("Add", graph_io.WRITE_INDEX, graph.size(positions, 1))
        # The last slot to write, and S. That always exceeds T, which keeps the kernel off its first-prompt path, where
        # positions are ignored.
        bounds = graph.op("Sub", end, graph.constant(1)), graph.size(graph_io.MASK, 3)
        self.bounds = [graph.op("Cast", each, to=TensorProto.INT32) for each in bounds]


class CpuAttention:
    """Writes the CPU's attention for the layers of one cache group."""

    def __init__(
        self,
        graph: GraphWriter,
        group: CacheGroup,
        sequence: PassTensors,
        paged: HostPaged,
        norm: Callable[[Value, Norm], Value],
    ) -> None:
        self._graph = graph
        self._group = group
        self._sequence = sequence
        self._norm = norm
        self._paged = paged
        self._own_size = group.shape.head_size
        self._wide_size = group.geometry.head_size
        self._rope_tables: dict[Rope, list[Value]] = {}
        self.projections = Projections(
            graph,
            group.geometry,
            sequence.positions,
            sequence.long_rope,
            self._normalize,
            self._widen,
            lambda rope, factors: paged.replace_factors(rope, self._wide_size, factors),
            sequence.axis_positions,
        )

    def attend(self, x: Value, block: Attention) -> Value:
        """Writes attention on `x`, the block's widened queries, keys and values side by side.

        The result is [1, T, heads * widened head size].
        """
        graph = self._graph
        group = self._group
        sequence = self._sequence
        shape = group.shape
        counts = shape.heads, shape.kv_heads, shape.kv_heads
        widths = [self._wide_size * count for count in counts]
        if self.projections.adjusts(replace(block, rope=block.rope and replace(block.rope, axes=()))):
            x, block = self.projections.adjust(x, block, counts, self._wide_size)
        heads = [x]
        if block.norms and not block.shares_cache:
            heads = graph.node("Split", [x, graph.constant(widths)], [None] * 3, axis=2)
        for place, norm in enumerate(block.norms):
            divided = graph.op("Reshape", heads[place], graph.constant([0, 0, -1, self._wide_size]))
            heads[place] = graph.op("Reshape", self._normalize(divided, norm), graph.constant([0, 0, -1]))

        joined = graph.op("Concat", *heads, axis=2) if len(heads) > 1 else heads[0]
        rope = block.rope
        if rope and rope.axes:  # which our kernel takes, and the standard operator doesn't
            heads, rope = [self.projections.adjust(joined, replace(block, norms=()), counts, self._wide_size)[0]], None
        cache, presents, others = group.pasts, [*group.presents], ["", ""][len(heads) - 1 :]
        if block.shares_cache:  # it has no rows to add
            cache, presents, others = group.presents, [], [graph.constant(np.zeros((1, 0, widths[1])), "float32")] * 2
        rotation = [*self._tables(rope), sequence.positions] if rope else ["", "", ""]
        mask = self._mask(block)
        x, *_ = graph.node(
            "com.microsoft.GroupQueryAttention",
            [*heads, *others, *cache, *sequence.bounds, *rotation, mask],
            [None, *presents],
            num_heads=shape.heads,
            kv_num_heads=shape.kv_heads,
            scale=block.scale,
            do_rotary=int(rope is not None),
            **({"causal": 0} if block.whole_images else {}),  # the mask then decides alone
        )
        self._paged.attend(joined, block, shape, self._wide_size, x)
        return x

    def with_wide_outputs(self, linear: Linear) -> Linear:
        if self._wide_size == self._own_size:
            return linear
        bias = None if linear.bias is None else self._widen(linear.bias)
        return Linear(self._widen(np.asarray(linear.weight)), bias, linear.input_power)

    def with_wide_inputs(self, linear: Linear) -> Linear:
        if self._wide_size == self._own_size:
            return linear
        power = None if linear.input_power is None else self._widen(linear.input_power)
        return Linear(self._widen(linear.weight.T).T, linear.bias, power)

    def _mask(self, block: Attention) -> Value:
        sequence = self._sequence
        if (kind := (block.window, block.whole_images)) not in sequence.masks:
            mask = sequence.mask
            if block.whole_images:
                mask = seeing_whole_images(self._graph, mask, sequence.image_index)
            if block.window is not None:
                mask = within_window(self._graph, mask, sequence.positions, block.window)
            sequence.masks[kind] = mask
        return sequence.masks[kind]

    def _normalize(self, x: Value, norm: Norm) -> Value:
        """Applies `norm` to widened heads, corrected so that the zeros that widen them don't count in the mean."""
        share = self._own_size / self._wide_size
        return self._norm(x, Norm(self._widen(norm.weight.astype(np.float32)) * share**0.5, norm.epsilon * share))

    def _tables(self, rope: Rope) -> list[Value]:
        if rope not in self._rope_tables:
            extra = ((0, 0), (0, (self._wide_size - self._own_size) // 2))
            tables = rope.tables(self._group.geometry.capacity)
            self._rope_tables[rope] = [self._graph.floats(np.pad(table, extra), "float32") for table in tables]
        return self._rope_tables[rope]

    def _widen(self, array: Array) -> Array:
        """Pad each head along axis 0 with zeros, half by half so that rotary pairs stay together."""
        half = self._own_size // 2
        wide_half = self._wide_size // 2
        if half == wide_half:
            return array
        rest = array.shape[1:]
        wide = np.zeros((len(array) // half, wide_half, *rest), array.dtype)
        wide[:, :half] = array.reshape(-1, half, *rest)
        return wide.reshape(-1, *rest)
