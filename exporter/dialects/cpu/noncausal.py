"""The CPU's graph for a drafter whose attention is not causal, which `GroupQueryAttention` always is."""

from collections.abc import Callable
from typing import ClassVar

import msgspec

from ....engines.bundle import graph_io
from ....engines.bundle.geometry import Geometry
from ...graph.cache_groups import CacheGroup
from ...graph.dialect import Plan
from ...graph.kv_cache_ops import slots_of_pass
from ...graph.writer import GraphWriter, Value
from ...layers.attention import Attention
from ...layers.basic import Linear, Shape
from ...quantization.cpu_matmul import PRODUCTS
from ...quantization.cpu_matmul import Product as CpuProduct
from ...quantization.gpu_matmul import Product
from ..decomposed import DecomposedDialect
from .paged import HostPaged


def _on_cpu(product: CpuProduct) -> Product:
    def multiply(graph: GraphWriter, x: Value, linear: Linear, dtype: str) -> Value:
        """Runs `product` on `x` of any rank: the CPU's kernels take [B, T, width], and `lm_head` has [R, width]."""
        rows = product(graph, graph.op("Reshape", x, graph.constant([1, -1, linear.weight.shape[1]])), linear)
        shape = graph.op("Concat", graph.op("Shape", x, end=-1), graph.constant([-1]), axis=0)
        return graph.op("Reshape", rows, shape)

    return multiply


class CpuNoncausalDialect(DecomposedDialect):
    """Writes a non-causal head for the CPU: attention in elementary operators, around the CPU's own products."""

    opsets: ClassVar = {"": 21, "com.microsoft": 1}
    _products: ClassVar = {precision: _on_cpu(products.layers) for precision, products in PRODUCTS.items()}
    _types: ClassVar = dict.fromkeys(PRODUCTS, "float32")

    @classmethod
    def plan_geometry(cls, shape: Shape, plan: Plan) -> Geometry:
        """Returns the graph's geometry, without the log-sum-exp, since whole rows of logits are at hand on the CPU."""
        return msgspec.structs.replace(super().plan_geometry(shape, plan), returns_logsumexp=False)

    @property
    def paged(self) -> HostPaged:
        return self._paged

    def _attend_to(self, x: Value, block: Attention, group: CacheGroup) -> Value:
        graph = self._graph
        shape = group.shape
        result = super()._attend_to(x, block, group)
        x, block = self._latest_projected
        heads = self._split(
            graph.op("Reshape", x, graph.constant([0, 0, -1, shape.head_size])),
            shape.heads,
            shape.kv_heads,
            shape.kv_heads,
            axis=2,
        )
        heads[: len(block.norms)] = map(self.norm, heads, block.norms)
        x = graph.op("Reshape", graph.op("Concat", *heads, axis=2), graph.constant([0, 0, -1]))
        self._paged.attend(x, block, shape, shape.head_size, result)
        return result

    def _projected(
        self, x: Value, block: Attention, shape: Shape, project: Callable[[Value, Linear], Value]
    ) -> tuple[Value, Attention]:
        self._latest_projected = super()._projected(x, block, shape, project)
        return self._latest_projected

    def _prepare(self) -> None:
        self._paged = HostPaged(self._graph, self._shape, self._plan, self.geometry)
        self.context = self._paged.context
        self._span = self._graph.op("Shape", graph_io.MASK, start=3)  # [1]
        self._slots = slots_of_pass(self._graph, self.geometry)

    def _extend_cache(self, past: str, present: str, new: Value, group: CacheGroup) -> Value:
        graph = self._graph
        graph.node("ScatterElements", [past, self._slots, new], [present], axis=2)
        # Only the first S slots: attention over the rest would cost the whole capacity.
        return graph.op("Slice", present, graph.constant([0]), self._span, graph.constant([2]))
