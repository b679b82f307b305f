"""Running a graph a few layers at a time, so that checking a model takes no more memory than exporting it."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import onnx
from onnx import helper

from ...engines.bundle.manifest import Graph
from ...engines.ort.providers import open_session
from ..layers.basic import Array

_PIECE_BYTES = 32 << 20  # a piece ends with the layer that takes its weights beyond this size


class _Binding:
    """Stands in for onnxruntime's `IOBinding`, and records the arguments with which each tensor is bound."""

    def __init__(self) -> None:
        self.inputs: dict[str, tuple[Any, ...]] = {}
        self.outputs: dict[str, tuple[Any, ...]] = {}

    def bind_input(self, name: str, *place: Any) -> None:
        self.inputs[name] = place

    def bind_output(self, name: str, *place: Any) -> None:
        self.outputs[name] = place


class PiecewiseSession:
    """Stands in for an onnxruntime session on the CPU. Each run loads and runs the graph a few layers at a time."""

    def __init__(self, folder: Path, graph: Graph) -> None:
        self._graph = graph
        self._model = onnx.load(folder / graph.graph, load_external_data=False)
        self._scratch = folder / f"{graph.graph}.piece"  # beside the weights that it refers to
        self._weights = {tensor.name: tensor for tensor in self._model.graph.initializer}
        self._declared = {each.name: each for each in (*self._model.graph.input, *self._model.graph.output)}

    def io_binding(self) -> _Binding:
        return _Binding()

    def run_with_iobinding(self, bound: _Binding) -> None:
        pieces = list(self._pieces())
        reads = [{name for node in nodes for name in node.input} for nodes in pieces]
        buffers = dict(bound.inputs)
        passed: dict[str, Array] = {}  # from one piece to later ones
        for index, nodes in enumerate(pieces):
            read_later = set().union(*reads[index + 1 :])
            made = [name for node in nodes for name in node.output if name]
            kept = [name for name in made if name in read_later and name not in bound.outputs]
            results = {name: bound.outputs[name] for name in made if name in bound.outputs}
            given = {name: array for name, array in passed.items() if name in reads[index]}
            held = {name: place for name, place in buffers.items() if name in reads[index]}
            if kept or results:
                session = self._open(nodes, reads[index], given, held, kept, results, is_last=not read_later)
                passed |= zip(kept, _run(session, given, held, kept, results), strict=True)
                del session
            passed = {name: array for name, array in passed.items() if name in read_later}
            buffers |= results

    def _pieces(self) -> Iterator[list[onnx.NodeProto]]:
        """Yields the graph's nodes in pieces of whole layers. A node's name starts with the name of its layer."""
        piece: list[onnx.NodeProto] = []
        for _, nodes in groupby(self._model.graph.node, lambda node: node.name.partition("/")[0]):
            piece += nodes
            if self._bytes_of({name for node in piece for name in node.input}) > _PIECE_BYTES:
                yield piece
                piece = []
        yield piece

    def _bytes_of(self, names: set[str]) -> int:
        entries = (entry for name in names & self._weights.keys() for entry in self._weights[name].external_data)
        return sum(int(entry.value) for entry in entries if entry.key == "length")

    def _open(
        self,
        nodes: list[onnx.NodeProto],
        read: set[str],
        given: dict[str, Array],
        held: Iterable[str],
        kept: list[str],
        results: Iterable[str],
        is_last: bool,
    ) -> Any:
        inputs = [self._declared[name] for name in held] + [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), [None] * array.ndim)
            for name, array in given.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in kept] + [self._declared[name] for name in results]
        weights = [self._weights[name] for name in sorted(read & self._weights.keys())]
        piece = helper.make_graph(nodes, "piece", inputs, outputs, weights)
        model = helper.make_model(piece, opset_imports=self._model.opset_import, ir_version=self._model.ir_version)
        graph = self._graph
        try:
            self._scratch.write_bytes(model.SerializeToString())
            return open_session(
                self._scratch,
                "cpu",
                None,
                on_kernels=graph.is_on_kernels,
                prepacks=graph.quantizes_activations,
                keeps_memory=not is_last,
            )
        finally:
            self._scratch.unlink(missing_ok=True)


def _run(
    session: Any,
    given: dict[str, Array],
    held: dict[str, tuple[Any, ...]],
    kept: list[str],
    results: dict[str, tuple[Any, ...]],
) -> list[Array]:
    """Runs one piece, and returns copies of its `kept` outputs, which outlive the session's memory."""
    binding = session.io_binding()
    for name, array in given.items():
        binding.bind_cpu_input(name, array)
    for name, place in held.items():
        binding.bind_input(name, *place)
    for name in kept:
        binding.bind_output(name, "cpu")
    for name, place in results.items():
        binding.bind_output(name, *place)
    session.run_with_iobinding(binding)
    return [value.numpy().copy() for value in binding.get_outputs()[: len(kept)]]
