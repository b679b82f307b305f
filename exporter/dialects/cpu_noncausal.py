"""The CPU's graph for a drafter whose attention is not causal, which `GroupQueryAttention` always is."""

from typing import ClassVar

import msgspec

from ...engines.bundle import graph_io
from ...engines.bundle.geometry import Geometry
from ..graph.cache_groups import CacheGroup
from ..graph.dialect import Plan
from ..graph.kv_cache_ops import slots_of_pass
from ..graph.writer import GraphWriter, Value
from ..layers.basic import Linear, Shape
from ..quantization.cpu_matmul import PRODUCTS
from ..quantization.cpu_matmul import Product as CpuProduct
from ..quantization.gpu_matmul import Product
from .decomposed import DecomposedDialect


def _on_cpu(product: CpuProduct) -> Product:
    def multiply(graph: GraphWriter, x: Value, linear: Linear, dtype: str) -> Value:
        """The CPU's kernels take [B, T, width], and the output head has [R, width]."""
        rows = product(graph, graph.op("Reshape", x, graph.constant([1, -1, linear.weight.shape[1]])), linear)
        shape = graph.op("Concat", graph.op("Shape", x, end=-1), graph.constant([-1]), axis=0)
        return graph.op("Reshape", rows, shape)

    return multiply


class CpuNoncausalDialect(DecomposedDialect):
    """Attention in elementary operators, around the CPU's own matrix products."""

    opsets: ClassVar = {"": 21, "com.microsoft": 1}
    _products: ClassVar = {precision: _on_cpu(products.layers) for precision, products in PRODUCTS.items()}
    _types: ClassVar = dict.fromkeys(PRODUCTS, "float32")

    @classmethod
    def plan_geometry(cls, shape: Shape, plan: Plan) -> Geometry:
        """Without the log-sum-exp, since whole rows of logits are at hand on the CPU."""
        return msgspec.structs.replace(super().plan_geometry(shape, plan), returns_logsumexp=False)

    def _prepare(self) -> None:
        self._span = self._graph.op("Shape", graph_io.MASK, start=3)  # [1]
        self._slots = slots_of_pass(self._graph, self.geometry)

    def _extend_cache(self, past: str, present: str, new: Value, group: CacheGroup) -> Value:
        graph = self._graph
        graph.node("ScatterElements", [past, self._slots, new], [present], axis=2)
        # Only the first S slots: attention over the rest would cost the whole capacity.
        return graph.op("Slice", present, graph.constant([0]), self._span, graph.constant([2]))
