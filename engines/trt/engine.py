"""A loaded engine and its execution contexts: every call to TensorRT's runtime is made here."""

import mmap
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ...errors import ForedraftError
from ..bundle import graph_io
from ..bundle.held_file import HeldFile
from ..cuda import Device, aligned
from ..files import write_atomically
from ..gpu.engine import Axes, Bucket
from ..user_cache import NO_CACHE, cache_folder
from . import hints
from .buckets import profile_for
from .forms import read_only
from .library import unsupported_hint
from .store import EngineRecord, Site


class LoadedEngine:
    """A TensorRT engine of any kind, loaded on the GPU, and its execution contexts, which own no activation memory.

    No local variable holds one of TensorRT's objects: a traceback would keep it alive after its CUDA context.
    """

    def __init__(self, site: Site, device: Device, record: EngineRecord, file: HeldFile) -> None:
        """Checks and loads the engine in `file`, which `record` describes."""
        store, library, gpu = site
        self._library = library
        self._stream = device.stream
        self._name = record.engine
        self._remedy = (
            f"Check that the driver is current, or build the engine again with `{store.build_command} --force`."
        )
        if library.is_rtx and record.target.gpu:
            self._remedy += f" {unsupported_hint(gpu)}"
        self._contexts: list[Any] = []
        strategy = library.module.ExecutionContextAllocationStrategy.USER_MANAGED
        self._settings = {False: strategy, True: strategy}  # for a new context, by whether it is to be captured
        self._runtime: Any = None
        self._engine: Any = None
        self._kernels: Any = None
        device.on_close(self.close)

        self._kernel_file = f"kernels/{record.file.sha256[:16]}-sm{gpu.sm}"  # in the cache folder
        if file.size != record.file.size:
            store.check(record)
        file.check()
        # Mapped, not read: where the GPU shares the host's memory, a copy would need the room twice.
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            with memoryview(content) as view:
                store.check_held(record, file, view)  # TensorRT trusts what it is given
            self._runtime = self._checked(library.start("Runtime"), "start for")
            self._engine = self._checked(self._runtime.deserialize_cuda_engine(content), "load")
        file.check()
        self.workspace_bytes = int(self._engine.device_memory_size_v2)
        if library.is_rtx:
            self._configure_rtx(strategy)

    def new_context(self, profile: int, captured: bool) -> int:
        contexts = self._contexts
        contexts.append(self._checked(self._engine.create_execution_context(self._settings[captured]), "prepare"))
        self._checked(contexts[-1].set_optimization_profile_async(profile, self._stream), "select a profile of")
        return len(contexts) - 1

    def set_activations(self, context: int, address: int) -> None:
        self._contexts[context].set_device_memory(address, self.workspace_bytes)

    def set_tensors(self, context: int, shapes: Mapping[str, tuple[int, ...]], addresses: Mapping[str, int]) -> None:
        for name, shape in shapes.items():
            self._checked(self._contexts[context].set_input_shape(name, shape), f"give {name} the shape {shape} in")
        for name, address in addresses.items():
            self._checked(self._contexts[context].set_tensor_address(name, address), f"bind {name} in")

    def enqueue(self, context: int) -> None:
        self._checked(self._contexts[context].execute_async_v3(self._stream), "run")

    def can_capture(self, context: int) -> bool:
        """Whether a context's pass can be captured.

        Classic TensorRT can't be asked, so there the capture itself fails.
        """
        return not self._library.is_rtx or bool(self._contexts[context].is_stream_capturable(self._stream))

    def save_kernels(self) -> None:
        """Keeps what TensorRT-RTX has compiled so far for the next process, if the cache folder can be written."""
        if self._kernels is not None:
            with suppress(*NO_CACHE, ForedraftError):
                path = cache_folder() / self._kernel_file
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, self._checked(self._kernels.serialize(), "save the kernels of"))

    def _configure_rtx(self, strategy: Any) -> None:
        """Sets when TensorRT-RTX compiles kernels, and loads those that an earlier process saved.

        It compiles them on the GPU that runs them, so they are kept in the cache folder.
        """
        settings = self._settings
        when = self._library.module.DynamicShapesKernelSpecializationStrategy
        # A CUDA graph would keep the generic kernels that run while a shape's own compile in the background.
        for captured, specialization in ((False, when.LAZY), (True, when.EAGER)):
            settings[captured] = self._checked(self._engine.create_runtime_config(), "configure")
            settings[captured].set_execution_context_allocation_strategy(strategy)
            settings[captured].dynamic_shapes_kernel_specialization_strategy = specialization
            if self._kernels is None:
                self._kernels = self._checked(settings[captured].create_runtime_cache(), "cache the kernels of")
                with suppress(*NO_CACHE):  # a cache that TensorRT refuses stays empty too
                    self._kernels.deserialize((cache_folder() / self._kernel_file).read_bytes())
            self._checked(settings[captured].set_runtime_cache(self._kernels), "cache the kernels of")

    def _checked(self, result: Any, action: str) -> Any:
        return self._library.checked(result, f"{action} {self._name}", self._remedy)

    def close(self) -> None:
        """Saves the compiled kernels, and frees TensorRT's objects.

        TensorRT frees an object with its last reference, and each must go before the one that made it.
        """
        self._contexts.clear()
        self.save_kernels()
        self._settings.clear()
        self._kernels = None
        self._engine = None
        self._runtime = None


class Engine(LoadedEngine):
    """A language model's loaded engine. All contexts, of target and draft alike, share one buffer of activations."""

    has_arena = False

    def __init__(self, site: Site, device: Device, record: EngineRecord) -> None:
        super().__init__(site, device, record, HeldFile(site.store.path(record)))
        geometry = site.store.bundle.manifest.graphs[record.role].geometry
        self.activations = 0  # the address of `activation_bytes`, which hold nothing between passes
        self.activation_bytes = aligned(self.workspace_bytes)
        self._queries: dict[str, int] = {}  # outputs that only the engine reads, and their offsets in the activations
        count = self._engine.num_io_tensors
        names = [self._checked(self._engine.get_tensor_name(index), "list the tensors of") for index in range(count)]
        returns_rows = any(name.endswith(graph_io.NEW_ROWS) for name in names)
        self.geometry = read_only(geometry) if returns_rows else geometry  # of the graph that it was compiled from
        for name in names:
            if name.startswith(hints.QUERIES):
                self._queries[name] = self.activation_bytes
                shape = self._checked(self._engine.get_tensor_shape(name), "list the tensors of")
                self.activation_bytes += hints.queries_bytes(tuple(shape), geometry)

    def add_context(self, bucket: Bucket, captured: bool) -> int:
        context = self.new_context(profile_for(self.geometry, bucket), captured)
        self.set_activations(context, self.activations)
        self.set_tensors(context, {}, {name: self.activations + at for name, at in self._queries.items()})
        return context

    def bind(self, context: int, axes: Axes, addresses: Mapping[str, int]) -> None:
        self.set_tensors(context, {each.name: each.sized(axes) for each in graph_io.inputs(self.geometry)}, addresses)
