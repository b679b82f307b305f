"""Writing Foredraft's CUDA operators beside the standard nodes that they replace, and making a graph of them."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from onnx import NodeProto, TensorProto, helper

from ....engines.bundle import cuda_nodes, graph_io
from ....engines.bundle.geometry import Geometry
from ....engines.bundle.manifest import PAGED
from ...graph.kernel_nodes import DOMAIN
from ...graph.paged_variant import finished
from ...graph.writer import GraphWriter, Value

# onnxruntime's operators that give a row the same bits in any pass: they move data, or work on each element or row.
_EXACT = {
    *("Cast", "Concat", "Expand", "Gather", "Identity", "Pad", "Reshape", "Shape", "Slice", "Split", "Squeeze"),
    *("Transpose", "Unsqueeze", "Add", "Div", "Greater", "Less", "Max", "Min", "Mul", "Sub", "Where"),
    *("Gelu", "QuickGelu", "Sigmoid", "Tanh", "LayerNormalization", "RMSNormalization"),
}


@dataclass(frozen=True)
class Call:
    """A node of our CUDA operators that is yet to be written, so that what follows it can still be folded into it."""

    node: cuda_nodes.Node
    inputs: Mapping[str, Value] = field(default_factory=dict)

    def given(self, **inputs: Value) -> "Call":
        return Call(self.node, {**self.inputs, **inputs})

    def changed(self, **attributes: Any) -> "Call":
        return Call(replace(self.node, **attributes), self.inputs)

    def write(self, graph: GraphWriter, *outputs: str) -> list[Value]:
        """Adds the node to `graph`, and returns the tensors of the named `outputs`."""
        node = self.node
        names = node.INPUTS + node.HOST_INPUTS
        assert self.inputs.keys() <= set(names)
        inputs = [self.inputs.get(name, "") for name in names]
        wanted = [None if name in (*outputs, node.SCRATCH) else "" for name in node.OUTPUTS]
        made = graph.node(f"{DOMAIN}.{type(node).__name__}", inputs, wanted, **asdict(node))
        return [made[list(node.OUTPUTS).index(name)] for name in outputs]

    def write_for(self, graph: GraphWriter, **usual: Value) -> None:
        """Adds the node, with each keyword's output replacing that standard tensor in the paged variant."""
        graph.add_variant(PAGED, list(usual.values()), self.write(graph, *usual))


def paged_graph(whole: GraphWriter, geometry: Geometry) -> GraphWriter | None:
    """Returns the paged variant of `whole`, or None if some node still needs the standard mask or KV cache."""
    graph = whole.variant(PAGED)
    constants = {tensor.name: tensor for tensor in graph.initializers}
    graph.rewrite(lambda nodes: [_translated(node, constants) for node in nodes])
    return finished(graph, geometry)


def inexact_operators(graph: GraphWriter) -> tuple[str, ...]:
    return tuple(sorted({node.op_type for node in graph.nodes if node.domain != DOMAIN} - _EXACT))


def _translated(node: NodeProto, constants: Mapping[Value, TensorProto]) -> NodeProto:
    """Returns the paged variant's form of a node, which is usually the node itself.

    Two kinds are written without the dialect, and so are translated here: a float32 product, and the mask's number of
    rows.
    """
    if node.op_type == "MatMul" and (matrix := constants.get(node.input[1])) and matrix.data_type == TensorProto.FLOAT:
        return helper.make_node(cuda_nodes.ExactProduct.__name__, node.input, node.output, node.name, domain=DOMAIN)
    axes = {attribute.name: attribute.i for attribute in node.attribute}
    if node.op_type == "Shape" and node.input[0] == graph_io.MASK and axes == {"start": 2, "end": 3}:
        return helper.make_node("Shape", [graph_io.TOKENS], node.output, node.name, start=1, end=2)
    return node
