"""A mixture of experts on our operators: the dense layers' product, on rows that are sorted by expert."""

from ....engines.bundle import cuda_nodes, graph_io
from ...graph.writer import Value
from ...quantization import stacked
from ..gpu_experts import ExpertWeights, OrtExperts
from .nodes import Call
from .products import INPUTS_MULTIPLE

_MOST_CHOSEN = 32  # a warp's lanes


class CudaExperts(OrtExperts):
    def _add_variants(self, x: Value, logits: Value, weights: ExpertWeights, result: Value) -> None:
        super()._add_variants(x, logits, weights, result)
        graph = self._graph
        block = self._block
        if block.width % INPUTS_MULTIPLE or block.inner % INPUTS_MULTIPLE or block.chosen > _MOST_CHOSEN:
            return
        route = cuda_nodes.Route(experts=block.count, chosen=block.chosen, renormalizes=int(block.renormalizes))
        routing = Call(route, {"logits": logits, "row_table": graph_io.ROW_TABLE})
        shares, jobs = routing.write(graph, "shares", "jobs")

        def product(x: Value, stack: stacked.Stack, inputs: int, outputs: int) -> Call:
            stored = {"stored_inputs": stack.inputs, "bits": stack.bits or 16, "block": stacked.ORT_BLOCK}
            node = cuda_nodes.Product(input_width=inputs, output_width=outputs, experts=block.count, **stored)  # type: ignore[arg-type]
            return Call(node, {"x": x, "jobs": jobs, "values": stack.values, "scales": stack.scales})

        first = product(x, weights.first, block.width, 2 * block.inner)
        (hidden,) = first.changed(ending=f"{block.activation}_gate", repeats=block.chosen).write(graph, "narrow")
        (results,) = (
            product(hidden, weights.second, block.inner, block.width).changed(ending="wide").write(graph, "wide")
        )
        mix = cuda_nodes.Norm(width=block.width, is_wide=1, chosen=block.chosen)
        Call(mix, {"x": results, "shares": shares}).write_for(graph, normed=result)
