"""Writing an ONNX graph node by node, with its weights streamed to a file beside it."""

import copy
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes  # noqa: F401  (teaches numpy the name bfloat16)
import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...engines.bundle.graph_io import Tensor
from ..errors import TooLargeError
from ..layers.basic import Array
from ..layers.lazy_matrix import Matrix

Value = str  # the name of a tensor in the graph; "" is an omitted optional input

_ALIGNMENT = 4096  # lets a runtime map each weight instead of copying it


class GraphWriter:
    def __init__(self, weights: BinaryIO, weights_name: str) -> None:
        self._weights = weights
        self._weights_name = weights_name
        self._nodes: list[onnx.NodeProto] = []
        self._elsewhere = 0  # counts nodes that were named but are not in `_nodes`, so that new names stay unique
        self._initializers: list[onnx.TensorProto] = []
        self._constants: dict[tuple[str, tuple[int, ...], bytes], Value] = {}
        self._constants_made = 0
        self.variants: dict[str, dict[Value, Value]] = {}  # by provider: each tensor of its own, and the usual one
        self.kept_weights = 0  # how many pre-quantized weights are stored as the checkpoint has them
        self.table: Matrix | None = None  # see `manifest.Table`
        self.scope = "input"  # prefixes the names of what is added next, for readable profiles

    @property
    def nodes(self) -> Sequence[onnx.NodeProto]:
        return self._nodes

    @property
    def initializers(self) -> Sequence[onnx.TensorProto]:
        return self._initializers

    def fork(self) -> "GraphWriter":
        """Returns a graph with the same weights and no nodes. Any of this graph's nodes may be added to it."""
        other = copy.copy(self)
        other._nodes = []
        other._elsewhere = len(self._nodes) + self._elsewhere
        other._initializers = list(self._initializers)
        other._constants = dict(self._constants)
        return other

    def add_variant(self, provider: str, usual: Sequence[Value], own: Sequence[Value]) -> None:
        """Records that on `provider`, the tensors `own` replace the `usual` ones. Call it before either is read."""
        self.variants.setdefault(provider, {}).update(zip(own, usual, strict=True))

    def variant(self, provider: str) -> "GraphWriter":
        """Returns the graph for `provider`, on the same weights. Call `prune` to drop what only the usual one needs."""
        names = self.variants[provider]
        replaced = set(names.values())
        other = self.fork()
        for node in self._nodes:
            if replaced.isdisjoint(node.output):
                renamed = copy.deepcopy(node)
                renamed.input[:] = [names.get(name, name) for name in node.input]
                renamed.output[:] = [names.get(name, name) for name in node.output]
                other._nodes.append(renamed)
        return other

    def prune(self, outputs: Iterable[Value]) -> None:
        """Drops the nodes and weights that `outputs` don't depend on."""
        needed = set(outputs)
        kept = []
        for node in reversed(self._nodes):
            if needed.intersection(filter(None, node.output)):
                needed.update(node.input)
                kept.append(node)
        self._elsewhere += len(self._nodes) - len(kept)
        self._nodes = kept[::-1]
        self._initializers = [tensor for tensor in self._initializers if tensor.name in needed]
        self._constants = {key: name for key, name in self._constants.items() if name in needed}

    def rewrite(self, change: Callable[[Sequence[onnx.NodeProto]], list[onnx.NodeProto]]) -> None:
        """Replace the nodes, once the last has been added. `change` is given copies."""
        self._nodes = change(copy.deepcopy(self._nodes))

    def op(self, kind: str, *inputs: Value, **attributes: Any) -> Value:
        """Add a node with one output. `kind` may carry a domain, as in `com.microsoft.QuickGelu`."""
        return self.node(kind, inputs, [None], **attributes)[0]

    def node(
        self, kind: str, inputs: Iterable[Value], outputs: Iterable[Value | None], **attributes: Any
    ) -> list[Value]:
        """Add a node. An output given as None gets a fresh name."""
        domain, _, op_type = kind.rpartition(".")
        name = f"{self.scope}/{op_type}_{len(self._nodes) + self._elsewhere}"
        named = [f"{name}:{index}" if output is None else output for index, output in enumerate(outputs)]
        self._nodes.append(helper.make_node(op_type, list(inputs), named, name, domain=domain, **attributes))
        return named

    def rename(self, x: Value, name: Value) -> Value:
        """Give `name` to `x`, in the node that makes it and in those that read it."""
        for node in self._nodes:
            for tensors in (node.input, node.output):
                if x in tensors:
                    tensors[:] = [name if each == x else each for each in tensors]
        for names in self.variants.values():
            names.update({own: name for own, usual in names.items() if usual == x})
        return name

    def include(self, nodes: Iterable[onnx.NodeProto], initializers: Iterable[onnx.TensorProto]) -> None:
        """Add part of another graph, whose names must differ from this one's."""
        self._nodes += nodes
        self._initializers += initializers

    def constant(self, value: Any, dtype: str = "int64") -> Value:
        """Adds a small tensor, which is stored once in the graph file however often it is asked for."""
        array = np.asarray(value, dtype)
        key = (dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = name = f"constant_{self._constants_made}"
            self._constants_made += 1
            self._initializers.append(numpy_helper.from_array(array, name))
        return self._constants[key]

    def size(self, x: Value, axis: int) -> Value:
        """The length of one axis of `x` in a pass, as a scalar."""
        return self.op("Gather", self.op("Shape", x), self.constant(axis))

    def weight(self, array: Array) -> Value:
        """Adds a tensor and writes it to the weights file at once, so that the caller can let go of it."""
        return self.streamed([array], onnx_type(array.dtype.name), array.shape)

    def int4_weight(self, packed: Array, shape: tuple[int, ...]) -> Value:
        return self.streamed([packed], onnx.TensorProto.INT4, shape)

    def floats(self, array: Array, dtype: str) -> Value:
        """Adds `array` as a weight, converted to the float type `dtype`."""
        return self.weight(self.converted(array, dtype))

    def converted(self, array: Array, dtype: str) -> Array:
        with np.errstate(over="ignore"):
            converted = array.astype(dtype, order="C", copy=False)
        if dtype == "float16" and np.isinf(converted).any():
            raise TooLargeError(f"a weight in {self.scope} is too large for float16, which ends at 65504")
        return converted

    def streamed(self, parts: Iterable[Array], data_type: int, shape: tuple[int, ...]) -> Value:
        """Adds a weight whose bytes are those of `parts`, one after another. Making them must add no other weight."""
        self._weights.write(bytes(-self._weights.tell() % _ALIGNMENT))
        offset = self._weights.tell()
        for part in parts:
            self._weights.write(np.ascontiguousarray(part).view(np.uint8).data)
        tensor = onnx.TensorProto(
            name=f"{self.scope}/weight_{len(self._initializers)}",
            data_type=data_type,
            dims=shape,
            data_location=onnx.TensorProto.EXTERNAL,
        )
        place = {"location": self._weights_name, "offset": offset, "length": self._weights.tell() - offset}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        self._initializers.append(tensor)
        return str(tensor.name)

    def save(self, path: Path, inputs: Iterable[Tensor], outputs: Iterable[Tensor], opsets: dict[str, int]) -> None:
        graph = helper.make_graph(self._nodes, path.stem, _declare(inputs), _declare(outputs), self._initializers)
        if any(node.op_type == "TensorScatter" for node in self._nodes):  # only then, as WebGPU has no `Pad` in it
            opsets = opsets | {"": max(opsets[""], 24)}
        imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
        oldest = helper.find_min_ir_version_for(imports, ignore_unknown=True)  # for the sake of old parsers
        model = helper.make_model(graph, opset_imports=imports, ir_version=oldest, producer_name="foredraft")
        path.write_bytes(model.SerializeToString())


def onnx_type(dtype: str) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _declare(tensors: Iterable[Tensor]) -> list[onnx.ValueInfoProto]:
    return [helper.make_tensor_value_info(t.name, onnx_type(t.dtype), t.shape) for t in tensors]
