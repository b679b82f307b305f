"""What `foredraft inspect` reports about a bundle."""

from dataclasses import dataclass
from pathlib import Path

from ...engines.bundle.manifest import GenerationDefaults, Graph, Manifest, Origin, SamplingDefaults
from ...engines.bundle.memory_plan import Counted, MemoryPlan, check_fits, plan_memory, total_memory
from ...engines.bundle.reader import ENGINES_FOLDER, Bundle, open_bundle
from ...engines.devices import Needs
from ...engines.gpu.engine import Widths
from ...engines.gpu.trial_results import Timing
from ...engines.kernels.library import Choice, choose_for
from ...engines.paged import choice
from ...engines.registry import BACKENDS, check_runs, find_backend, mismatch
from ...engines.trt.build import site_with_engines
from ...engines.trt.store import EngineRecord, EngineStore
from ...engines.trt.trial.choice import fastest, known_trials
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
    kernels: str | None  # of our own operators: the variant that this CPU runs, or "cuda"
    why_no_kernels: str | None


@dataclass(frozen=True)
class VisionReport:
    family: str
    parameters: int
    precision: str
    weights: int  # bytes, which take memory from the first image on


@dataclass(frozen=True)
class BackendReport:
    available: bool
    reason: str | None  # why not
    free_memory: int | None


@dataclass(frozen=True)
class TrialReport:
    """The outcome of one engine's trial on this machine's GPU."""

    gpu: str
    outcome: str
    detail: str
    chosen: bool
    widths: Widths
    timings: tuple[Timing, ...]


@dataclass(frozen=True)
class DeviceReport:
    """Whether the bundle would run on a device that the user describes, and what it needs there."""

    sm: int | None
    memory: int | None
    runs: bool
    reason: str | None = None  # why not
    memory_needed: int | None = None
    oldest_driver: str | None = None
    software: str | None = None


@dataclass(frozen=True)
class Report:
    path: str
    format_version: int
    created_by: str
    label: str | None
    backend: str
    shipped: bool  # it has engines in place of its ONNX files
    models: dict[str, ModelReport]  # by role
    vision: VisionReport | None
    why_no_vision: str | None  # if the checkpoint has an image encoder
    memory_total: int
    memory_context: int  # the tokens that the models' `memory` and that total are for
    chat_template: bool
    end_tokens: tuple[int, ...]
    sampling: SamplingDefaults
    generation: GenerationDefaults
    files: dict[str, int]  # sizes in bytes, engines included
    backends: dict[str, BackendReport]
    engines: list[EngineRecord]
    trials: dict[str, TrialReport]  # by the engine's file
    device: DeviceReport | None


def inspect_bundle(folder: Path, sm: int | None = None, memory: int | None = None) -> Report:
    """Report on the bundle in `folder`. This checks every file's checksum, and loads no model.

    `sm` and `memory` describe another device to judge the bundle for.
    """
    bundle = open_bundle(folder)
    bundle.check_weights()
    manifest = bundle.manifest
    store = EngineStore(bundle)
    store.check_all()
    plans = planned_memory(bundle)
    kernels = {role: _kernels_of(manifest, graph) for role, graph in manifest.graphs.items()}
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
                context=graph.paging.context if graph.paging and kernels[role].variant else graph.geometry.context,
                memory=plans[role],
                traced=graph.traced,
                translated=graph.tokenizer is not None,
                origin=manifest.origins.get(role),
                adapter=manifest.adapters.get(role),
                kernels=kernels[role].variant,
                why_no_kernels=kernels[role].reason,
            )
            for role, graph in manifest.graphs.items()
        },
        vision=_vision_of(manifest),
        why_no_vision=manifest.why_no_vision,
        memory_total=needed_memory(bundle),
        memory_context=manifest.target.geometry.context,
        chat_template="default" in manifest.text.chat_templates,
        end_tokens=manifest.text.end_tokens,
        sampling=manifest.text.sampling,
        generation=manifest.text.generation,
        files={name: record.size for name, record in files.items()},
        backends={name: _try_backend(name, bundle) for name in BACKENDS},
        engines=store.records,
        trials=report_trials(bundle),
        device=None if sm is None and memory is None else _judge_device(bundle, sm, memory),
    )


def _vision_of(manifest: Manifest) -> VisionReport | None:
    if not (vision := manifest.vision):
        return None
    return VisionReport(vision.family, vision.parameters, vision.precision, manifest.record(vision.weights).size)


def report_trials(bundle: Bundle) -> dict[str, TrialReport]:
    """Return the engine trials that have been run on this machine, keyed by the engine's file."""
    reports = {}
    if EngineStore(bundle).records and (site := site_with_engines(bundle)):
        for role in bundle.manifest.graphs:
            trials = known_trials(site, role)
            for record, trial in trials.items():
                chosen = record == fastest(trials)
                reports[record.engine] = TrialReport(
                    site.gpu.name, trial.outcome, trial.detail, chosen, trial.widths, trial.timings
                )
    return reports


def planned_memory(bundle: Bundle) -> dict[str, MemoryPlan]:
    """Return each model's memory plan by role, counting the largest of its engines."""
    kind = BACKENDS.get(bundle.manifest.backend, BACKENDS["cpu"])  # `inspect` also shows a backend that is unknown
    return plan_memory(kind.as_run(bundle.manifest), compiled=_largest_engines(bundle))


def needed_memory(bundle: Bundle) -> int:
    """Return the bytes of memory that the bundle needs with its context full."""
    kind = BACKENDS.get(bundle.manifest.backend)
    return total_memory(planned_memory(bundle), shared=kind is not None and kind.compiled)


def _kernels_of(manifest: Manifest, graph: Graph) -> Choice:
    if manifest.backend != "cuda":
        return choose_for(graph)
    if reason := choice.why_no_kernels(manifest):
        return Choice(None, reason)
    return Choice("cuda") if graph.paging else Choice(None, "The draft has no graph for Foredraft's kernels.")


def _judge_device(bundle: Bundle, sm: int | None, memory: int | None) -> DeviceReport:
    try:
        kind = find_backend(bundle.manifest.backend)
        needs = Needs() if sm is None else kind.needs_on(bundle, sm)
        is_too_old = (sm or choice.OLDEST_SM) < choice.OLDEST_SM
        manifest = kind.as_run((choice.on_standard_operators(bundle) if is_too_old else bundle).manifest)
        counted = needs.counted or _largest_engines(bundle)
        check_fits(manifest, memory, counted, kind.compiled, allowed_by="export")
    except ForedraftError as error:
        return DeviceReport(sm, memory, False, str(error))
    needed = total_memory(plan_memory(manifest, compiled=counted), kind.compiled)
    return DeviceReport(sm, memory, True, None, needed, needs.oldest_driver, needs.software)


def _largest_engines(bundle: Bundle) -> dict[str, Counted]:
    """Return the memory of each role's largest engine."""
    by_size = sorted(EngineStore(bundle).records, key=lambda record: record.memory.total)
    return {record.role: record.memory for record in by_size}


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
