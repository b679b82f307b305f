"""The backends that this version has: one row each in `BACKENDS`."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

from ..errors import ForedraftError
from . import cuda, memory, ort, ort_lanes, ort_providers
from .backend import Backend
from .bundle import Bundle
from .lanes import Lanes
from .manifest import Manifest
from .trt import backend as trt
from .trt.library import require_tensorrt


def _estimated(bundle: Bundle) -> Mapping[str, memory.Counted]:
    return {}


@dataclass(frozen=True)
class BackendKind:
    runs: tuple[str, ...] | None  # the backends whose graphs it takes; None for all
    takes_bf16: bool
    require: Callable[[], object]  # raises ForedraftError, with the remedy, where the backend can't run
    free_memory: Callable[[], int | None]  # None where there is no telling
    open: Callable[[Bundle, int | None], AbstractContextManager[Mapping[str, Backend]]]  # given threads; by role
    # By role, where a compiler counts it. Raises ForedraftError if that has yet to run.
    counted_memory: Callable[[Bundle], Mapping[str, memory.Counted]] = _estimated
    # Given threads and the number of lanes, where it can have more than one.
    open_lanes: Callable[[Bundle, int | None, int], AbstractContextManager[Mapping[str, Lanes]]] | None = None


def _onnxruntime(
    name: str, require: Callable[[], object], free_memory: Callable[[], int | None], takes_bf16: bool = False
) -> BackendKind:
    runs = None if name == "cpu" else ("cuda", "webgpu")
    one, several = partial(ort.open_models, name), partial(ort_lanes.open_lanes, name)
    return BackendKind(runs, takes_bf16, require, free_memory, one, open_lanes=several)


def _tensorrt(*runs: str) -> BackendKind:
    return BackendKind(runs, True, require_tensorrt, cuda.free_gpu_memory, trt.open_models, trt.counted_memory)


BACKENDS = {
    "cpu": _onnxruntime("cpu", ort_providers.import_onnxruntime, memory.free_host_memory),
    "cuda": _onnxruntime("cuda", ort_providers.require_cuda, cuda.free_gpu_memory, takes_bf16=True),
    "tensorrt": _tensorrt("tensorrt", "tensorrt-legacy"),
    "tensorrt-legacy": _tensorrt("tensorrt-legacy"),
    "webgpu": _onnxruntime("webgpu", ort_providers.webgpu_device, lambda: None),
}


def find_backend(name: object) -> BackendKind:
    if not isinstance(name, str) or name not in BACKENDS:
        raise ForedraftError(f"This Foredraft has no backend {name!r}. Choose one of: {', '.join(BACKENDS)}.")
    return BACKENDS[name]


def mismatch(name: str, manifest: Manifest) -> str | None:
    """Why this backend can't run this bundle on any machine, with the remedy."""
    kind = find_backend(name)
    if name in trt.NAMES and any(graph.traced for graph in manifest.graphs.values()):
        return "The bundle has a graph from Optimum, which runs on onnxruntime only. Choose another `--backend`."
    if kind.runs is not None and manifest.backend not in kind.runs:
        return f"The bundle was exported for {manifest.backend}. Export it again with `--backend {name}`."
    if not kind.takes_bf16 and any(graph.precision == "bf16" for graph in manifest.graphs.values()):
        return f"The {name} backend has no bf16 kernels. Export the bundle again in another `--precision`."
    return None


def check_runs(name: str, bundle: Bundle) -> int | None:
    """All that can be checked before loading. Returns the backend's free memory."""
    kind, wrong_graph = find_backend(name), mismatch(name, bundle.manifest)
    try:
        kind.require()
    except ForedraftError as error:
        raise ForedraftError(f"{error} {wrong_graph}" if wrong_graph else str(error)) from None
    if wrong_graph:
        raise ForedraftError(wrong_graph)
    free = kind.free_memory()
    memory.check_fits(bundle.manifest, free, kind.counted_memory(bundle), shared=name in trt.NAMES)
    return free
