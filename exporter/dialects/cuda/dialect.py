"""The dialect of `cuda` and `webgpu` bundles: onnxruntime's standard operators, and beside them our own.

Each method writes the standard nodes, and then the nodes that take their place in the paged variant. Both read the
same weights. What has no such node stays onnxruntime's there too. A Llama layer comes to five nodes:

    Product (norm, RoPE, KV cache) > Attention > Product (residual) > Product (norm, gate) > Product (residual)
"""

from collections.abc import Mapping, Sequence

import numpy as np
from onnx import TensorProto

from ....engines.bundle import cuda_nodes, graph_io
from ....engines.bundle.manifest import PAGED
from ....engines.bundle.paging import Paging, lines_for
from ...graph.cache_groups import CacheGroup
from ...graph.dialect import Plan, Stream
from ...graph.hidden_states import SHRINK
from ...graph.paged_variant import PagedVariant, PageLines
from ...graph.writer import GraphWriter, Value
from ...layers.attention import Attention
from ...layers.basic import Array, Embedding, Linear, Norm, Shape
from ...layers.mlp import Mlp
from ..ort_gpu import OrtGpuDialect
from .attention import PagedAttention
from .experts import CudaExperts
from .nodes import Call
from .products import Products, Sum


class CudaDialect(OrtGpuDialect):
    _experts_writer = CudaExperts

    def __init__(self, graph: GraphWriter, shape: Shape, plan: Plan) -> None:
        super().__init__(graph, shape, plan)
        self.context = plan.paged_context or plan.context
        self._short_rope_length = shape.short_rope_length if shape.short_rope_length < self.context else 0
        may_exceed_float16 = self._type == "float16" and not self.narrows_residual  # otherwise export checks it
        self._own = Products(graph, 1 / SHRINK if may_exceed_float16 else 1.0)
        is_worth_dropping = shape.sliding and shape.sliding.should_drop(self.geometry.widest_prefill, self.context)
        sliding = shape.sliding if is_worth_dropping and not plan.target_states else None
        self._lines = PageLines(lines_for(plan.state_width - sum(plan.copied_widths)), sliding)
        self._paged_attention = PagedAttention(graph, self._own, self._lines, self._short_rope_length > 0)
        self._table = ""  # the name of the embedding's weight

    @property
    def paged(self) -> PagedVariant:
        return self

    @property
    def paging(self) -> Paging | None:
        """The variant's page layout, or None if there can be no variant, as in fp32, which the kernels lack."""
        return None if self._type == "float32" else self._lines.paging(self.context, self._short_rope_length)

    @property
    def last_layers(self) -> Mapping[bool, int]:
        return self._lines.last_layers

    def embed(self, embedding: Embedding) -> Value:
        first = len(self._graph.nodes)
        x = super().embed(embedding)
        self._table = self._graph.nodes[first].input[0]
        return x

    def begin(self, embedding: Embedding, norm: Norm | None) -> Stream:
        stream = super().begin(embedding, norm)
        if embedding.positions is None and not self.geometry.images:
            node = cuda_nodes.Norm(width=embedding.table.shape[1], scale=float(embedding.scale))
            look_up = Call(node, {"x": self._table, "picked": graph_io.TOKENS})
            self._own.add_sum(Sum(look_up, *stream, norm, None))
        return stream

    def end(self, logits: Value, features: Value = "") -> None:
        graph = self._graph
        self._own.write_sum()
        super().end(logits, features)
        ids = self._plan.draft_vocabulary
        vocabulary = self.geometry.vocabulary
        node = cuda_nodes.Summary(width=vocabulary if ids is None else len(ids), top=self.geometry.top_k)
        outputs = {"top_ids": graph_io.TOP_IDS, "top_logits": graph_io.TOP_LOGITS}
        outputs |= {"sums": graph_io.LOGIT_SUMS, "logsumexp": graph_io.LOGSUMEXP}
        if ids is None:
            Call(node, {"logits": graph_io.LOGITS}).write_for(graph, **outputs)
            return
        columns = np.full(vocabulary, len(ids), np.int32)
        columns[ids] = np.arange(len(ids))
        given = {"logits": logits, "ids": graph.weight(ids.astype(np.int64)), "columns": graph.weight(columns)}
        Call(node, given).write_for(graph, **outputs, all_logits=graph_io.LOGITS)

    def largest(self, logits: Value, width: int, count: int) -> tuple[Value, Value]:
        top, columns = super().largest(logits, width, count)
        call = Call(cuda_nodes.Summary(width=width, top=count), {"logits": logits})
        # The kernel writes the two sums whether or not they are read.
        own = call.write(self._graph, "top_logits", "top_ids", "sums", "logsumexp")
        self._graph.add_variant(PAGED, [top, columns], own[:2])
        return top, columns

    def keep_states(self, states: Sequence[Value]) -> None:
        super().keep_states(states)
        graph = self._graph
        states = states[len(self._plan.copied_widths) :]
        x = graph.op("Concat", *states, axis=2) if len(states) > 1 else states[0]
        given = {"states": x, "row_table": graph_io.ROW_TABLE, "pages": graph_io.PAGES}
        scale = 1 / SHRINK if self._type == "float16" else 1.0
        Call(cuda_nodes.Keep(scale=scale), given).write_for(graph, kept=graph_io.KEPT)

    def recall_states(self, result: Value, width: int, target_slots: Value = "") -> None:
        target = self._plan.target_states
        assert target
        dtype = target.dtype if target_slots else self._type
        stored = {"scale": SHRINK if dtype == "float16" else 1.0, "is_bfloat16": int(dtype == "bfloat16")}
        node = cuda_nodes.Recall(width=width, **stored)  # type: ignore[arg-type]
        pages = graph_io.TARGET_PAGES if target_slots else graph_io.PAGES
        Call(node, {"slots": target_slots, "row_table": graph_io.ROW_TABLE, "pages": pages}).write_for(
            self._graph, states=result
        )

    def attend_to_target(
        self, block: Attention, shape: Shape, first_line: int | None, anchors: Value, queries: Value, result: Value
    ) -> None:
        """Writes our attention to the target's pages in place of `result`, if it has pages of this graph's type.

        It ignores `queries`: it starts from their product, which must be the latest written, and normalizes them
        itself.
        """
        target = self._plan.target_states
        if first_line is not None and target and target.dtype == self._type:
            own = self._paged_attention.to_target(self._own.latest, block, shape, first_line, anchors)
            self._graph.add_variant(PAGED, [result], [self._graph.op("Cast", own, to=TensorProto.FLOAT)])

    def hide_first_slot(self) -> None:
        self._paged_attention.first_seen = 1

    def _add_norm(self, residual: Value, x: Value, output_norm: Norm | None, norm: Norm | None) -> Stream:
        stream = super()._add_norm(residual, x, output_norm, norm)
        call = Call(cuda_nodes.Norm(width=self._shape.width), {"x": x, "residual": residual})
        if output_norm:
            assert output_norm.bias is None
            call = call.given(output_weights=self._graph.floats(output_norm.weight, "float32"))
            call = call.changed(output_epsilon=output_norm.epsilon)
        self._own.add_sum(Sum(call, *stream, norm, None if output_norm else self._own.calls.get(x)))
        return stream

    def _reweigh_norm(self, normed: Value, weight: Array) -> None:
        super()._reweigh_norm(normed, weight)
        self._own.reweigh_norm(normed, weight)

    def _biased(self, x: Value, linear: Linear) -> Value:
        """Adds the layer's bias, and writes our `Product` beside the standard one.

        Every product passes through here, straight after its node is written.
        """
        standard = self._graph.nodes[-1]
        assert x in standard.output
        result = super()._biased(x, linear)
        self._own.add(standard, result, linear)
        return result

    def _gated(self, both: Value, block: Mlp) -> Value:
        x = super()._gated(both, block)
        self._own.add_scalable(self._own.calls[both].changed(ending=f"{block.activation}_gate"), "narrow", x)
        return x

    def _attend_to(self, x: Value, block: Attention, group: CacheGroup) -> Value:
        result = super()._attend_to(x, block, group)
        self._paged_attention.add(self._own.latest, block, group.shape, result)
        return result

    def _scored_rows(self, x: Value, width: int) -> Value:
        rows = super()._scored_rows(x, width)
        self._own.pick_rows(x, graph_io.LOGIT_ROWS, rows)
        return rows

    def _logits(self, x: Value, linear: Linear) -> Value:
        logits = super()._logits(x, linear)
        self._own.latest.changed(ending="wide").write_for(self._graph, wide=logits)
        return logits

    def _add_common(self, logits: Value, x: Value, common: Array) -> Value:
        graph = self._graph
        result = super()._add_common(logits, x, common)
        own = graph.op("Add", logits, graph.op("MatMul", x, graph.floats(common[:, None], "float32")))
        graph.add_variant(PAGED, [result], [own])
        return result
