"""The buffers of an onnxruntime session. Its cache and its logits are in host memory, or on a GPU."""

import math
import mmap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ..errors import ForedraftError
from . import contract
from .backend import Floats
from .manifest import Graph
from .ort_providers import import_onnxruntime, open_session

_ONNX_TYPES = {"float32": 1, "float16": 10, "bfloat16": 16}


class HostBuffers:
    """A buffer for each tensor, which never moves: only its shape follows the pass."""

    def __init__(self, tensors: Sequence[contract.Tensor], sizes: contract.Geometry) -> None:
        self._buffers = {t: np.zeros(math.prod(t.sized(sizes.largest_axes)), t.dtype) for t in tensors}
        self.arrays: dict[str, NDArray[Any]] = {}

    def reshape(self, axes: dict[str, int]) -> None:
        for tensor, buffer in self._buffers.items():
            shape = tensor.sized(axes)
            self.arrays[tensor.name] = buffer[: math.prod(shape)].reshape(shape)

    def bind(self, method: Any) -> None:
        """`method` is an IO binding's `bind_input` or `bind_output`."""
        for name, array in self.arrays.items():
            method(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)

    def close(self) -> None:
        self._buffers, self.arrays = {}, {}


class Memory(Protocol):
    """Binds what it owns. Past and present get one buffer, which makes a pass append in place."""

    on_device: bool

    def reshape(self, axes: dict[str, int]) -> None:
        """Bind the outputs for passes of these sizes."""

    def finish_pass(self, start: int) -> None: ...

    def logits(self) -> Floats:
        """[R, vocabulary], of the last pass."""

    def move(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy the first slot of each pair to the second."""

    def clear(self, slots: int) -> None:
        """Zero at least the first `slots`."""

    def close(self) -> None: ...


class HostMemory:
    on_device = False

    def __init__(self, graph: Graph, binding: Any) -> None:
        sizes = graph.geometry
        self._binding = binding
        try:
            # An anonymous mapping is zeroed and aligned, and takes memory only as slots are filled.
            memory = mmap.mmap(-1, sizes.slot_bytes * sizes.capacity, access=mmap.ACCESS_COPY)
        except OSError as error:
            raise ForedraftError(
                f"Cannot allocate the cache of {graph.source} for {sizes.context} tokens: {error.strerror}. Free "
                "some memory, or export again with a smaller `--context`."
            ) from None
        # [key or value of a layer, B, head, slot, head size]
        self.cache = np.frombuffer(memory, sizes.cache_type).reshape(
            -1, 1, sizes.kv_heads, sizes.capacity, sizes.head_size
        )
        for tensors, bind in (
            (contract.pasts(sizes), binding.bind_input),
            (contract.presents(sizes), binding.bind_output),
        ):
            for tensor, part in zip(tensors, self.cache, strict=False):
                bind(tensor.name, "cpu", 0, part.dtype.type, part.shape, part.ctypes.data)

        self._outputs = HostBuffers(contract.bulk_outputs(sizes), sizes)

    def reshape(self, axes: dict[str, int]) -> None:
        self._outputs.reshape(axes)
        self._outputs.bind(self._binding.bind_output)

    def finish_pass(self, start: int) -> None:
        if (rows := self._outputs.arrays.get(contract.NEW_ROWS)) is not None:
            self.cache[..., start : start + rows.shape[-2], :] = rows

    def logits(self) -> Floats:
        logits: Floats = self._outputs.arrays[contract.LOGITS]
        return logits

    def move(self, pairs: Sequence[tuple[int, int]]) -> None:
        for source, place in pairs:
            self.cache[..., place, :] = self.cache[..., source, :]

    def clear(self, slots: int) -> None:
        self.cache[..., :slots, :] = 0

    def close(self) -> None:
        self._binding = None
        self._outputs.close()
        self.cache = np.empty(0)


class DeviceMemory:
    """A WebGPU buffer has no address, so rows are moved by a small graph that is bound to the same buffers."""

    on_device = True

    def __init__(self, folder: Path, graph: Graph, backend: str, session: Any, binding: Any) -> None:
        self._sizes = sizes = graph.geometry
        self._onnxruntime = import_onnxruntime(backend)
        self._device, self._binding = backend, binding
        # Two sessions may share a CUDA buffer only if neither owns it, and only a session makes WebGPU's.
        self._create = (
            session.create_ortvalue_from_shape_and_type
            if backend == "webgpu"
            else self._onnxruntime.OrtValue.ortvalue_from_shape_and_type
        )
        self._mover = open_session(folder / str(graph.mover), backend, None)
        self._mover_binding = self._mover.io_binding()
        self._shape = (1, sizes.kv_heads, sizes.capacity, sizes.head_size)
        self.cache = [self._create(self._shape, _ONNX_TYPES[sizes.cache_type], backend) for _ in contract.pasts(sizes)]
        for past, present, value in zip(contract.pasts(sizes), contract.presents(sizes), self.cache, strict=True):
            for bound in (binding, self._mover_binding):
                bound.bind_ortvalue_input(past.name, value)
                bound.bind_ortvalue_output(present.name, value)
        self.clear(sizes.capacity)
        self._logits: Any = None
        self._fetched: Floats | None = None

    def reshape(self, axes: dict[str, int]) -> None:
        shape = [axes[contract.SCORED], self._sizes.vocabulary]
        if self._logits is None or self._logits.shape() != shape:
            self._logits = self._create(shape, _ONNX_TYPES["float32"], self._device)
        self._binding.bind_ortvalue_output(contract.LOGITS, self._logits)

    def finish_pass(self, start: int) -> None:
        self._fetched = None

    def logits(self) -> Floats:
        if self._fetched is None:
            host = np.empty(self._logits.shape(), np.float32)
            self._copy(self._logits, self._onnxruntime.OrtValue.ortvalue_from_numpy(host))
            self._fetched = host
        return self._fetched

    def move(self, pairs: Sequence[tuple[int, int]]) -> None:
        for name, slots in zip((contract.FROM_SLOTS, contract.TO_SLOTS), zip(*pairs, strict=True), strict=True):
            self._mover_binding.bind_cpu_input(name, np.array([slots], np.int64))
        self._mover.run_with_iobinding(self._mover_binding)

    def clear(self, slots: int) -> None:
        dtype = self._sizes.cache_type
        zeros = np.zeros(self._shape, f"u{contract.ITEM_BYTES[dtype]}")  # numpy has no bfloat16
        source = self._onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(zeros, _ONNX_TYPES[dtype])
        for value in self.cache:
            self._copy(source, value)

    def close(self) -> None:
        self._binding = self._mover_binding = self._logits = self._fetched = None
        self.cache = []
        self._create = self._mover = None

    def _copy(self, source: Any, place: Any) -> None:
        if self._device == "webgpu":
            self._onnxruntime.copy_tensors([source], [place])
        else:
            place.update_inplace(source)
