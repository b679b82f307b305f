"""What `foredraft inspect` reports about a bundle."""

from dataclasses import dataclass
from pathlib import Path

from ...engines.bundle.manifest import GenerationDefaults, Origin, SamplingDefaults
from ...engines.bundle.memory_plan import MemoryPlan, plan_memory, total_memory
from ...engines.bundle.reader import ENGINES_FOLDER, Bundle, open_bundle
from ...engines.kernels.library import choose_for, manifest_as_run
from ...engines.registry import BACKENDS, check_runs, mismatch
from ...engines.trt.store import EngineRecord, EngineStore
from ...errors import ForedraftError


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
    traced: bool  # by Optimum
    translated: bool  # a draft with its own tokenizer
    origin: Origin | None
    adapter: Origin | None
    kernels: str | None  # the variant of our own operators that the CPU runs it on
    why_no_kernels: str | None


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
    label: str | None
    backend: str
    shipped: bool  # it has engines in place of its ONNX files
    models: dict[str, ModelReport]  # by role
    memory_total: int
    chat_template: bool
    end_tokens: tuple[int, ...]
    sampling: SamplingDefaults
    generation: GenerationDefaults
    files: dict[str, int]  # sizes in bytes, engines included
    backends: dict[str, BackendReport]
    engines: list[EngineRecord]


def inspect_bundle(folder: Path) -> Report:
    """Checks every file's checksum, and loads no model."""
    bundle = open_bundle(folder)
    bundle.check_weights()
    manifest = bundle.manifest
    store = EngineStore(bundle)
    store.check_all()
    plans = planned_memory(bundle)
    files = manifest.files | {f"{ENGINES_FOLDER}/{record.engine}": record.file for record in store.records}
    return Report(
        path=str(bundle.folder),
        format_version=manifest.format_version,
        created_by=manifest.created_by,
        label=manifest.label,
        backend=manifest.backend,
        shipped=manifest.is_shipped,
        models={
            role: ModelReport(
                source=graph.source,
                family=graph.family,
                parameters=graph.parameters,
                precision=graph.precision,
                layers=graph.geometry.all_layers + graph.sharing_layers,
                vocabulary=graph.geometry.vocabulary,
                context=graph.geometry.context,
                memory=plans[role],
                traced=graph.traced,
                translated=graph.tokenizer is not None,
                origin=manifest.origins.get(role),
                adapter=manifest.adapters.get(role),
                kernels=choose_for(graph).variant,
                why_no_kernels=choose_for(graph).reason,
            )
            for role, graph in manifest.graphs.items()
        },
        memory_total=needed_memory(bundle),
        chat_template="default" in manifest.text.chat_templates,
        end_tokens=manifest.text.end_tokens,
        sampling=manifest.text.sampling,
        generation=manifest.text.generation,
        files={name: record.size for name, record in files.items()},
        backends={name: _try_backend(name, bundle) for name in BACKENDS},
        engines=store.records,
    )


def planned_memory(bundle: Bundle) -> dict[str, MemoryPlan]:
    """By role, with the largest of its engines."""
    by_size = sorted(EngineStore(bundle).records, key=lambda record: record.memory.weights + record.memory.activations)
    return plan_memory(manifest_as_run(bundle.manifest), compiled={record.role: record.memory for record in by_size})


def needed_memory(bundle: Bundle) -> int:
    """With the context full."""
    kind = BACKENDS.get(bundle.manifest.backend)  # `inspect` also shows a bundle whose backend this version lacks
    return total_memory(planned_memory(bundle), shared=kind is not None and kind.compiled)


def _try_backend(name: str, bundle: Bundle) -> BackendReport:
    if reason := mismatch(name, bundle.manifest):  # no need to load a GPU's libraries to say so
        return BackendReport(False, reason, None)
    try:
        return BackendReport(True, None, check_runs(name, bundle))
    except ForedraftError as error:
        reason = str(error)
    try:
        return BackendReport(False, reason, BACKENDS[name].free_memory())
    except ForedraftError:
        return BackendReport(False, reason, None)
