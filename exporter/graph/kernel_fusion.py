"""Folding the small operators around each `Product` into it, which leaves a Llama layer five nodes."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from onnx import NodeProto, helper

from .kernel_nodes import NORM_WEIGHTS, RESIDUAL, X
from .writer import Value

_GATES = {"QuickGelu": "silu", "Gelu": "gelu"}  # as the CPU's dialect writes them


def fuse(nodes: Sequence[NodeProto], outputs: Collection[Value]) -> list[NodeProto]:
    """Folds gates, norms and residual sums into `Product` nodes, in place, and returns the nodes that remain."""
    nodes = _without_identities(nodes, outputs)
    links = _Links(nodes, outputs)
    for node in nodes:
        if node.op_type == "Split":
            _fuse_gate(node, links)
        elif node.op_type in ("RMSNormalization", "SkipSimplifiedLayerNormalization"):
            _fuse_norm(node, links)
    return [node for node in nodes if node.op_type]


class _Links:
    def __init__(self, nodes: Sequence[NodeProto], outputs: Collection[Value]) -> None:
        self._writers = {name: node for node in nodes for name in node.output}
        self.readers: dict[Value, list[NodeProto]] = defaultdict(list, {name: [NodeProto()] for name in outputs})
        for node in nodes:
            for name in node.input:
                self.readers[name].append(node)

    def only_reader(self, name: Value) -> NodeProto:
        """Returns the one node that reads the tensor `name`, or an empty node if not exactly one does."""
        return self.readers[name][0] if len(self.readers[name]) == 1 else NodeProto()

    def product_of(self, name: Value) -> NodeProto | None:
        """Returns the `Product` node that writes the tensor `name`, if there is one and the tensor has one reader."""
        writer = self._writers.get(name)
        return writer if writer and writer.op_type == "Product" and len(self.readers[name]) == 1 else None


def _fuse_gate(split: NodeProto, links: _Links) -> None:
    product = links.product_of(split.input[0])
    if product is None or len(split.input) > 1 or len(split.output) != 2:
        return
    activation, multiplication = map(links.only_reader, split.output)
    if activation.op_type not in _GATES or multiplication.op_type != "Mul":
        return
    if links.only_reader(activation.output[0]) is multiplication:
        _set(product, gate=_GATES[activation.op_type])
        product.output[0] = multiplication.output[0]
        for node in (split, activation, multiplication):
            node.Clear()


def _fuse_norm(norm: NodeProto, links: _Links) -> None:
    products = links.readers[norm.output[0]]
    if not all(node.op_type == "Product" and node.input[X] == norm.output[0] for node in products):
        return
    *terms, weights = norm.input
    total = norm.output[-1] if len(terms) == 2 else terms[0]
    for product in products:
        product.input[X] = total
        product.input[NORM_WEIGHTS] = weights
        _set(product, epsilon=helper.get_node_attr_value(norm, "epsilon"))
    if len(terms) == 1:
        norm.Clear()
    # That product moves to the norm's place in the order, where the residual has been computed.
    elif earlier := links.product_of(terms[1]):
        earlier.input[RESIDUAL] = terms[0]
        earlier.output[0] = total
        norm.CopyFrom(earlier)
        earlier.Clear()
    else:
        norm.CopyFrom(helper.make_node("Add", terms, [total], norm.name))


def _without_identities(nodes: Iterable[NodeProto], outputs: Collection[Value]) -> list[NodeProto]:
    sources: dict[Value, Value] = {}
    kept = []
    for node in nodes:
        node.input[:] = [sources.get(name, name) for name in node.input]
        if node.op_type == "Identity" and node.output[0] not in outputs:
            sources[node.output[0]] = node.input[0]
        else:
            kept.append(node)
    return kept


def _set(node: NodeProto, **values: object) -> None:
    for attribute in node.attribute:
        if attribute.name in values:
            attribute.CopyFrom(helper.make_attribute(attribute.name, values[attribute.name]))
