"""The backends that this version has: one row each in `BACKENDS`."""

import platform
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec

from ..errors import ForedraftError
from ..version import VERSION
from . import cuda, devices
from .backend import Backend
from .bundle import memory_plan
from .bundle.geometry import BATCH_LANES
from .bundle.manifest import Manifest
from .bundle.reader import Bundle
from .cuda_kernels.compiler import fingerprint
from .kernels import library
from .ort import providers
from .ort.cpu_sessions import open_cpu_session
from .ort.gpu_loader import open_gpu_model
from .paged.choice import as_planned, as_run_on_cuda
from .paged.host_models import host_backend
from .paged.models import open_paged
from .trt import loader as trt
from .trt.library import require_tensorrt
from .vision import on_onnxruntime, on_tensorrt
from .vision.encoder import Load

PRECISIONS = ("fp32", "fp16", "bf16", "int8", "int6", "int4")
GPU_PRECISIONS = ("fp32", "fp16", "bf16", "int8", "int4")

# Opens a bundle, given the threads and the most sequences wanted. The context yields its models by role.
Open = Callable[[Bundle, int | None, int], AbstractContextManager[Mapping[str, Backend]]]


def _estimated(bundle: Bundle) -> Mapping[str, memory_plan.Counted]:
    return {}


@dataclass(frozen=True)
class BackendKind:
    """What is known of a backend before it loads a model.

    Code outside `engines` reads these fields, and never tests a backend's name.
    """

    runs: tuple[str, ...] | None  # the backends whose graphs it takes; None for all
    require: Callable[[], object]  # raises ForedraftError, with the remedy, where the backend can't run
    free_memory: Callable[[], int | None]  # None where there is no telling
    open: Open
    # Returns the image encoder's loader, given the bundle, the threads, and the target as it was opened.
    hold_encoder: Callable[[Bundle, int | None, Backend], Load]
    needs_on: Callable[[Bundle, int], devices.Needs]  # what a bundle needs on a GPU of this compute capability
    precisions: tuple[str, ...] = GPU_PRECISIONS  # that it can be exported in
    default_precision: str = "int8"
    slow_precisions: tuple[str, ...] = ()  # never a default, even for a checkpoint that is quantized so
    needs_mover: bool = False  # it moves rows of a KV cache by a small graph, which export must write
    on_host: bool = False
    needs_nvidia: bool = False
    pads_lanes: bool = False  # a pass for several requests is as wide for each as for the widest
    compiled: bool = False  # it runs engines, which `foredraft build` makes and which share their activations
    # Returns each role's memory, where a compiler counts it. Raises ForedraftError if that has yet to run.
    counted_memory: Callable[[Bundle], Mapping[str, memory_plan.Counted]] = _estimated
    # Returns the manifest with the variant of each graph that runs on this machine, where that changes the memory
    # needed.
    as_run: Callable[[Manifest], Manifest] = lambda manifest: manifest
    # Returns the bundle with the variants to load. Choosing them may take a trial on the device.
    choose: Callable[[Bundle], Bundle] | None = None

    def caches_grow(self, manifest: Manifest) -> bool:
        """Whether KV caches take memory as they fill. Otherwise each takes a whole context's from the start."""
        return self.on_host or manifest.target.geometry.paging is not None

    def batch_for(self, manifest: Manifest, free: int | None, context: int) -> int:
        """The default `max_batch`."""
        if self.on_host:
            return BATCH_LANES
        if all(graph.geometry.paging for graph in manifest.graphs.values()):
            return memory_plan.sequences_with_room(manifest, free, context, BATCH_LANES)
        return 1


@contextmanager
def _open_sessions(provider: str, bundle: Bundle, threads: int | None, sequences: int) -> Iterator[dict[str, Backend]]:
    models: dict[str, Any] = {}
    if provider == "cpu":
        library.warn_if_missing(bundle.manifest.target)
    with ExitStack() as opened:
        with bundle.checking_weights():
            if provider == "cuda" and bundle.manifest.target.geometry.paging:
                models |= opened.enter_context(open_paged(bundle, sequences))
            for role, graph in bundle.manifest.graphs.items():
                if role in models:
                    continue
                target = models["target"] if graph.head else None
                if provider == "cpu":
                    records = bundle.manifest.files if bundle.shares_weights else None
                    session = open_cpu_session(bundle.folder, graph, threads, records)
                    models[role] = host_backend(bundle.folder, graph, session, sequences, target)
                    del session  # which is the backend's to free
                else:
                    models[role] = open_gpu_model(bundle.folder, graph, provider, sequences, role == "target", target)
                opened.enter_context(closing(models[role]))
        yield models


def _tensorrt(*runs: str) -> BackendKind:
    return BackendKind(
        runs,
        require_tensorrt,
        cuda.free_gpu_memory,
        trt.open_models,
        on_tensorrt.hold,
        devices.for_tensorrt,
        # int8 engines dequantize whole matrices in a pass of one row, so they are slower and larger than fp16's.
        default_precision="fp16",
        slow_precisions=("int8",),
        needs_nvidia=True,
        compiled=True,
        counted_memory=trt.counted_memory,
    )


BACKENDS = {
    "cpu": BackendKind(
        None,
        providers.import_onnxruntime,
        memory_plan.free_host_memory,
        partial(_open_sessions, "cpu"),
        partial(on_onnxruntime.hold, "cpu"),
        devices.for_cpu,
        precisions=("fp32", "int8", "int6", "int4"),
        default_precision="int6",
        on_host=True,
        as_run=library.as_planned,
        choose=lambda bundle: replace(bundle, manifest=library.manifest_as_run(bundle.manifest)),
    ),
    "cuda": BackendKind(
        ("cuda", "webgpu"),
        providers.require_cuda,
        cuda.free_gpu_memory,
        partial(_open_sessions, "cuda"),
        partial(on_onnxruntime.hold, "cuda"),
        devices.for_cuda,
        needs_mover=True,
        needs_nvidia=True,
        pads_lanes=True,
        as_run=as_planned,
        choose=as_run_on_cuda,
    ),
    "tensorrt": _tensorrt("tensorrt", "tensorrt-legacy"),
    "tensorrt-legacy": _tensorrt("tensorrt-legacy"),
    "webgpu": BackendKind(
        ("cuda", "webgpu"),
        providers.webgpu_device,
        lambda: None,
        partial(_open_sessions, "webgpu"),
        partial(on_onnxruntime.hold, "webgpu"),
        devices.for_webgpu,
        precisions=("fp32", "fp16", "int8", "int4"),
        needs_mover=True,
    ),
}


def find_backend(name: object) -> BackendKind:
    if not isinstance(name, str) or name not in BACKENDS:
        raise ForedraftError(f"This Foredraft has no backend {name!r}. Choose one of: {', '.join(BACKENDS)}.")
    return BACKENDS[name]


def mismatch(name: str, manifest: Manifest) -> str | None:
    """Returns why this backend can't run this bundle on any machine, with the remedy, or None if it can."""
    kind = find_backend(name)
    if kind.compiled and any(graph.traced for graph in manifest.graphs.values()):
        return "The bundle has a graph from Optimum, which runs on onnxruntime only. Choose another `--backend`."
    if manifest.is_shipped and not (kind.compiled and manifest.backend in (kind.runs or ())):
        return (
            f"The bundle was shipped with engines for {manifest.backend}, and without the weights that {name} needs. "
            "Go back to the full bundle, which `foredraft export` wrote."
        )
    if kind.runs is not None and manifest.backend not in kind.runs:
        return f"The bundle was exported for {manifest.backend}. Export it again with `--backend {name}`."
    if "bf16" not in kind.precisions and any(graph.precision == "bf16" for graph in manifest.graphs.values()):
        return f"The {name} backend has no bf16 kernels. Export the bundle again in another `--precision`."
    return None


def to_load(name: str, bundle: Bundle) -> Bundle:
    """The bundle, with the variant of each graph that the backend is to `open`."""
    if choose := find_backend(name).choose:
        _check_available(name, bundle)
        return choose(bundle)
    return bundle


def cache_identity(name: str, manifest: Manifest) -> bytes:
    """Returns all that decides the bytes of the target's KV cache, except the tokens.

    `manifest` must come from `to_load`.
    """
    target = manifest.target
    software = [
        VERSION,
        name,
        platform.machine(),
        providers.import_onnxruntime().__version__ if name in providers.PROVIDERS else None,
    ]
    if name == "cuda" and target.geometry.paging:
        software += [fingerprint(), cuda.find_gpu("cuda").name]
    files = target.files + (manifest.vision.files if manifest.vision else [])
    return msgspec.json.encode([software, target, [manifest.record(file) for file in files]])


def check_runs(name: str, bundle: Bundle, context: int | None = None) -> int | None:
    """Checks, before loading, that the backend works here and that the bundle fits. Returns the free memory.

    A shorter `context` saves memory only where KV caches grow. Others have the size that was exported.
    """
    _check_available(name, bundle)
    kind = find_backend(name)
    free = kind.free_memory()
    manifest = kind.as_run(bundle.manifest)
    context = (context or memory_plan.default_context(manifest, free)) if kind.caches_grow(manifest) else None
    memory_plan.check_fits(manifest, free, kind.counted_memory(bundle), kind.compiled, context=context)
    return free


def _check_available(name: str, bundle: Bundle) -> None:
    kind = find_backend(name)
    wrong_graph = mismatch(name, bundle.manifest)
    if wrong_graph and bundle.manifest.is_shipped:  # installing that backend here would not help
        raise ForedraftError(wrong_graph)
    try:
        kind.require()
    except ForedraftError as error:
        raise ForedraftError(f"{error} {wrong_graph}" if wrong_graph else str(error)) from None
    if wrong_graph:
        raise ForedraftError(wrong_graph)


def check_batch_fits(name: str, bundle: Bundle, free: int | None, tokens: int, sequences: int, context: int) -> None:
    """Raises ForedraftError unless memory holds `sequences` requests whose KV caches have `tokens` in all."""
    kind = find_backend(name)
    manifest = kind.as_run(bundle.manifest)
    memory_plan.check_caches_fit(manifest, free, tokens, sequences, context)
    if kind.pads_lanes and not manifest.target.geometry.paging:
        memory_plan.check_lanes_fit(manifest, free, sequences)
