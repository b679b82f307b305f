"""The CUDA driver: one GPU, one stream, and the memory and graphs made on them. Every status is checked."""

import mmap
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import ForedraftError, driver_hint, importing
from .bundle.memory_plan import format_bytes, free_host_memory

_ALIGNMENT = 256  # of every address that an engine or a kernel is given


@dataclass(frozen=True)
class Gpu:
    name: str
    sm: int  # compute capability: 86 is 8.6
    integrated: bool  # shares the host's memory, as on a Jetson
    driver: int  # the newest CUDA that its driver serves: 13000 is 13.0


class Chip(NamedTuple):
    """The properties of a GPU that decide the shapes of kernel launches."""

    sm: int
    processors: int
    shared_bytes: int  # the shared memory of each processor


class Box(NamedTuple):
    """Rows of bytes in a GPU's memory: one for each head of each tensor. A pitch is the bytes from one to the next."""

    address: int
    tensor_pitch: int
    head_pitch: int

    def after(self, offset: int) -> "Box":
        return Box(self.address + offset, self.tensor_pitch, self.head_pitch)

    def tensor(self, index: int) -> "Box":
        return self.after(index * self.tensor_pitch)


class Captured(NamedTuple):
    executable: Any
    kernels: int


def aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def find_gpu(extra: str) -> Gpu:
    """Describes the first GPU that CUDA lists. `extra` is the package extra to recommend if bindings are missing."""
    driver, device = _start(extra)
    name = _call(driver.cuDeviceGetName, 256, device).split(b"\0")[0].decode(errors="replace").strip()
    integrated = bool(_attribute(driver, device, "INTEGRATED"))
    return Gpu(name, _compute_capability(driver, device), integrated, int(_call(driver.cuDriverGetVersion)))


def find_chip() -> Chip:
    driver, device = _start("cuda")
    names = "MULTIPROCESSOR_COUNT", "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"
    return Chip(_compute_capability(driver, device), *(_attribute(driver, device, name) for name in names))


def free_gpu_memory() -> int | None:
    if find_gpu("cuda").integrated:
        return free_host_memory()  # the driver counts file caches as taken, though the system would give them up
    driver, device = _start("cuda")
    with ExitStack() as undo:
        context = _call(driver.cuDevicePrimaryCtxRetain, device)
        undo.callback(_call, driver.cuDevicePrimaryCtxRelease, device)
        _call(driver.cuCtxPushCurrent, context)
        undo.callback(_call, driver.cuCtxPopCurrent)
        return int(_call(driver.cuMemGetInfo))


class Device:
    """Owns all that is allocated through it, until `close`. Work is queued on one stream, in order.

    Calls belong inside `with device:`, which makes its context current on this thread and then restores the
    application's. It is the GPU's primary context, which TensorRT uses too.
    """

    clock = staticmethod(time.perf_counter)  # the clock for timing work that waits for the GPU

    def __init__(self, extra: str = "tensorrt") -> None:
        """Opens the first GPU. `extra` is the package extra that the error recommends if the bindings are missing."""
        self._driver, device = _start(extra)
        driver = self._driver
        self._owned = ExitStack()
        with ExitStack() as context:
            self._context = _call(driver.cuDevicePrimaryCtxRetain, device)
            context.callback(_call, driver.cuDevicePrimaryCtxRelease, device)
            with self:
                # Not tied to the default stream, so that the application's work there can't break a capture.
                self._stream = _call(driver.cuStreamCreate, int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
            self._retained: ExitStack | None = context.pop_all()
        self._owned.callback(_call, driver.cuStreamDestroy, self._stream)
        self.stream = int(self._stream)

    def __enter__(self) -> "Device":
        _call(self._driver.cuCtxPushCurrent, self._context)
        return self

    def __exit__(self, *exception: object) -> None:
        _call(self._driver.cuCtxPopCurrent)

    def close(self) -> None:
        """Waits for queued work, then frees in reverse order. A call that fails doesn't stop the rest."""
        retained, self._retained = self._retained, None
        if retained is not None and not sys.is_finalizing():  # by then the bindings may be gone, and exit frees all
            with retained, self, self._owned:
                self.synchronize()

    def on_close(self, release: Callable[[], None]) -> None:
        self._owned.callback(release)

    def allocate(self, size: int) -> int:
        """Allocates `size` bytes on the GPU until `close`, and returns their address, which is aligned to 256."""
        address = _call(self._driver.cuMemAlloc, size, wanted=size)
        self._owned.callback(_call, self._driver.cuMemFree, address)
        return int(address)

    @contextmanager
    def borrow(self, size: int) -> Iterator[int]:
        """Allocates `size` bytes on the GPU for a `with` block, and yields their address.

        They are freed once the block, and all the work that it has queued, has ended.
        """
        address = _call(self._driver.cuMemAlloc, size, wanted=size)
        with ExitStack() as undo:
            undo.callback(_call, self._driver.cuMemFree, address)
            undo.callback(self.synchronize)
            yield int(address)

    def allocate_pinned(self, size: int) -> NDArray[np.uint8]:
        """Host memory that the GPU copies to and from by itself.

        numpy allocates it and CUDA only pins it, so a view that outlives `close`, as in a traceback, is harmless.
        """
        whole_pages = size + -size % mmap.PAGESIZE
        memory = np.zeros(whole_pages + mmap.PAGESIZE, np.uint8)
        pages = memory[-memory.ctypes.data % mmap.PAGESIZE :][:whole_pages]
        _call(self._driver.cuMemHostRegister, pages.ctypes.data, whole_pages, 0, wanted=size)
        self._owned.callback(lambda: _call(self._driver.cuMemHostUnregister, pages.ctypes.data))
        return pages[:size]

    def zero(self, address: int, size: int) -> None:
        _call(self._driver.cuMemsetD8Async, address, 0, size, self._stream)

    def upload(self, address: int, pinned: NDArray[Any]) -> None:
        _call(self._driver.cuMemcpyHtoDAsync, address, pinned.ctypes.data, pinned.nbytes, self._stream)

    def upload_unpinned(self, address: int, source: int, size: int) -> None:
        """Copies `size` bytes from the host address `source` to the GPU. `source` has been read when this returns."""
        _call(self._driver.cuMemcpyHtoDAsync, address, source, size, self._stream)

    def copy(self, destination: int, source: int, size: int) -> None:
        _call(self._driver.cuMemcpyDtoDAsync, destination, source, size, self._stream)

    def download(self, pinned: NDArray[Any], address: int) -> None:
        _call(self._driver.cuMemcpyDtoHAsync, pinned.ctypes.data, address, pinned.nbytes, self._stream)

    def download_unpinned(self, array: NDArray[Any], address: int) -> None:
        """Waits for queued work, and then fills an ordinary host `array` from the GPU's `address`."""
        self.synchronize()
        _call(self._driver.cuMemcpyDtoH, array.ctypes.data, address, array.nbytes)

    def copy_box(self, destination: Box, source: Box, width: int, heads: int, tensors: int) -> None:
        """Copy `width` bytes of each row, within the GPU. A tensor's pitch must be a multiple of a head's."""
        driver = self._driver
        copy = driver.CUDA_MEMCPY3D()
        copy.srcMemoryType = copy.dstMemoryType = driver.CUmemorytype.CU_MEMORYTYPE_DEVICE
        copy.srcDevice = source.address
        copy.srcPitch = source.head_pitch
        copy.srcHeight = source.tensor_pitch // source.head_pitch
        copy.dstDevice = destination.address
        copy.dstPitch = destination.head_pitch
        copy.dstHeight = destination.tensor_pitch // destination.head_pitch
        copy.WidthInBytes, copy.Height, copy.Depth = width, heads, tensors
        _call(driver.cuMemcpy3DAsync, copy, self._stream)

    def load_kernel(self, code: bytes, name: bytes, shared_bytes: int = 0) -> Any:
        """Loads the kernel `name` from `code`, and returns it for `run_kernel`.

        `code` is machine code, or PTX, which the driver compiles. `shared_bytes` is the shared memory that its launches
        will ask for.
        """
        driver = self._driver
        module = _call(driver.cuModuleLoadData, code + b"\0")
        self._owned.callback(_call, driver.cuModuleUnload, module)
        kernel = _call(driver.cuModuleGetFunction, module, name)
        # Kernels can share a processor only if they agree on how much of its cache is shared memory.
        settings = {"MAX_DYNAMIC_SHARED_SIZE_BYTES": shared_bytes, "PREFERRED_SHARED_MEMORY_CARVEOUT": 100}
        for setting, value in settings.items():
            attribute = getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{setting}")
            _call(driver.cuFuncSetAttribute, kernel, attribute, value)
        return kernel

    def run_kernel(
        self,
        kernel: Any,
        blocks: tuple[int, ...],
        threads: int,
        arguments: int,
        shared_bytes: int = 0,
        overlaps: bool = False,
    ) -> None:
        """Queues one launch of a kernel. `arguments` is the address of an array of pointers to its arguments.

        With `overlaps`, it may start before the kernel ahead of it has ended, and must wait for that one by itself.
        """
        driver = self._driver
        launch = driver.CUlaunchConfig()
        launch.gridDimX, launch.gridDimY, launch.gridDimZ = (*blocks, 1, 1)[:3]
        launch.blockDimX, launch.blockDimY, launch.blockDimZ = threads, 1, 1
        launch.sharedMemBytes = shared_bytes
        launch.hStream = self._stream
        if overlaps:
            attribute = driver.CUlaunchAttribute()
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            launch.attrs, launch.numAttrs = [attribute], 1
        _call(driver.cuLaunchKernelEx, launch, kernel, arguments, 0)

    def capture(self, enqueue: Callable[[], None], may_allocate: bool = False) -> Captured | None:
        """Record what `enqueue` queues, without running it, for `launch`. None if it can't be recorded.

        Other threads may go on using CUDA meanwhile.
        """
        driver = self._driver
        modes = driver.CUstreamCaptureMode
        mode = modes.CU_STREAM_CAPTURE_MODE_RELAXED if may_allocate else modes.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        _call(driver.cuStreamBeginCapture, self._stream, mode)
        whole = False
        with ExitStack() as recording:
            try:
                enqueue()
                whole = True
            except ForedraftError:
                pass  # the same calls have just worked outside a capture, so they can be made again instead
            finally:
                status, graph = driver.cuStreamEndCapture(self._stream)
                if not status:
                    recording.callback(_call, driver.cuGraphDestroy, graph)
            if status or not whole:
                return None
            executable = _call(driver.cuGraphInstantiate, graph, 0)
            self._owned.callback(_call, driver.cuGraphExecDestroy, executable)
            return Captured(executable, self._count_kernels(graph))

    def _count_kernels(self, graph: Any) -> int:
        driver = self._driver
        _, count = _results(driver.cuGraphGetNodes, graph, 0)
        nodes, _ = _results(driver.cuGraphGetNodes, graph, count)
        kinds = [_call(driver.cuGraphNodeGetType, node) for node in nodes]
        return kinds.count(driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL)

    def launch(self, graph: Any) -> None:
        _call(self._driver.cuGraphLaunch, graph, self._stream)

    def synchronize(self) -> None:
        _call(self._driver.cuStreamSynchronize, self._stream)


def _start(extra: str) -> tuple[Any, Any]:
    with importing(extra, "NVIDIA GPUs need cuda-bindings"):
        from cuda.bindings import driver
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError:  # the driver's library is not there to load
        raise ForedraftError(f"There is no NVIDIA driver on this machine. {driver_hint()}") from None
    if status:
        raise ForedraftError(f"CUDA found no GPU that it can use ({status.name}). {driver_hint()}")
    return driver, _call(driver.cuDeviceGet, 0)


def _attribute(driver: Any, device: Any, name: str) -> int:
    attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(_call(driver.cuDeviceGetAttribute, attribute, device))


def _compute_capability(driver: Any, device: Any) -> int:
    major, minor = (_attribute(driver, device, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    return 10 * major + minor


def _call(function: Any, *arguments: object, wanted: int = 0) -> Any:
    """Calls a driver function and returns its first result, or raises ForedraftError if its status is an error.

    `wanted` is the size of an allocation, for the message.
    """
    result = function(*arguments)
    if not result[0]:
        return result[1] if len(result) > 1 else None
    raise _failure(function, result[0].name, wanted)


def _results(function: Any, *arguments: object) -> list[Any]:
    status, *results = function(*arguments)
    if status:
        raise _failure(function, status.name)
    return list(results)


def _failure(function: Any, status: str, wanted: int = 0) -> ForedraftError:
    if status == "CUDA_ERROR_OUT_OF_MEMORY":
        return ForedraftError(
            f"The GPU is out of memory ({function.__name__}{f' of {format_bytes(wanted)}' if wanted else ''}). Free "
            "some, or export again with a smaller `--context` or `--precision`."
        )
    return ForedraftError(
        f"CUDA failed in {function.__name__} with {status}. Start the process again, since CUDA may not recover. If it "
        "recurs, check that cuda-bindings and TensorRT are for a CUDA version that the driver supports (`nvidia-smi`)."
    )
