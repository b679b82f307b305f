"""Writing one model's files into a bundle, whether a family writes its graph or Optimum traces it."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import msgspec
import numpy as np

from ..engines.bundle import auxiliary_io, graph_io
from ..engines.bundle.geometry import Geometry
from ..engines.bundle.manifest import KERNELS, PAGED, Activations, Graph, Table
from ..engines.bundle.paging import Paging
from ..engines.bundle.reference import Reference
from ..engines.progress import Announce
from ..engines.registry import find_backend
from ..engines.trt.forms import READ_ONLY, read_only
from ..errors import ForedraftError
from .checkpoint.reader import Checkpoint
from .checkpoint.tokenizer_files import TextFiles
from .dialects.cuda.nodes import inexact_operators, paged_graph
from .errors import PrecisionError, TooLargeError
from .graph import kernel_fusion, kernel_nodes
from .graph.dialect import Dialect, Plan
from .graph.kv_cache_ops import build_gatherer, build_mover, build_state_copier
from .graph.paged_variant import finished
from .graph.writer import GraphWriter
from .layers.lazy_matrix import Matrix
from .settings import ExportSettings

Report = Callable[[float], None]

_SMALL_OPSETS = {"": 21}  # of the graphs that have no weights
_TABLE_ELEMENTS_AT_ONCE = 1 << 23


@dataclass(frozen=True)
class Written:
    """What a manifest must know of a graph that was given to a `GraphWriter`."""

    geometry: Geometry
    opsets: dict[str, int]
    activations: Activations
    parameters: int
    reference: Reference | None = None
    paging: Paging | None = None  # if there is to be a paged variant

    @classmethod
    def by(cls, dialect: Dialect, parameters: int, reference: Reference | None = None) -> "Written":
        paging = dialect.paged.paging if dialect.paged else None
        return cls(dialect.geometry, dialect.opsets, dialect.activations, parameters, reference, paging)


class Model(Protocol):
    """A target or a draft to export: a native model, a graph from Optimum, or a head."""

    @property
    def checkpoint(self) -> Checkpoint: ...

    @property
    def max_positions(self) -> int: ...

    def plan(self, settings: ExportSettings, role: str, context: int, text: TextFiles) -> Plan:
        """Returns the plan of the model's graph in this `role`.

        Raises ForedraftError if `settings` ask for a backend or a precision that the model can't have.
        """

    def fetch(self) -> None:
        """Download its weights, if it has any to download."""

    def write(self, files: "GraphFiles", plan: Plan, text: TextFiles, report: Report) -> Graph: ...


@dataclass(frozen=True)
class GraphFiles:
    """The files of one role in a bundle that is being written."""

    folder: Path
    role: str
    backend: str
    announce: Announce

    def write(self, checkpoint: Checkpoint, precision: str, build: Callable[[GraphWriter], Written]) -> Graph:
        try:
            return self._write(checkpoint, precision, build)
        except TooLargeError as error:
            if self.role == "target":
                raise PrecisionError(checkpoint.source, precision, str(error), overflowed=True) from None
            raise ForedraftError(f"In {checkpoint.source}, {error}. Use `--draft-precision bf16`, or `fp32`.") from None

    def _write(self, checkpoint: Checkpoint, precision: str, build: Callable[[GraphWriter], Written]) -> Graph:
        graph_name = f"{self.role}.onnx"
        weights_name = f"{self.role}.weights"
        with (self.folder / weights_name).open("wb") as weights:
            writer = GraphWriter(weights, weights_name)
            written = build(writer)
        geometry = written.geometry
        inputs = graph_io.inputs(geometry)
        outputs = graph_io.outputs(geometry)
        auxiliaries = self._write_auxiliaries(writer, written)
        paging = written.paging
        if paging and paging.on_host and precision == "fp32" and not geometry.target_states:
            paging = None  # its KV cache is to be float32 too. A head's pages follow its target's
        if paging := paging and self._write_paged(writer, written, paging):
            auxiliaries[_variant_name(paging)] = self._paged_file(paging)
        needs_mover = find_backend(self.backend).needs_mover
        if needs_mover and geometry.sliding:
            auxiliaries[auxiliary_io.SLIDING_MOVER] = self._write_mover(geometry.sliding_geometry)
        if (
            writer.variants
            or geometry.state_tensors
            or geometry.target_states
            or geometry.sliding
            or geometry.capturable
            or geometry.tree_mask
        ):
            writer.prune(tensor.name for tensor in outputs)
        writer.save(self.folder / graph_name, inputs, outputs, written.opsets)
        return Graph(
            source=checkpoint.name,
            family=checkpoint.model_type,
            parameters=written.parameters,
            precision=precision,
            graph=graph_name,
            weights=weights_name,
            geometry=geometry,
            inputs=inputs,
            outputs=outputs,
            activations=written.activations,
            mover=self._write_mover(geometry) if needs_mover and geometry.tensors else None,
            reference=self._write_reference(written.reference) if written.reference else None,
            auxiliaries=auxiliaries,
            paging=paging or None,
            table=None if writer.table is None else self._write_table(writer, writer.table, precision),
        )

    def _paged_file(self, paging: Paging) -> str:
        return f"{self.role}.{_variant_name(paging)}.onnx"

    def _write_paged(self, whole: GraphWriter, written: Written, paging: Paging) -> Paging | None:
        """Writes the graph's paged variant, and returns its final `Paging`.

        Returns None, and writes nothing, if the model has a layer that only the standard graph can run.
        """
        geometry = written.geometry.paged(paging)
        outputs = graph_io.outputs(geometry)
        if not (
            graph := finished(whole.variant(KERNELS), geometry) if paging.on_host else paged_graph(whole, geometry)
        ):
            return None
        if paging.on_host:
            graph.rewrite(lambda nodes: kernel_fusion.fuse(nodes, {tensor.name for tensor in outputs}))
        else:
            paging = msgspec.structs.replace(paging, inexact=inexact_operators(graph))
        opsets = written.opsets | {kernel_nodes.DOMAIN: 1}
        graph.save(self.folder / self._paged_file(paging), graph_io.inputs(geometry), outputs, opsets)
        return paging

    def _write_reference(self, reference: Reference) -> str:
        name = f"{self.role}.reference.json"
        (self.folder / name).write_bytes(msgspec.json.encode(reference))
        return name

    def _write_table(self, writer: GraphWriter, matrix: Matrix, precision: str) -> Table:
        rows, width = matrix.shape
        table = Table(f"{self.role}.table", "float32" if precision == "fp32" else "float16", width)
        step = max(_TABLE_ELEMENTS_AT_ONCE // width, 1)
        with (self.folder / table.file).open("wb") as file:
            for first in range(0, rows, step):
                file.write(writer.converted(np.asarray(matrix[first : first + step]), table.dtype).data)
        return table

    def _write_mover(self, geometry: Geometry) -> str:
        name = f"{self.role}.{geometry.prefix}mover.onnx"
        writer = GraphWriter(io.BytesIO(), "")  # it has no weights
        build_mover(writer, geometry)
        inputs = graph_io.resizable(auxiliary_io.mover_inputs(geometry), geometry)
        outputs = graph_io.resizable(graph_io.presents(geometry), geometry)
        writer.save(self.folder / name, inputs, outputs, _SMALL_OPSETS)
        return name

    def _write_auxiliaries(self, writer: GraphWriter, written: Written) -> dict[str, str]:
        """Writes a GPU graph's variants, and any gatherers and state copiers. Returns their files by name."""
        geometry = written.geometry
        gatherers = auxiliary_io.gatherers(geometry) if geometry.capturable else {}
        copiers = auxiliary_io.state_copiers(geometry) if geometry.capturable else {}
        providers = [name for name in writer.variants if name not in (KERNELS, PAGED)]
        files = {name: f"{self.role}.{name}.onnx" for name in (*providers, *gatherers, *copiers)}
        for provider in providers:
            own = read_only(geometry) if provider == READ_ONLY else geometry
            inputs = graph_io.inputs(own)
            outputs = graph_io.outputs(own)
            if provider in graph_io.RESIZING_PROVIDERS:
                inputs = graph_io.resizable(inputs, geometry)
                outputs = graph_io.resizable(outputs, geometry)
            variant = writer.variant(provider)
            variant.prune(tensor.name for tensor in outputs)
            variant.save(self.folder / files[provider], inputs, outputs, written.opsets)
        for name, gatherer in gatherers.items():
            small = GraphWriter(io.BytesIO(), "")
            build_gatherer(small, gatherer)
            small.save(self.folder / files[name], [gatherer.source, gatherer.indices], [gatherer.result], _SMALL_OPSETS)
        for name, copier in copiers.items():
            small = GraphWriter(io.BytesIO(), "")
            build_state_copier(small, name, geometry)
            small.save(self.folder / files[name], copier.inputs, copier.outputs, _SMALL_OPSETS)
        return files


def _variant_name(paging: Paging) -> str:
    return KERNELS if paging.on_host else PAGED
