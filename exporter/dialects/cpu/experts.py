"""A mixture of experts on the CPU. Rows are sorted by expert, and each expert multiplies its own.

A product of no rows reads no weights, so a pass reads only the experts that it routes to. The kernels are those of the
dense layers, so a token's bits don't depend on the others in its pass, as they would with onnxruntime's `QMoE`.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...graph.dialect import Plan
from ...graph.kernel_nodes import bypass
from ...graph.writer import GraphWriter, Value
from ...layers.basic import Array, Linear
from ...layers.experts import Experts
from ...quantization import kept_matmul
from ...quantization.cpu_matmul import Product
from ...quantization.exact_matmul import exact_product
from ..routing import route


class CpuExperts:
    """Writes one block of experts for the CPU. In its methods, a pair is a token and one of its chosen experts."""

    def __init__(self, graph: GraphWriter, block: Experts, product: Product, plan: Plan) -> None:
        self._graph = graph
        self._block = block
        self._product = product
        self._precision = plan.precision
        grid = kept_matmul.grid_for_cpu(block.down(0), plan.precision)
        self._pairs_rows = not plan.is_draft and (grid is not None or product.needs_pairs)  # for each expert
        self._always_standard = grid is not None and not kept_matmul.has_kernel(grid)

    def write(self, x: Value, activate: Callable[[Value], Value]) -> Value:
        """Applies the experts to `x` [B, T, width], and returns a tensor of the same shape."""
        graph = self._graph
        op = graph.op
        block = self._block
        rows = op("Reshape", x, graph.constant([1, -1, block.width]))
        shares, experts = route(graph, op("Flatten", exact_product(graph, rows, block.router), axis=2), block)
        pairs, self._counts, places = self._sort(op("Reshape", experts, graph.constant([-1])))

        if block.input_scales is not None:
            rows = op("Mul", rows, graph.weight(block.input_scales))
        tokens = op("Div", pairs, graph.constant(block.chosen))
        both = self._by_expert(op("Gather", rows, tokens, axis=1), block.gate_and_up, block.router.input_power)
        gate, up = graph.node("Split", [both], [None, None], axis=-1, num_outputs=2)
        results = self._by_expert(op("Mul", activate(gate), up), block.down, None)

        # Added one after another: `ReduceSum` chooses its order by the number of rows.
        results = op("Gather", results, op("Transpose", op("Reshape", places, op("Shape", experts))), axis=1)
        results = op("Mul", results, op("Unsqueeze", op("Transpose", shares), graph.constant([2])))
        terms = graph.node("Split", [results, graph.constant([1] * block.chosen)], [None] * block.chosen, axis=1)
        return op("Reshape", op("Sum", *terms), op("Shape", x))

    def _sort(self, experts: Value) -> tuple[Value, Value, Value]:
        """Sorts the pairs by their `experts`. Returns their order, each expert's count, and each pair's new index."""
        graph = self._graph
        op = graph.op
        number = op("Shape", experts)
        ones = op("Expand", graph.constant(1), number)
        counts = op("ScatterElements", graph.constant(np.zeros(self._block.count)), experts, ones, reduction="add")
        if self._pairs_rows:
            odd = op("Mod", counts, graph.constant(2))
            extra = op("Reshape", op("NonZero", odd), graph.constant([-1]))
            paired = op("Concat", experts, extra, axis=0), op("Add", counts, odd)
            if not self._always_standard:
                bypass(graph, paired[0], experts)
                bypass(graph, paired[1], counts)
            experts, counts = paired

        def ascending(values: Value, count: Value) -> Value:
            return graph.node("TopK", [values, count], [None, None], largest=0)[1]

        order = ascending(experts, op("Shape", experts))
        return op("Min", order, op("Sub", number, graph.constant(1))), counts, ascending(order, number)

    def _by_expert(self, x: Value, read: Callable[[int], Linear], input_power: Array | None) -> Value:
        """Multiplies each of the sorted rows [1, pairs, inputs] by its expert's matrix, giving [1, pairs, outputs]."""
        graph = self._graph
        count = self._block.count
        first = replace(read(0), input_power=input_power)
        keeps = kept_matmul.grid_for_cpu(first, self._precision) is not None
        x, multiply, scales = (x, self._kept, None) if keeps else self._product.prepare(graph, x, first)
        parts = graph.node("Split", [x, self._counts], [None] * count, axis=1)
        products = [multiply(part, read(expert) if expert else first) for expert, part in enumerate(parts)]
        x = graph.op("Concat", *products, axis=1)
        return bypass(graph, graph.op("Mul", x, scales), x) if scales else x

    def _kept(self, x: Value, linear: Linear) -> Value:
        """Multiplies by an expert's pre-quantized integers, or in floats if the checkpoint left it unquantized."""
        grid = kept_matmul.grid_for_cpu(linear, self._precision)
        return kept_matmul.on_cpu(self._graph, x, grid) if grid else exact_product(self._graph, x, linear)
