"""The CPU's graph for a drafter whose attention is not causal, which `GroupQueryAttention` always is."""

from typing import ClassVar

from .cpu_linear import DRAFT_KERNELS
from .cpu_linear import Product as CpuProduct
from .gpu_linear import Product
from .graph import GraphWriter, Value
from .layers import Linear
from .ort_gpu_dialect import OrtGpuDialect


def _on_cpu(product: CpuProduct) -> Product:
    def multiply(graph: GraphWriter, x: Value, linear: Linear, dtype: str) -> Value:
        """The CPU's kernels take [B, T, width], and the output head has [R, width]."""
        rows = product(graph, graph.op("Reshape", x, graph.constant([1, -1, linear.weight.shape[1]])), linear)
        shape = graph.op("Concat", graph.op("Shape", x, end=-1), graph.constant([-1]), axis=0)
        return graph.op("Reshape", rows, shape)

    return multiply


class CpuBlockDialect(OrtGpuDialect):
    """Attention in elementary operators, around the CPU's own matrix products."""

    _products: ClassVar = {precision: _on_cpu(kernels.layers) for precision, kernels in DRAFT_KERNELS.items()}
    _types: ClassVar = dict.fromkeys(DRAFT_KERNELS, "float32")
