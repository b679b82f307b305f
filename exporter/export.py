"""Exporting a target, and a draft for it, to a bundle."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np

from ..engines import contract
from ..engines.bundle import record_file
from ..engines.manifest import MANIFEST_FILE, Graph, Manifest, format_version_for
from ..engines.progress import Progress, no_progress
from ..errors import ForedraftError
from .calibration import Calibrated, calibration_tokens
from .checkpoint import Checkpoint
from .cpu_dialect import CpuDialect
from .dialect import Dialect, Plan, Shape
from .graph import GraphWriter
from .ort_gpu_dialect import OrtGpuDialect, build_mover
from .scores import likely_tokens
from .settings import DEFAULT_CONTEXT, EXPORT_BACKENDS, ExportSettings
from .staging import staged
from .tensorrt_dialect import LegacyTensorRtDialect, TensorRtDialect
from .text_files import TextFiles, gather_text_files

DIALECTS: dict[str, Callable[[GraphWriter, Shape, Plan], Dialect]] = {
    "cpu": CpuDialect,
    "cuda": OrtGpuDialect,
    "tensorrt": TensorRtDialect,
    "tensorrt-legacy": LegacyTensorRtDialect,
    "webgpu": OrtGpuDialect,
}


@dataclass(frozen=True)
class _Job:
    role: str
    checkpoint: Checkpoint
    plan: Plan


def export(
    settings: ExportSettings, destination: Path, force: bool = False, progress: Progress = no_progress
) -> Manifest:
    _check_precisions(settings)
    with staged(destination, force) as folder:
        # Whatever can be refused without the weights is refused before they download.
        target = Checkpoint(settings.target)
        draft = Checkpoint(settings.draft) if settings.draft is not None else None
        text = gather_text_files(target, draft)
        jobs = _plan_jobs(settings, target, draft, text)
        for job in jobs:
            job.checkpoint.weight_files()

        graphs = {job.role: _write_graph(job, settings.backend, text, folder, progress) for job in jobs}
        for name, content in text.contents.items():
            (folder / name).write_bytes(content.encode())
        files = {}
        with progress("Checksums") as report:
            paths = sorted(folder.iterdir())
            for path in paths:
                files[path.name] = record_file(path)
                report(len(files) / len(paths))
        manifest = Manifest(
            format_version=format_version_for(settings.backend),
            created_by=f"foredraft {version('foredraft')}",
            backend=settings.backend,
            target=graphs["target"],
            draft=graphs.get("draft"),
            text=text.settings,
            files=files,
        )
        (folder / MANIFEST_FILE).write_bytes(manifest.encode())  # last: it is what makes a folder a bundle
    return manifest


def _check_precisions(settings: ExportSettings) -> None:
    offered = EXPORT_BACKENDS[settings.backend]
    for precision in (settings.precision, settings.precision_of_draft):
        if precision not in offered:
            others = [name for name, precisions in EXPORT_BACKENDS.items() if precision in precisions]
            raise ForedraftError(
                f"The {settings.backend} backend has no {precision} kernels. Choose one of {', '.join(offered)}, or "
                f"export for another `--backend`: {', '.join(others)}."
            )


def _plan_jobs(settings: ExportSettings, target: Checkpoint, draft: Checkpoint | None, text: TextFiles) -> list[_Job]:
    longest = target.family.shape.max_positions
    context = settings.context or min(longest, DEFAULT_CONTEXT)
    if context > longest:
        raise ForedraftError(
            f"A context of {context} is more than the {longest} positions of {target.source}. Use `--context "
            f"{longest}` or less."
        )
    jobs = [_Job("target", target, Plan(settings.precision, context))]
    if draft:
        precision, shape = settings.precision_of_draft, draft.family.shape
        likely = likely_tokens(text.tokenizer, text.settings.end_tokens, shape.vocabulary, settings.draft_vocabulary)
        jobs.append(_Job("draft", draft, Plan(precision, min(context, shape.max_positions), True, likely)))
    return jobs


def _write_graph(job: _Job, backend: str, text: TextFiles, folder: Path, progress: Progress) -> Graph:
    checkpoint, precision, shape = job.checkpoint, job.plan.precision, job.checkpoint.family.shape
    graph_name, weights_name = f"{job.role}.onnx", f"{job.role}.weights"
    stage = f"{job.role.capitalize()}: {checkpoint.name}, {precision}"
    with progress(stage) as report, (folder / weights_name).open("wb") as weights:
        tensors = checkpoint.open_tensors(report)
        writer = GraphWriter(weights, weights_name)
        dialect = DIALECTS[backend](writer, shape, job.plan)
        net = Calibrated(dialect, shape, calibration_tokens(text, shape)) if precision == "int4" else dialect
        with np.errstate(over="ignore", invalid="ignore"):  # calibration notices an overflow itself
            checkpoint.family.build(net, tensors)
        inputs, outputs = contract.inputs(dialect.geometry), contract.outputs(dialect.geometry)
        writer.save(folder / graph_name, inputs, outputs, dialect.opsets)
        report(1.0)
    return Graph(
        source=checkpoint.name,
        family=checkpoint.model_type,
        parameters=tensors.parameters,
        precision=precision,
        graph=graph_name,
        weights=weights_name,
        geometry=dialect.geometry,
        inputs=inputs,
        outputs=outputs,
        activations=dialect.activations,
        mover=_write_mover(job.role, dialect, folder) if isinstance(dialect, OrtGpuDialect) else None,
    )


def _write_mover(role: str, dialect: Dialect, folder: Path) -> str:
    name, geometry = f"{role}.mover.onnx", dialect.geometry
    writer = GraphWriter(io.BytesIO(), "")  # it has no weights
    build_mover(writer, geometry)
    writer.save(folder / name, contract.mover_inputs(geometry), contract.presents(geometry), dialect.opsets)
    return name
