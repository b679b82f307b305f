"""Attention on our operators, and each layer's place in the pages."""

from dataclasses import replace

import numpy as np
from onnx import TensorProto

from ....engines.bundle import cuda_nodes, graph_io
from ...graph.paged_variant import PageLines, pages_of
from ...graph.writer import GraphWriter, Value
from ...layers.attention import Attention
from ...layers.basic import Shape, join
from ...layers.rope import Rope
from .nodes import Call
from .products import Products


def _placing(block: Attention) -> dict[str, Value]:
    return {"row_table": graph_io.ROW_TABLE, "pages": pages_of(block), "positions": graph_io.POSITIONS}


class PagedAttention:
    def __init__(self, graph: GraphWriter, products: Products, lines: PageLines, has_long_rope: bool) -> None:
        self._lines = lines
        self.first_seen = 0  # the first position that attention sees
        self._graph = graph
        self._products = products
        self._has_long_rope = has_long_rope
        self._frequencies: dict[Rope, Value] = {}

    def add(self, projection: Call, block: Attention, shape: Shape, result: Value) -> None:
        """Writes the attention that replaces the standard graph's `result`, unless the head size is odd.

        `projection` computes the queries, keys and values side by side.
        """
        if shape.head_size % 2:
            return
        first_line = self._lines.enter(block, shape.kv_heads, shape.head_size)
        layer = {"heads": shape.heads, "head_size": shape.head_size, "first_line": first_line}
        if block.key_centre is not None:  # the standard graph adds such a layer's bias apart
            projection = self._products.with_bias(projection, join(*block.projections))
        queries = self._queries(projection, block, layer | {"kv_heads": 0 if block.shares_cache else shape.kv_heads})
        seen = {"window": block.window or 0, "is_causal": int(block.causal), "first_seen": self.first_seen}
        node = cuda_nodes.Attention(**layer, **seen, kv_heads=shape.kv_heads, scale=float(block.scale))
        call = Call(node, {"queries": queries, **_placing(block)})
        if block.whole_images:
            call = call.given(image_index=graph_io.IMAGE_INDEX).changed(whole_images=1)
        self._products.add_scalable(call, "results", result)

    def to_target(self, projection: Call, block: Attention, shape: Shape, first_line: int, anchors: Value) -> Value:
        """Writes attention to the target's KV cache, for queries at the positions `anchors`, and returns its result.

        Each query sees the target's tokens before its anchor.
        """
        graph = self._graph
        anchors = graph.op("Cast", anchors, to=TensorProto.INT64)
        before = graph.op("Max", graph.op("Sub", anchors, graph.constant(1)), graph.constant(0))
        layer = {"heads": shape.heads, "head_size": shape.head_size, "first_line": first_line, "computes_positions": 1}
        queries = self._queries(projection, block, layer | {"kv_heads": 0}, anchors)
        node = cuda_nodes.Attention(
            **layer, kv_heads=shape.kv_heads, scale=float(block.scale), window=block.window or 0
        )
        given = _placing(block) | {"queries": queries, "pages": pages_of(block, of_target=True), "positions": before}
        return Call(node, given).write(graph, "results")[0]

    def _queries(
        self, projection: Call, block: Attention, layer: dict[str, int], positions: Value = graph_io.POSITIONS
    ) -> Value:
        """Writes the node that rotates the queries and stores any keys and values, and returns the queries.

        Without norms, that node is the projection's `Product` itself.
        """
        graph = self._graph
        turning = _placing(block) | self._turning(block) | {"positions": positions}
        norms = block.whole_norms or block.norms
        if not norms:
            return projection.given(**turning).changed(ending="to_heads", **layer).write(graph, "narrow")[0]
        (projected,) = projection.changed(ending="wide").write(graph, "wide")
        counts = layer["heads"], layer["kv_heads"], layer["kv_heads"]
        weights = np.concatenate(
            [
                np.resize(norm.weight.astype(np.float32), count * layer["head_size"])
                for norm, count in zip(norms, counts, strict=False)
            ]
        )
        normed = {"normed_heads": sum(counts[: len(norms)]), "is_whole": int(bool(block.whole_norms))}
        node = cuda_nodes.Heads(**layer, **normed, epsilon=norms[0].epsilon)
        given = {"projected": projected, "norm_weights": graph.floats(weights, "float32")}
        if block.rope and block.rope.axes:  # every family with multimodal RoPE has norms too
            axes = np.pad(block.rope.axes, (0, block.rope.still_pairs))
            given |= {"axis_positions": graph_io.AXIS_POSITIONS, "pair_axes": graph.constant(axes)}
        return Call(node, given | turning).write(graph, "narrow")[0]

    def _turning(self, block: Attention) -> dict[str, Value]:
        tables = {"query_scales": block.query_scales, "key_centre": block.key_centre}
        inputs = {name: self._graph.floats(table, "float32") for name, table in tables.items() if table is not None}
        if rope := block.rope:
            if not self._has_long_rope:
                rope = replace(rope, long=None)
            if rope not in self._frequencies:
                kinds = [
                    [(frequency, own.magnitude) for frequency in own.frequencies] + [(0, 1)] * own.still_pairs
                    for own in filter(None, [rope, rope.long])
                ]
                self._frequencies[rope] = self._graph.floats(np.array(kinds), "float32")
            inputs |= {"frequencies": self._frequencies[rope]} | (
                {"long_rope": graph_io.LONG_ROPE} if rope.long else {}
            )
        return inputs
