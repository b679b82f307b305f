"""Attention on `GroupQueryAttention`, and on our own kernel. Both cost the live length, not the KV cache's capacity."""

from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from ....engines.bundle import graph_io
from ...graph.cache_groups import CacheGroup
from ...graph.projections import Projections
from ...graph.sliding_window import within_window
from ...graph.writer import GraphWriter, Value
from ...layers.attention import Attention
from ...layers.basic import Array, Linear, Norm
from ...layers.rope import Rope
from .paged import HostPaged


class PassTensors:
    """What every layer's `GroupQueryAttention` is told of the pass."""

    def __init__(self, graph: GraphWriter, positions: Value, mask: Value) -> None:
        self.positions = positions
        self.masks: dict[int | None, Value] = {None: mask}  # by window
        end = graph.op("Add", graph_io.WRITE_INDEX, graph.size(positions, 1))
        # The last slot to write, and S. That always exceeds T, which keeps the kernel off its first-prompt path, where
        # positions are ignored.
        bounds = graph.op("Sub", end, graph.constant(1)), graph.size(graph_io.MASK, 3)
        self.bounds = [graph.op("Cast", each, to=TensorProto.INT32) for each in bounds]


class CpuAttention:
    """Writes the layers of one cache group."""

    def __init__(
        self,
        graph: GraphWriter,
        group: CacheGroup,
        sequence: PassTensors,
        paged: HostPaged,
        long_rope: Value,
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
            long_rope,
            self._normalize,
            self._widen,
            lambda rope, factors: paged.replace_factors(rope, self._wide_size, factors),
        )

    def attend(self, x: Value, block: Attention) -> Value:
        """From the block's widened projections, side by side, to [1, T, heads * widened head size]."""
        graph = self._graph
        group = self._group
        sequence = self._sequence
        shape = group.shape
        counts = shape.heads, shape.kv_heads, shape.kv_heads
        widths = [self._wide_size * count for count in counts]
        if self.projections.adjusts(block):
            x, block = self.projections.adjust(x, block, counts, self._wide_size)
        heads = [x]
        if block.norms and not block.shares_cache:
            heads = graph.node("Split", [x, graph.constant(widths)], [None] * 3, axis=2)
        for place, norm in enumerate(block.norms):
            divided = graph.op("Reshape", heads[place], graph.constant([0, 0, -1, self._wide_size]))
            heads[place] = graph.op("Reshape", self._normalize(divided, norm), graph.constant([0, 0, -1]))

        cache, presents, others = group.pasts, [*group.presents], ["", ""][len(heads) - 1 :]
        if block.shares_cache:  # it has no rows to add
            cache, presents, others = group.presents, [], [graph.constant(np.zeros((1, 0, widths[1])), "float32")] * 2
        rotation = [*self._tables(block.rope), sequence.positions] if block.rope else ["", "", ""]
        mask = self._mask(block.window)
        x, *_ = graph.node(
            "com.microsoft.GroupQueryAttention",
            [*heads, *others, *cache, *sequence.bounds, *rotation, mask],
            [None, *presents],
            num_heads=shape.heads,
            kv_num_heads=shape.kv_heads,
            scale=block.scale,
            do_rotary=int(block.rope is not None),
        )
        joined = graph.op("Concat", *heads, axis=2) if len(heads) > 1 else heads[0]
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

    def _mask(self, window: int | None) -> Value:
        masks = self._sequence.masks
        if window is not None and window not in masks:
            masks[window] = within_window(self._graph, masks[None], self._sequence.positions, window)
        return masks[window]

    def _normalize(self, x: Value, norm: Norm) -> Value:
        """The zeros that widen a head must not count in the mean."""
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
