"""Exporting a target, and a draft for it, to a bundle."""

from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from ..engines import contract
from ..engines.bundle import record_file
from ..engines.manifest import MANIFEST_FILE, Graph, Manifest
from ..errors import ForedraftError
from .checkpoint import Checkpoint
from .cpu_dialect import CpuDialect
from .graph import GraphWriter
from .settings import DEFAULT_CONTEXT, ExportSettings, Progress, no_progress
from .staging import staged
from .text_files import gather_text_files

DIALECTS = {"cpu": CpuDialect}


@dataclass(frozen=True)
class _Job:
    role: str
    checkpoint: Checkpoint
    precision: str
    context: int


def export(
    settings: ExportSettings, destination: Path, force: bool = False, progress: Progress = no_progress
) -> Manifest:
    with staged(destination, force) as folder:
        # Whatever can be refused without the weights is refused before they download.
        target = Checkpoint(settings.target)
        draft = Checkpoint(settings.draft) if settings.draft is not None else None
        text = gather_text_files(target, draft)
        jobs = _plan_jobs(settings, target, draft)
        for job in jobs:
            job.checkpoint.weight_files()

        graphs = {job.role: _write_graph(job, settings.backend, folder, progress) for job in jobs}
        for name, content in text.contents.items():
            (folder / name).write_bytes(content.encode())
        files = {}
        with progress("Checksums") as report:
            paths = sorted(folder.iterdir())
            for path in paths:
                files[path.name] = record_file(path)
                report(len(files) / len(paths))
        manifest = Manifest(
            created_by=f"foredraft {version('foredraft')}",
            backend=settings.backend,
            target=graphs["target"],
            draft=graphs.get("draft"),
            text=text.settings,
            files=files,
        )
        (folder / MANIFEST_FILE).write_bytes(manifest.encode())  # last: it is what makes a folder a bundle
    return manifest


def _plan_jobs(settings: ExportSettings, target: Checkpoint, draft: Checkpoint | None) -> list[_Job]:
    longest = target.family.shape.max_positions
    context = settings.context or min(longest, DEFAULT_CONTEXT)
    if context > longest:
        raise ForedraftError(
            f"A context of {context} is more than the {longest} positions of {target.source}. Use `--context "
            f"{longest}` or less."
        )
    jobs = [_Job("target", target, settings.precision, context)]
    if draft:
        precision = settings.draft_precision or settings.precision
        jobs.append(_Job("draft", draft, precision, min(context, draft.family.shape.max_positions)))
    return jobs


def _write_graph(job: _Job, backend: str, folder: Path, progress: Progress) -> Graph:
    checkpoint = job.checkpoint
    graph_name, weights_name = f"{job.role}.onnx", f"{job.role}.weights"
    stage = f"{job.role.capitalize()}: {checkpoint.name}, {job.precision}"
    with progress(stage) as report, (folder / weights_name).open("wb") as weights:
        tensors = checkpoint.open_tensors(report)
        writer = GraphWriter(weights, weights_name)
        dialect = DIALECTS[backend](
            writer, checkpoint.family.shape, job.precision, job.context, exact_rows=job.role == "target"
        )
        checkpoint.family.build(dialect, tensors)
        inputs, outputs = contract.inputs(dialect.geometry), contract.outputs(dialect.geometry)
        writer.save(folder / graph_name, inputs, outputs, dialect.opsets)
        report(1.0)
    return Graph(
        source=checkpoint.name,
        family=checkpoint.model_type,
        parameters=tensors.parameters,
        precision=job.precision,
        graph=graph_name,
        weights=weights_name,
        geometry=dialect.geometry,
        inputs=inputs,
        outputs=outputs,
    )
