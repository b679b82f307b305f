"""Products and norms on our operators, with what is folded into them."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, helper

from ....engines.bundle import cuda_nodes
from ....engines.bundle.manifest import PAGED
from ...graph.writer import GraphWriter, Value
from ...layers.basic import Linear, Norm
from .nodes import Call

INPUTS_MULTIPLE = 8  # a kernel reads 16 bytes of x at a time


class HalfNormed(NamedTuple):
    """The input of a product that completes an RMSNorm: see `cuda_nodes.Product`."""

    inputs: dict[str, Value]
    epsilon: float
    scale: float


@dataclass
class Sum:
    """A residual sum and the norm after it: total = residual + a block's output, and normed = norm(total).

    `total` and `normed` are tensors of the standard graph.
    """

    call: Call  # a `Norm` that computes the total
    total: Value
    normed: Value
    norm: Norm | None
    product: Call | None  # which computes the block's output, if it can take the sum too


class Products:
    """Writes our `Product` and `Norm` nodes beside the standard graph's, and tracks which tensors they compute."""

    def __init__(self, graph: GraphWriter, largest_norm_weight: float) -> None:
        """`largest_norm_weight` bounds the weights of a norm that is folded into a product.

        They multiply the residual stream before it is normalized, so they are scaled to at most that.
        """
        self.calls: dict[Value, Call] = {}  # each `Product`, by the standard tensor that it replaces
        self._graph = graph
        self._largest_norm_weight = largest_norm_weight
        # By standard tensor: the call and its output, where that can take `output_scales`.
        self._scalable: dict[Value, tuple[Call, str]] = {}
        self._half_normed: dict[Value, HalfNormed] = {}
        self._sum: Sum | None = None  # the latest, while the weights of its norm may yet change

    @property
    def latest(self) -> Call:
        return next(reversed(self.calls.values()))

    def add(self, standard: NodeProto, result: Value, linear: Linear) -> None:
        """Writes our `Product` for a standard `MatMul` or `MatMulNBits`.

        `result` is the standard output after its bias.
        """
        self.write_sum()
        graph = self._graph
        outputs, inputs = linear.weight.shape
        x, *weights = standard.input
        stored = {"stored_inputs": inputs}
        if standard.op_type == "MatMulNBits":
            names = {"stored_inputs": "K", "bits": "bits", "block": "block_size"}
            stored = {ours: helper.get_node_attr_value(standard, theirs) for ours, theirs in names.items()}
            maker = self._maker_of(x)
            if maker and maker.op_type == "Pad":
                x = maker.input[0]
            else:
                inputs = stored["stored_inputs"]
        if spare := -inputs % INPUTS_MULTIPLE:
            x = graph.op("Pad", x, graph.constant([0, spare]), "", graph.constant([-1]))
        self._fold_scales(x)

        node = cuda_nodes.Product(input_width=inputs + spare, output_width=outputs, **stored)
        call = Call(node, {"x": x} | dict(zip(node.HOST_INPUTS, weights, strict=False)))
        if normed := self._half_normed.get(x):
            call = call.given(**normed.inputs).changed(is_normed=1, epsilon=normed.epsilon, norm_scale=normed.scale)
        self.calls[result] = call = self.with_bias(call, linear)
        call.write_for(graph, narrow=result)

    def with_bias(self, call: Call, linear: Linear) -> Call:
        if linear.bias is None:
            return call
        return call.given(bias=self._graph.floats(linear.bias, "float32")).changed(has_bias=1)

    def add_scalable(self, call: Call, output: str, result: Value) -> None:
        """Writes `call`, whose `output` replaces `result`, and remembers that the node can also scale that output.

        The factors with which int4 balances the next product can then be folded into it.
        """
        self._scalable[result] = call, output
        call.write_for(self._graph, **{output: result})

    def pick_rows(self, x: Value, picked: Value, result: Value) -> None:
        """Records that `result` is the rows `picked` of `x`, so that a product of it can still complete `x`'s norm."""
        self.write_sum()
        if normed := self._half_normed.get(x):
            self._half_normed[result] = normed._replace(inputs=normed.inputs | {"picked": picked})

    def add_sum(self, step: Sum) -> None:
        self.write_sum()
        self._sum = step

    def reweigh_norm(self, normed: Value, weight: np.ndarray) -> None:
        if self._sum and self._sum.norm and self._sum.normed == normed:
            self._sum.norm = replace(self._sum.norm, weight=weight)

    def write_sum(self) -> None:
        """Writes the pending `Sum`, if any, folded into its product where possible. Call it before the graph ends."""
        step, self._sum = self._sum, None
        if step is None:
            return
        graph = self._graph
        norm = step.norm
        if norm is None or norm.bias is not None:  # a LayerNorm stays onnxruntime's
            step.call.write_for(graph, total=step.total)
            return
        weight = norm.weight.astype(np.float32)
        normalizing = step.call.given(weights=graph.floats(weight, "float32")).changed(epsilon=norm.epsilon)
        if step.product is None or len(weight) % INPUTS_MULTIPLE:
            normalizing.write_for(graph, total=step.total, normed=step.normed)
            return
        scale = 2.0 ** math.ceil(math.log2(max(float(np.abs(weight).max()), 1e-20) / self._largest_norm_weight))
        given = {"residual": step.call.inputs["residual"], "norm_weights": graph.floats(weight / scale, "float32")}
        total, weighted, squares = (
            step.product.given(**given).changed(ending="residual").write(graph, "wide", "narrow", "squares")
        )
        graph.add_variant(PAGED, [step.total], [total])
        self._half_normed[step.normed] = HalfNormed({"x": weighted, "x_squares": squares}, norm.epsilon, scale)
        # For readers that are no products. Mostly there are none, and it is pruned.
        alone = Call(normalizing.node, {"x": step.total, "weights": normalizing.inputs["weights"]})
        alone.changed(is_wide=1).write_for(graph, normed=step.normed)

    def _fold_scales(self, x: Value) -> None:
        maker = self._maker_of(x)
        if maker and maker.op_type == "Mul" and maker.input[0] in self._scalable and self._is_weight(maker.input[1]):
            call, output = self._scalable[maker.input[0]]
            call.given(output_scales=maker.input[1]).write_for(self._graph, **{output: x})

    def _maker_of(self, x: Value) -> NodeProto | None:
        return next((node for node in reversed(self._graph.nodes) if x in node.output), None)

    def _is_weight(self, name: Value) -> bool:
        return any(tensor.name == name for tensor in reversed(self._graph.initializers))
