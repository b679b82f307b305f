"""The graphs for TensorRT: standard ONNX, with no plugins, in forms that its builder compiles to no copy of a KV cache.

Many equivalent forms do copy it. tests/engines/test_tensorrt_build.py reads the builder's own list of kernels to tell.
"""

from typing import ClassVar

import numpy as np
from onnx import TensorProto

from ...engines.bundle import graph_io
from ...engines.bundle.geometry import SPAN_BUCKET
from ...engines.trt.forms import READ_ONLY
from ..graph.cache_groups import CacheGroup
from ..graph.writer import Value
from ..layers.attention import Attention
from ..layers.basic import Array, Linear
from ..layers.grid import Grid
from ..quantization import kept_matmul
from ..quantization.tensorrt_matmul import INT4_TWICE, PRODUCTS
from .decomposed import DecomposedDialect, MaskKind


class LegacyTensorRtDialect(DecomposedDialect):
    """Writes a model's graph for TensorRT 10.3 to 10.14, where no output may share an input's buffer.

    A pass attends to the KV cache and to its own rows under one softmax, and returns those rows for the caller to
    store. The caller binds no more of the KV cache than is in use, so nothing is sliced. The cache comes in blocks,
    which tells the builder that it needs no padding.
    """

    _products = PRODUCTS
    _int4_ending = INT4_TWICE
    _read_only_cache = True
    _tree_mask = True

    def end(self, logits: Value, features: Value = "") -> None:
        super().end(logits, features)
        graph = self._graph
        for group, new_rows in self._new_rows.items():
            stacked = [graph.op("Unsqueeze", rows, graph.constant([0])) for rows in new_rows]
            graph.node("Concat", stacked, [group.geometry.prefix + graph_io.NEW_ROWS], axis=0)

    def _kept_product(self, x: Value, grid: Grid) -> Value | None:
        return kept_matmul.on_tensorrt(self._graph, x, grid, self._type)

    def _slots(self) -> Value:
        """How many slots of the KV cache a pass reads, as a scalar."""
        graph = self._graph
        if not self.geometry.layers:
            return graph.constant(self.geometry.capacity)
        return graph.op("Mul", graph.size(graph_io.past_names(0)[0], 2), graph.constant(SPAN_BUCKET))

    def _prepare(self) -> None:
        """Computes the mask [B, 1, T, S] from the tree's own columns, which begin at the write index."""
        graph = self._graph
        op = self._graph.op
        constant = self._graph.constant
        self._new_rows: dict[CacheGroup, list[Value]] = {}
        tree = op("Pad", graph_io.TREE_MASK, constant([0, 0, 0, 1, 0, 0, 0, 0]))  # a first column for what is cached
        tree = op("Pad", tree, constant([0, 0, 0, 0, 0, 0, 0, 1]), constant(graph_io.HIDDEN, "float32"))
        slots = op("Range", constant(1), op("Add", self._slots(), constant(1)), constant(1))
        columns = op("Sub", slots, op("Reshape", graph_io.WRITE_INDEX, constant([-1, 1, 1, 1])))
        last = op("Add", graph.size(graph_io.TREE_MASK, 3), constant(1))
        columns = op("Cast", op("Min", op("Max", columns, constant(0)), last), to=TensorProto.INT32)
        every_row = op("Concat", op("Shape", graph_io.TREE_MASK, end=3), constant([1]), axis=0)
        graph.node("GatherElements", [tree, op("Expand", columns, every_row)], [graph_io.MASK], axis=3)
        self._span = op("Shape", graph_io.MASK, start=3)

    def _fold_mask(self, mask: Value, group: CacheGroup) -> Value:
        """Moves the pass's own T columns of `mask` from the write index to after all S slots, and folds the mask."""
        op = self._graph.op
        constant = self._graph.constant

        def count(axis: int) -> Value:
            return op("Range", constant(0), self._graph.size(mask, axis), constant(1))

        start = op("Reshape", group.write_index, constant([-1, 1, 1, 1]))
        cached = op("Where", op("Less", count(3), start), mask, constant(graph_io.HIDDEN, "float32"))
        columns = op("Add", op("Mul", op("Unsqueeze", count(2), constant([1])), constant(0)), count(2))  # [T, T]
        own = op("GatherElements", mask, op("Add", start, columns), axis=3)
        return super()._fold_mask(op("Concat", cached, own, axis=3), group)

    def _extend_cache(self, past: str, present: str, new: Value, group: CacheGroup) -> Value:
        self._new_rows.setdefault(group, []).append(new)
        return past

    def _attend(self, queries: Value, keys: Value, values: Value, block: Attention, group: CacheGroup) -> Value:
        op = self._graph.op
        constant = self._graph.constant
        shape = group.shape
        if not block.shares_cache:
            self._extend_layer(keys, values, group)
        span = constant([group.geometry.capacity]) if group.is_sliding else self._span
        joined = constant([0, 0, -1, shape.head_size])
        cached_keys, cached_values = (op("Reshape", past, joined) for past in group.pasts)
        # Keys are the left factor, since the builder would transpose a KV cache by copying it.
        queries = op(
            "Transpose", self._in_heads(self._scaled(queries, block), shape.kv_heads, group), perm=[0, 1, 3, 2]
        )
        scores = [op("Transpose", op("MatMul", part, queries), perm=[0, 1, 3, 2]) for part in (cached_keys, keys)]
        mask = self._mask(block, group)
        weights = op("Softmax", op("Add", op("Concat", *scores, axis=3), mask), axis=-1)
        of_cache = op("Slice", weights, constant([0]), span, constant([3]))
        of_pass = op("Slice", weights, span, op("Shape", weights, start=3), constant([3]))
        return self._in_heads(
            op("Add", op("MatMul", of_cache, cached_values), op("MatMul", of_pass, values)), shape.heads, group
        )

    def _parts(self, x: Value, number: int, width: int) -> list[Value]:
        """Splits `x` [B, T, number * width] into `number` tensors, by `Gather`.

        With `Split`, in one profile the builder would split the product too, and keep its weights twice.
        """
        op = self._graph.op
        constant = self._graph.constant
        x = op("Reshape", x, constant([0, 0, number, width]))
        return [op("Gather", x, constant(part), axis=2) for part in range(number)]

    def _score(self, x: Value, linear: Linear) -> Value:
        """Applies the output layer to `x` [R, width], giving it for a moment the three axes that products expect."""
        first = self._graph.constant([0])
        return self._graph.op("Squeeze", super()._score(self._graph.op("Unsqueeze", x, first), linear), first)


class TensorRtDialect(LegacyTensorRtDialect):
    """For TensorRT 10.15 and later and for TensorRT-RTX, which update a KV cache in place.

    Attention is given the whole cache, since a slice is a copy, and `engines/trt/hints.py` has it skip what is hidden.
    The legacy form is written beside it, as the variant that `engines/trt/forms.py` describes.
    """

    opsets: ClassVar = {"": 24}
    _read_only_cache = False

    def _slots(self) -> Value:
        graph = self._graph
        capacity = graph.op("Identity", graph.constant(self.geometry.capacity))
        if self.geometry.layers:
            graph.add_variant(READ_ONLY, [capacity], [super()._slots()])
        return capacity

    def _prepare(self) -> None:
        super()._prepare()
        self._fused_masks: dict[MaskKind, Value] = {}

    def _extend_cache(self, past: str, present: str, new: Value, group: CacheGroup) -> Value:
        super()._extend_cache(past, present, new, group)
        # TensorRT takes this only if its result is an output of the graph.
        return self._graph.node("TensorScatter", [past, new, group.write_index], [present])[0]

    def _normalize(self, x: Value, weight: Value, epsilon: float) -> Value:
        return self._graph.op("RMSNormalization", x, weight, epsilon=epsilon)

    def _look_up_angles(self, cosines: Array, sines: Array) -> list[Value]:
        return [self._graph.floats(table, self._type) for table in (cosines, sines)]

    def _rotate(self, x: Value, cosines: Value, sines: Value, head_size: int) -> Value:
        return self._graph.op("RotaryEmbedding", x, cosines, sines, graph_io.POSITIONS)

    def _attend(self, queries: Value, keys: Value, values: Value, block: Attention, group: CacheGroup) -> Value:
        read_only = super()._attend(queries, keys, values, block, group)
        fused = self._attend_fused(queries, *group.presents, block, group)
        self._graph.add_variant(READ_ONLY, [fused], [read_only])
        return fused

    def _attend_fused(self, queries: Value, keys: Value, values: Value, block: Attention, group: CacheGroup) -> Value:
        op = self._graph.op
        constant = self._graph.constant
        geometry = group.geometry
        # Keys that come straight from the update are first copied onto themselves. This pair cancels out.
        keys = op("Reshape", keys, constant([0, geometry.kv_heads, -1]))
        keys = op("Reshape", keys, constant([-1, geometry.kv_heads, geometry.capacity, geometry.head_size]))
        # The operator's own scale would copy the keys, and one in bfloat16 right before it crashes the builder.
        queries = self.narrow(op("Mul", self.widen(queries), constant(block.scale, "float32")))
        kind = MaskKind.of(block, group)
        if kind not in self._fused_masks:
            self._fused_masks[kind] = self._narrow_mask(self._visible(*kind))
        if group.shape.heads > group.shape.kv_heads:
            return op("Attention", queries, keys, values, self._fused_masks[kind], scale=1.0)
        # Only the kernel for grouped queries reads a KV cache in place, so a head that has no group is asked twice.
        heads = np.arange(self._shape.heads)
        queries = op("Gather", queries, constant(heads.repeat(2)), axis=1)
        x = op("Attention", queries, keys, values, self._fused_masks[kind], scale=1.0)
        return op("Gather", x, constant(2 * heads), axis=1)
