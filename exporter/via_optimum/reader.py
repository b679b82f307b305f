"""Reading a decoder that Optimum exported with past key values, and copying it into a graph of ours."""

import math
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, numpy_helper

from ...engines.bundle.geometry import FloatType
from ...errors import ForedraftError
from ..graph.writer import GraphWriter, Value

TOKENS = "input_ids"
MASK = "attention_mask"
POSITIONS = "position_ids"
LOGITS = "logits"
AGAIN = (
    "Export the checkpoint with `foredraft export --via optimum`, or with `optimum-cli export onnx --task "
    "text-generation-with-past`."
)

_PREFIX = "optimum/"
_PAST = re.compile(r"past_key_values\.\d+\.(key|value)")
_FLOATS: dict[int, FloatType] = {TensorProto.FLOAT: "float32", TensorProto.FLOAT16: "float16"}
_QUANTIZED = re.compile("Quantize|Integer|QLinear|NBits|Bnb4|QGemm", re.IGNORECASE)
_OLDEST_OPSET = 13  # of the operators that are put around it
_LARGE = 256  # elements. Smaller tensors may be shapes, which a runtime reads from the graph file only


def find_graph(folder: Path) -> Path | None:
    """Optimum's usual file, or else whichever there is, so that it is refused for a reason."""
    paths = [*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")]
    return min(paths, key=lambda path: (path.name != "model.onnx", len(path.name), path), default=None)


class ForeignGraph:
    """Raises ForedraftError, with a clause that follows the model's name, unless the graph is of the usual kind."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._model = model = onnx.load(path, load_external_data=False)
        except (DecodeError, OSError) as error:
            raise ForedraftError(f"{path} is not a readable ONNX graph ({error}). {AGAIN}") from None
        stored = {tensor.name for tensor in model.graph.initializer}
        inputs = {value.name: value for value in model.graph.input if value.name not in stored}
        self.opsets = {opset.domain: opset.version for opset in model.opset_import}
        self.parameters = 0  # once it is copied

        layers = sum(_PAST.fullmatch(name) is not None for name in inputs) // 2
        self.pasts = [f"past_key_values.{layer}.{part}" for layer in range(layers) for part in ("key", "value")]
        self.presents = [name.replace("past_key_values", "present") for name in self.pasts]
        outputs = {value.name: value for value in model.graph.output}
        if not layers:
            raise self._refusal("has no past key values")
        if unknown := inputs.keys() - {TOKENS, MASK, POSITIONS, *self.pasts}:
            raise self._refusal(f"has an input that Foredraft can't supply, {min(unknown)}")
        if lacking := {TOKENS, *self.pasts, LOGITS, *self.presents} - inputs.keys() - outputs.keys():
            raise self._refusal(f"has no tensor {min(lacking)}")
        if self.opsets.get("", 0) < _OLDEST_OPSET:
            raise self._refusal(f"has opset {self.opsets.get('')}, and {_OLDEST_OPSET} or later is needed")
        for graph in _graphs(model.graph):
            if node := next((node for node in graph.node if _QUANTIZED.search(node.op_type)), None):
                raise self._refusal(f"is pre-quantized ({node.op_type}), so drafts could change its output")

        shapes = {_sizes(inputs[name]) for name in self.pasts}
        types = {inputs[name].type.tensor_type.elem_type for name in self.pasts}
        match [*shapes], [*types]:
            case [(_, int(heads), None, int(head_size))], [number] if number in _FLOATS:
                self.kv_heads = heads
                self.head_size = head_size
                self.float_type = _FLOATS[number]
            case _:
                found = " and ".join(sorted(map(str, shapes))), " and ".join(map(TensorProto.DataType.Name, types))
                raise ForedraftError(
                    f"its caches are {found[0]} of {found[1]}, and all must have one shape [batch, heads, length, "
                    "head size], of FLOAT or FLOAT16. Choose another model."
                )
        self.vocabulary = (_sizes(outputs[LOGITS]) or [None])[-1]

    def copy_into(self, writer: GraphWriter, given: dict[str, Value]) -> dict[str, Value]:
        """`given` are its inputs. Returns its outputs. This can be done once."""
        top = self._model.graph
        names = {"": "", **given}
        nodes = []
        initializers = []

        def stream(name: str, tensor: TensorProto) -> bool:
            self._load(tensor)
            if tensor.data_type in _FLOATS and name in stored:
                self.parameters += math.prod(tensor.dims)
            if large := math.prod(tensor.dims) > _LARGE:
                names[name] = writer.weight(numpy_helper.to_array(tensor))
            return large

        stored = {tensor.name for tensor in top.initializer}
        for tensor in top.initializer:
            if not stream(tensor.name, copy := _copy(tensor)):
                copy.name = _PREFIX + copy.name
                initializers.append(copy)
        for node in top.node:
            is_tensor = node.op_type == "Constant" and node.attribute[0].name == "value"
            if not (is_tensor and stream(node.output[0], _copy(node.attribute[0].t))):
                self._rename(node, names)
                nodes.append(node)
        writer.include(nodes, initializers)
        return {value.name: _PREFIX + value.name for value in top.output}

    def _rename(self, node: onnx.NodeProto, names: dict[str, Value]) -> None:
        """And bring its remaining tensors into the graph file."""
        node.name = node.name and _PREFIX + node.name
        for listed in (node.input, node.output):
            listed[:] = [names.get(name, _PREFIX + name) for name in listed]
        for attribute in node.attribute:
            self._load(attribute.t)
            graph = attribute.g
            for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
                value.name = names.get(value.name, _PREFIX + value.name)
            for tensor in graph.initializer:
                self._load(tensor)
            for inner in graph.node:
                self._rename(inner, names)

    def _load(self, tensor: TensorProto) -> None:
        """onnx's own loader refuses links, of which the Hub's cache is made."""
        if tensor.data_location != TensorProto.EXTERNAL:
            return
        place = {entry.key: entry.value for entry in tensor.external_data}
        spelled = PureWindowsPath(location := place.get("location", ""))
        if spelled.anchor or ".." in spelled.parts:
            raise self._refusal(f"keeps weights outside its folder, in {location}")
        path = self._path.parent / location
        length = math.prod(tensor.dims) * _item_bytes(tensor)
        try:
            with path.open("rb") as file:
                file.seek(int(place.get("offset", 0)))
                data = file.read(length)
        except (OSError, ValueError) as error:
            raise ForedraftError(f"the weights of {self._path.name} can't be read ({error}). {AGAIN}") from None
        if len(data) != length:
            raise ForedraftError(f"{path} is truncated. {AGAIN}")
        tensor.raw_data = data
        tensor.data_location = TensorProto.DEFAULT
        del tensor.external_data[:]

    def _refusal(self, reason: str) -> ForedraftError:
        return ForedraftError(f"{self._path.name} {reason}. {AGAIN}")


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _sizes(value: onnx.ValueInfoProto) -> tuple[int | None, ...]:
    return tuple(size.dim_value or None for size in value.type.tensor_type.shape.dim)


def _item_bytes(tensor: TensorProto) -> int:
    return int(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize)


def _copy(tensor: TensorProto) -> TensorProto:
    """What is loaded into a copy is freed with it, and not kept by the model's arena."""
    copy = TensorProto()
    copy.CopyFrom(tensor)
    return copy
