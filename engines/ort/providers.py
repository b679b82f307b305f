"""onnxruntime's execution providers: whether each can run here, and opening a session on it."""

import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import ForedraftError, importing, install_hint, memory_hint
from .. import cuda
from ..backend import Bytes
from ..kernels import library
from ..user_cache import NO_CACHE, cache_folder

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider", "webgpu": "WebGpuExecutionProvider"}

_OLDEST_VERSION = (1, 32)
_ONE_PACKAGE = "First run `pip uninstall onnxruntime onnxruntime-gpu`, since the two overwrite each other's files."
_registering = threading.Lock()
# All WebGPU sessions of a process record into one command encoder, and crash if two threads use it at once.
# CUDA abandons a capture if another thread allocates or synchronizes meanwhile.
_TURNS = {"cuda": threading.RLock(), "webgpu": threading.RLock()}

GRAPH_ID_KEY = "gpu_graph_id"
_NO_GRAPH = -1
_TENSOR_CORES_VARIABLE = "ORT_FPA_INTB_GEMM"  # onnxruntime's own switch, which a session entry would override

# What onnxruntime and the libraries under it say, for each cause.
_NO_TACTIC = re.compile(r"fpA_intB.*tactic", re.IGNORECASE)
_NO_KERNELS = re.compile(r"no ?kernel ?image|invalid ?device ?function|arch_mismatch", re.IGNORECASE)
_NOT_SET_UP = re.compile(r"did not start|failed to load|cannot open shared|driver version|adapter", re.IGNORECASE)


class TensorCoresError(ForedraftError):
    """CUDA has no tensor-core kernel for the shape of a quantized product. Its other kernels take any."""


class Weights(NamedTuple):
    """Weights in memory, which a graph reads in place of its weights file."""

    name: str  # of that file
    content: Bytes


def turn_on(backend: str) -> AbstractContextManager[object]:
    return _TURNS.get(backend) or nullcontext()


@contextmanager
def calling(action: str, source: str, backend: str = "cpu") -> Iterator[None]:
    """Wraps a call to onnxruntime: holds the backend's lock, if any, and turns failures into ForedraftError.

    The message says that onnxruntime cannot do `action` to `source`. Every call to onnxruntime belongs inside it.
    """
    try:
        with turn_on(backend):
            yield
    except (ForedraftError, MemoryError):
        raise
    except Exception as error:  # onnxruntime's exceptions share no base class
        raise failure(f"{action} {source}", backend, error) from error


def import_onnxruntime(backend: str = "cpu") -> Any:
    # onnxruntime reads this once, when it loads. The call below covers a host application that loaded it first.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    package = "onnxruntime-gpu" if backend == "cuda" else "onnxruntime"
    with importing(backend, f"The {backend} backend needs {package}"):
        import onnxruntime
    if tuple(int(part) for part in onnxruntime.__version__.split(".")[:2]) < _OLDEST_VERSION:
        raise ForedraftError(
            f"The {backend} backend needs {package} {_OLDEST_VERSION[0]}.{_OLDEST_VERSION[1]} or later, and found "
            f"{onnxruntime.__version__}. {install_hint(backend)}"
        )
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def require_cuda() -> None:
    if PROVIDERS["cuda"] not in import_onnxruntime("cuda").get_available_providers():
        found = "onnxruntime installed over it" if _installed("onnxruntime-gpu") else "onnxruntime, which has no CUDA"
        raise ForedraftError(
            f"The cuda backend needs onnxruntime-gpu, and found {found}. {_ONE_PACKAGE} {install_hint('cuda')}"
        )
    cuda.find_gpu("cuda")


def webgpu_device() -> Any:
    onnxruntime = import_onnxruntime("webgpu")
    with importing("webgpu", "The webgpu backend needs onnxruntime-ep-webgpu"):
        import onnxruntime_ep_webgpu as plugin

    def find() -> Any:
        return next((device for device in onnxruntime.get_ep_devices() if device.ep_name == PROVIDERS["webgpu"]), None)

    with _registering:
        if find() is None:  # else an earlier call, or the application, has registered the plugin
            try:
                onnxruntime.register_execution_provider_library("foredraft-webgpu", plugin.get_library_path())
            except Exception as error:  # onnxruntime's exceptions share no base class
                raise ForedraftError(
                    f"onnxruntime cannot load its WebGPU plugin: {error}. {install_hint('webgpu')}"
                ) from None
            if find() is None:
                onnxruntime.unregister_execution_provider_library("foredraft-webgpu")
                raise ForedraftError(f"The webgpu backend found no GPU. {_SETUP['webgpu']}")
        return find()


def open_session(
    graph: Path | bytes,
    backend: str,
    threads: int | None,
    optimize: bool = False,
    capture: bool = False,
    on_kernels: bool = False,
    tensor_cores: bool = True,
    weights: Weights | None = None,
    prepacks: bool = True,
    keeps_memory: bool = True,
) -> Any:
    """Opens an onnxruntime session on the backend's provider, or raises ForedraftError.

    It never falls back to another provider, as onnxruntime would by itself. With `capture`, every run must be given
    `run_options`, and onnxruntime refuses a graph that computes on the host.
    """
    options = _session_options(backend, threads, optimize)
    options.enable_cpu_mem_arena = keeps_memory  # an arena keeps memory from one node and pass to the next
    if not prepacks:  # prepacking takes a copy of each matrix
        options.add_session_config_entry("session.disable_prepacking", "1")
    if on_kernels:
        library.register(options)
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    if weights:
        options.add_external_initializers_from_files_in_memory(
            [weights.name], [weights.content], [len(weights.content)]
        )
    providers: list[Any] | None = [PROVIDERS[backend]]
    if backend == "cuda":
        settings = {"use_tf32": "0", "arena_extend_strategy": "kSameAsRequested", "enable_cuda_graph": f"{capture:d}"}
        providers = [(PROVIDERS["cuda"], settings)]
        for key, value in _cuda_session_entries(tensor_cores).items():
            options.add_session_config_entry(key, value)
    elif backend == "webgpu":
        providers = None
        options.add_provider_for_devices([webgpu_device()], {"enableGraphCapture": f"{capture:d}"})
    session = _start_session(graph, backend, options, providers)
    if on_kernels:
        session.weights_in_use = weights  # onnxruntime doesn't keep them alive
    return session


def open_on_stream(graph: Path, stream: int, register: Callable[[Any], None]) -> Any:
    """Opens a CUDA session that queues its work on `stream`. `register` adds operators to its `SessionOptions`."""
    options = _session_options("cuda", None, optimize=False)
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    register(options)
    settings = {"use_tf32": "0", "user_compute_stream": str(stream)}
    return _start_session(graph, "cuda", options, [(PROVIDERS["cuda"], settings)])


def run_options_without_waiting() -> Any:
    """Returns run options that don't wait for the GPU, so that an `open_on_stream` session's runs can be captured."""
    options = import_onnxruntime().RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    return options


def _session_options(backend: str, threads: int | None, optimize: bool) -> Any:
    onnxruntime = import_onnxruntime(backend)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = (threads or _default_threads()) if backend == "cpu" else 1
    options.log_severity_level = 4  # failures arrive as exceptions
    # Target and draft each have a thread pool. One that spins on after its pass slows the other's.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimize:  # the exporter has chosen each kernel, and a fusion could change the rounding of one width
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_pattern = False  # one plan is kept for each shape, and shapes vary without end
    return options


def _start_session(graph: Path | bytes, backend: str, options: Any, providers: list[Any] | None) -> Any:
    onnxruntime = import_onnxruntime(backend)
    if backend == "cuda" and _installed("nvidia-cudnn-cu13"):
        onnxruntime.preload_dlls()  # the loader doesn't look where pip puts NVIDIA's libraries
    source, action = (graph, "load a graph") if isinstance(graph, bytes) else (str(graph), f"load {graph}")
    try:
        session = onnxruntime.InferenceSession(source, options, providers=providers, enable_fallback=False)
    except Exception as error:
        raise failure(action, backend, error) from error
    if PROVIDERS[backend] not in session.get_providers():
        raise failure(action, backend, f"{PROVIDERS[backend]} did not start")
    return session


def run_options(graph_id: int | None) -> Any:
    """Returns the options for runs that capture and replay the graph `graph_id` or, with None, that do neither."""
    options = import_onnxruntime().RunOptions()
    options.add_run_config_entry(GRAPH_ID_KEY, str(_NO_GRAPH if graph_id is None else graph_id))
    return options


def failure(action: str, backend: str, cause: object) -> ForedraftError:
    said = one_line(cause)
    kind = TensorCoresError if _NO_TACTIC.search(said) else ForedraftError
    return kind(f"onnxruntime cannot {action} on {backend}: {said}. {_remedy(backend, said)}")


def one_line(cause: object) -> str:
    return " ".join(str(cause).split()).rstrip(".")


def _cuda_session_entries(tensor_cores: bool) -> dict[str, str]:
    """Returns the session settings for quantized products on tensor cores. A GPU without those ignores them."""
    entries = {
        "ep.cuda.fpa_intb_profile_m": "1,2,4,8,16,32,64,256",  # the rows of each bucket, and of a prefill
        # They repack the weights. In an arena, the memory of the first copy would never be given back.
        "session.use_device_allocator_for_initializers": "1",
    }
    if _TENSOR_CORES_VARIABLE not in os.environ or not tensor_cores:
        entries["ep.cuda.fpa_intb_gemm"] = f"{tensor_cores:d}"
    with suppress(*NO_CACHE):
        tactics = cache_folder() / "cuda-tactics"  # finding the best kernel for each product is most of a first load
        tactics.mkdir(parents=True, exist_ok=True)
        entries["ep.cuda.gemm_tactic_cache_dir"] = str(tactics)
    return entries


def _remedy(backend: str, said: str) -> str:
    if _NO_TACTIC.search(said):
        return f"Set {_TENSOR_CORES_VARIABLE}=0 to use its other kernels."
    if backend == "cuda" and _NO_KERNELS.search(said):
        gpu = cuda.find_gpu("cuda")
        return (
            f"This build of onnxruntime-gpu has no kernels for {gpu.name} (sm {gpu.sm}). Export the bundle for "
            "TensorRT, or run it with `--backend webgpu`."
        )
    if hint := memory_hint(said):
        return hint
    if backend in _SETUP and _NOT_SET_UP.search(said):
        return _SETUP[backend]
    return "Export the bundle again, or choose another `--backend`."


_SETUP = {
    "cuda": (
        "Check that the driver serves CUDA 13, and that CUDA 13 and cuDNN 9 are installed: `pip install "
        '"onnxruntime-gpu[cuda,cudnn]"` brings both.'
    ),
    "webgpu": (
        "It needs a GPU with a current driver, and on Linux the Vulkan loader too (`libvulkan1` on Debian and Ubuntu). "
        "Without one, use `--backend cpu`."
    ),
}


def _installed(package: str) -> bool:
    try:
        return bool(version(package))
    except PackageNotFoundError:
        return False


def _default_threads() -> int:
    """Returns the number of CPUs that the process is confined to, or 0 if it may use them all.

    Given 0, onnxruntime takes every physical core, which is wrong for a confined process.
    """
    if hasattr(os, "sched_getaffinity") and (allowed := len(os.sched_getaffinity(0))) != os.cpu_count():
        return allowed
    return 0
