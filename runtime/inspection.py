"""What `foredraft inspect` reports about a bundle."""

from dataclasses import dataclass
from pathlib import Path

from ..engines.bundle import open_bundle
from ..engines.manifest import Manifest, SamplingDefaults
from ..engines.memory import MemoryPlan, check_fits, plan_memory
from ..engines.registry import BACKENDS, BackendKind
from ..errors import ForedraftError


@dataclass(frozen=True)
class ModelReport:
    source: str
    family: str
    parameters: int
    precision: str
    layers: int
    vocabulary: int
    context: int
    memory: MemoryPlan


@dataclass(frozen=True)
class BackendReport:
    available: bool
    reason: str | None  # why not
    free_memory: int | None


@dataclass(frozen=True)
class Report:
    path: str
    format_version: int
    created_by: str
    backend: str
    models: dict[str, ModelReport]  # by role
    memory_total: int
    chat_template: bool
    end_tokens: tuple[int, ...]
    sampling: SamplingDefaults
    files: dict[str, int]  # sizes in bytes
    backends: dict[str, BackendReport]


def inspect_bundle(folder: Path) -> Report:
    """Checks every file's checksum, and loads no model."""
    bundle = open_bundle(folder)
    bundle.check_weights()
    manifest = bundle.manifest
    plans = plan_memory(manifest)
    return Report(
        path=str(bundle.folder),
        format_version=manifest.format_version,
        created_by=manifest.created_by,
        backend=manifest.backend,
        models={
            role: ModelReport(
                source=graph.source,
                family=graph.family,
                parameters=graph.parameters,
                precision=graph.precision,
                layers=graph.geometry.layers,
                vocabulary=graph.geometry.vocabulary,
                context=graph.geometry.context,
                memory=plans[role],
            )
            for role, graph in manifest.graphs.items()
        },
        memory_total=sum(plan.total for plan in plans.values()),
        chat_template="default" in manifest.text.chat_templates,
        end_tokens=manifest.text.end_tokens,
        sampling=manifest.text.sampling,
        files={name: record.size for name, record in manifest.files.items()},
        backends={name: _try_backend(kind, manifest) for name, kind in BACKENDS.items()},
    )


def _try_backend(kind: BackendKind, manifest: Manifest) -> BackendReport:
    free = kind.free_memory()
    try:
        kind.require()
        check_fits(manifest, free)
    except ForedraftError as error:
        return BackendReport(False, str(error), free)
    return BackendReport(True, None, free)
