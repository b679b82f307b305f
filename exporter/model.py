"""One model on its way into a bundle, whether a family writes its graph or Optimum traces it."""

import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import msgspec

from ..engines import contract
from ..engines.manifest import Activations, Graph
from ..engines.reference import Reference
from .batch_graph import batch_graph
from .checkpoint import Checkpoint
from .dialect import Plan
from .graph import GraphWriter, Value
from .ort_gpu_dialect import build_mover
from .settings import ExportSettings
from .text_files import TextFiles

Report = Callable[[float], None]


@dataclass(frozen=True)
class Written:
    """What a manifest must know of a graph that was given to a `GraphWriter`."""

    geometry: contract.Geometry
    opsets: dict[str, int]
    activations: Activations
    parameters: int
    reference: Reference | None = None
    windows: Mapping[Value, int | None] | None = None  # of each mask, if there is to be a batch graph


class Model(Protocol):
    @property
    def checkpoint(self) -> Checkpoint: ...

    @property
    def max_positions(self) -> int: ...

    def plan(self, settings: ExportSettings, role: str, context: int, text: TextFiles) -> Plan:
        """Raises ForedraftError if `settings` ask for a backend or a precision that it can't have."""

    def fetch(self) -> None:
        """Download its weights, if it has any to download."""

    def write(self, files: "GraphFiles", plan: Plan, text: TextFiles, report: Report) -> Graph: ...


@dataclass(frozen=True)
class GraphFiles:
    """The files of one role in a bundle that is being written."""

    folder: Path
    role: str
    backend: str

    def write(self, checkpoint: Checkpoint, precision: str, build: Callable[[GraphWriter], Written]) -> Graph:
        graph_name, weights_name = f"{self.role}.onnx", f"{self.role}.weights"
        with (self.folder / weights_name).open("wb") as weights:
            writer = GraphWriter(weights, weights_name)
            written = build(writer)
        sizes = written.geometry
        inputs, outputs = contract.inputs(sizes), contract.outputs(sizes)
        if sizes.state_sheets or sizes.target_states:
            writer.prune(tensor.name for tensor in outputs)
        writer.save(self.folder / graph_name, inputs, outputs, written.opsets)
        return Graph(
            source=checkpoint.name,
            family=checkpoint.model_type,
            parameters=written.parameters,
            precision=precision,
            graph=graph_name,
            weights=weights_name,
            geometry=sizes,
            inputs=inputs,
            outputs=outputs,
            activations=written.activations,
            mover=self._write_mover(written) if self.backend in ("cuda", "webgpu") and sizes.sheets else None,
            reference=self._write_reference(written.reference) if written.reference else None,
            batch=self._write_batch(writer, written) if written.windows else None,
        )

    def _write_batch(self, alone: GraphWriter, written: Written) -> str:
        name, sizes = f"{self.role}.batch.onnx", written.geometry
        graph = batch_graph(alone, sizes, written.windows or {})
        graph.save(self.folder / name, contract.batch_inputs(sizes), contract.batch_outputs(sizes), written.opsets)
        return name

    def _write_reference(self, reference: Reference) -> str:
        name = f"{self.role}.reference.json"
        (self.folder / name).write_bytes(msgspec.json.encode(reference))
        return name

    def _write_mover(self, written: Written) -> str:
        name, geometry = f"{self.role}.mover.onnx", written.geometry
        writer = GraphWriter(io.BytesIO(), "")  # it has no weights
        build_mover(writer, geometry)
        writer.save(self.folder / name, contract.mover_inputs(geometry), contract.presents(geometry), written.opsets)
        return name
