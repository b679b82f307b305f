"""Attention that writes and reads the KV cache in place, in the form that each of onnxruntime's providers has.

CUDA and the CPU have `GroupQueryAttention`, which rotates, appends and attends in one node. It is causal, needs heads
that are a multiple of 16 wide, and on CUDA a 16-bit type. Other layers get `TensorScatter` and `Attention`.

WebGPU has no `Attention`, and its `GroupQueryAttention` ignores positions and takes no mask while it is captured. So
it multiplies by the whole KV cache, which the runtime keeps as long as the mask.
"""

from functools import cached_property

from onnx import TensorProto

from ...engines.bundle import graph_io
from ...engines.bundle.geometry import Geometry
from ..graph.cache_groups import CacheGroup
from ..graph.kv_cache_ops import slots_of_pass
from ..graph.writer import GraphWriter, Value, onnx_type
from ..layers.attention import Attention
from ..layers.basic import Norm
from ..layers.rope import Rope

_ROTARY_MULTIPLE = 16


class OrtAttention:
    """Writes an attention layer in each provider's form, and registers the forms as variants of the graph.

    What the layers share is written once.
    """

    def __init__(self, graph: GraphWriter, group: CacheGroup, geometry: Geometry) -> None:
        """Prepares for the layers of one cache group. `geometry` is the whole graph's."""
        self._graph = graph
        self._group = group
        self._shape = group.shape
        self._geometry = geometry
        self._type = geometry.cache_type
        self._tables: dict[Rope, list[Value]] = {}
        self._biases: dict[tuple[Value, bool, bool], Value] = {}

    def attend(self, packed: Value, block: Attention, mask: Value) -> Value:
        """Writes attention on `packed`, the block's projections side by side, giving [B, T, heads * head size].

        `mask` is float32 [B, 1, T, S].
        """
        graph = self._graph
        pasts = self._group.pasts
        presents = self._group.presents
        weights = [graph.floats(norm.weight, self._type) for norm in block.norms]
        heads = self._split_heads(packed, block, weights)
        if self._is_grouped(block):
            usual = self._grouped_query(packed, block, weights, mask, pasts, presents)
        else:
            usual = self._standard(heads, block, mask, pasts, presents)
        graph.add_variant("webgpu", usual, self._elementary(heads, block, mask, pasts, presents))
        return usual[0]

    @cached_property
    def slots(self) -> Value:
        return slots_of_pass(self._graph, self._group.geometry, self._group.write_index)

    def _is_grouped(self, block: Attention) -> bool:
        """Whether `GroupQueryAttention` can run this block.

        Among what it can't: a sliding layer, since its rotation would index a table by slots of a short cache, and a
        norm of the values.
        """
        is_causal = block.causal and not block.whole_images
        is_usual = is_causal and not (block.shares_cache or self._group.is_sliding or len(block.norms) > 2)
        return is_usual and self._type != "float32" and self._shape.head_size % _ROTARY_MULTIPLE == 0

    def _grouped_query(
        self,
        packed: Value,
        block: Attention,
        weights: list[Value],
        mask: Value,
        pasts: tuple[str, str],
        presents: tuple[str, str],
    ) -> list[Value]:
        """Writes the layer as `GroupQueryAttention`, and returns its result and the present keys and values."""
        graph = self._graph
        shape = self._shape
        kind = "com.microsoft.GroupQueryAttention"
        settings = {"num_heads": shape.heads, "kv_num_heads": shape.kv_heads, "scale": block.scale}
        rotary = ["", "", ""]
        if block.rope:
            rotary = [*self._rope_tables(block.rope), graph_io.POSITIONS]
            settings["do_rotary"] = 1
        # The three that are left out are for attention sinks and a quantized cache.
        shared = [*pasts, self._last_slots, self._span, *rotary, self._bias(mask), "", "", ""]
        if not block.norms:
            return graph.node(kind, [packed, "", "", *shared, "", "", self._row_counts], [None, *presents], **settings)

        widths = [count * shape.head_size for count in (shape.heads, shape.kv_heads, shape.kv_heads)]
        parts = graph.node("Split", [packed, graph.constant(widths)], [None] * 3, axis=2)
        for place, norm in enumerate(block.norms):
            x = graph.op("Reshape", parts[place], graph.constant([0, -1, shape.head_size]))
            x = self._normalize(x, weights[place], norm)
            parts[place] = graph.op("Reshape", x, graph.constant([0, -1, widths[place]]))
        usual = graph.node(kind, [*parts, *shared, "", "", self._row_counts], [None, *presents], **settings)
        # CUDA's kernel normalizes the heads itself, which the CPU's refuses to.
        settings["qk_norm_epsilon"] = block.norms[0].epsilon
        fused = graph.node(kind, [packed, "", "", *shared, *weights, self._row_counts], [None] * 3, **settings)
        graph.add_variant("cuda", usual, fused)
        return usual

    def _standard(
        self, heads: list[Value], block: Attention, mask: Value, pasts: tuple[str, str], presents: tuple[str, str]
    ) -> list[Value]:
        graph = self._graph
        queries, *new = heads
        for past, rows, present in zip(pasts, new, presents, strict=False):  # none, if it shares them
            graph.node("TensorScatter", [past, rows, self._group.write_index], [present])
        bias = self._bias(mask, folded=True, whole=not self._group.is_sliding)
        # The lengths spare it the slots beyond them, which the mask hides in any case.
        x = graph.op("Attention", self._fold(queries), *presents, bias, "", "", self._lengths, scale=block.scale)
        return [self._unfold(x), *presents[: len(new)]]

    def _elementary(
        self, heads: list[Value], block: Attention, mask: Value, pasts: tuple[str, str], presents: tuple[str, str]
    ) -> list[Value]:
        op = self._graph.op
        queries, *new = heads
        written = [
            op("ScatterElements", past, self.slots, rows, axis=2) for past, rows in zip(pasts, new, strict=False)
        ]
        keys, values = written or presents
        # Scaled before the product, which could overflow float16 otherwise.
        queries = op("Mul", self._fold(queries), self._graph.constant(block.scale, self._type))
        # Keys times queries, since transposing the keys would copy them.
        scores = op("MatMul", keys, op("Transpose", queries, perm=[0, 1, 3, 2]))
        scores = op("Add", op("Transpose", scores, perm=[0, 1, 3, 2]), self._bias(mask, folded=True))
        return [self._unfold(op("MatMul", op("Softmax", scores, axis=-1), values)), *written]

    def _split_heads(self, packed: Value, block: Attention, weights: list[Value]) -> list[Value]:
        """Queries, keys and values, each [B, its heads, T, head size], normalized and rotated."""
        graph = self._graph
        shape = self._shape
        counts = [shape.heads, shape.kv_heads, shape.kv_heads][: len(block.projections)]
        x = graph.op("Reshape", packed, graph.constant([0, 0, sum(counts), shape.head_size]))
        x = graph.op("Transpose", x, perm=[0, 2, 1, 3])
        parts = [x] if block.shares_cache else graph.node("Split", [x, graph.constant(counts)], [None] * 3, axis=1)
        for place, norm in enumerate(block.norms):
            parts[place] = self._normalize(parts[place], weights[place], norm)
        if block.rope:
            tables = self._rope_tables(block.rope)
            parts[:2] = [graph.op("RotaryEmbedding", part, *tables, graph_io.POSITIONS) for part in parts[:2]]
        return parts

    def _normalize(self, x: Value, weight: Value, norm: Norm) -> Value:
        """Every provider accumulates this in float32."""
        return self._graph.op("RMSNormalization", x, weight, epsilon=norm.epsilon)

    def _fold(self, queries: Value) -> Value:
        """Folds the query heads that share keys into rows of one head, so that the KV cache isn't repeated for each."""
        shape = self._shape
        return self._graph.op("Reshape", queries, self._graph.constant([0, shape.kv_heads, -1, shape.head_size]))

    def _unfold(self, x: Value) -> Value:
        graph = self._graph
        shape = self._shape
        x = graph.op("Reshape", x, graph.constant([0, shape.heads, -1, shape.head_size]))
        x = graph.op("Transpose", x, perm=[0, 2, 1, 3])
        return graph.op("Reshape", x, graph.constant([0, 0, shape.heads * shape.head_size]))

    def _rope_tables(self, rope: Rope) -> list[Value]:
        """Returns RoPE's cosines and sines, with a row for every column of the mask, as `GroupQueryAttention` wants."""
        if rope not in self._tables:
            tables = rope.tables(self._geometry.capacity)
            self._tables[rope] = [self._graph.floats(table, self._type) for table in tables]
        return self._tables[rope]

    def _bias(self, mask: Value, folded: bool = False, whole: bool = False) -> Value:
        """The mask in the working type. `folded` has a row for each folded query, `whole` a column for each slot."""
        key = (mask, folded, whole)
        if key not in self._biases:
            op = self._graph.op
            constant = self._graph.constant
            if whole:
                missing = op("Sub", constant([self._geometry.capacity]), op("Shape", graph_io.MASK, start=3))
                widths = op("Concat", constant([0] * 7), missing, axis=0)
                mask = op("Pad", mask, widths, constant(graph_io.HIDDEN, "float32"))
            if self._type == "float16":
                mask = op("Clip", mask, constant(graph_io.HIDDEN_IN_FLOAT16, "float32"))
            if self._type != "float32":
                mask = op("Cast", mask, to=onnx_type(self._type))
            group = self._shape.heads // self._shape.kv_heads
            if folded and group > 1:
                mask = op("Concat", *[mask] * group, axis=2)
            self._biases[key] = mask
        return self._biases[key]

    @cached_property
    def _rows(self) -> Value:
        """The pass's number of rows, T, as a tensor [1] on the device.

        `Range` takes it from the host without the copy that would rule out capture.
        """
        graph = self._graph
        rows = graph.size(graph_io.TOKENS, 1)
        return graph.op("Range", rows, graph.op("Add", rows, graph.constant(1)), graph.constant(1))

    @cached_property
    def _lengths(self) -> Value:
        """[B]: the slots that are filled after the pass."""
        return self._graph.op("Add", self._group.write_index, self._rows)

    @cached_property
    def _last_slots(self) -> Value:
        graph = self._graph
        return graph.op("Cast", graph.op("Sub", self._lengths, graph.constant(1)), to=TensorProto.INT32)

    @cached_property
    def _row_counts(self) -> Value:
        """Each sequence's number of rows: [B], all T.

        Without it, `GroupQueryAttention` takes several sequences only with one row each.
        """
        graph = self._graph
        rows = graph.op("Cast", self._rows, to=TensorProto.INT32)
        return graph.op("Expand", rows, graph.op("Shape", graph_io.WRITE_INDEX))

    @cached_property
    def _span(self) -> Value:
        """The mask's number of columns, S, on the host. The kernel reads only that many slots of the KV cache."""
        return self._graph.op("Cast", self._graph.size(graph_io.MASK, 3), to=TensorProto.INT32)
