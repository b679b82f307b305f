"""The buffers of an onnxruntime session. Its cache and its logits are in host memory, or on a GPU."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from . import contract
from .backend import Floats
from .host_cache import HostCache
from .manifest import Graph
from .ort_providers import import_onnxruntime, open_session

_ONNX_TYPES = {"float32": 1, "float16": 10, "bfloat16": 16}


class HostBuffers:
    """A buffer for each tensor, which never moves: only its shape follows the pass."""

    def __init__(self, tensors: Sequence[contract.Tensor], largest: Mapping[str, int]) -> None:
        self._buffers = {t: np.zeros(math.prod(t.sized(largest)), t.dtype) for t in tensors}
        self.arrays: dict[str, NDArray[Any]] = {}

    def reshape(self, axes: dict[str, int]) -> None:
        for tensor, buffer in self._buffers.items():
            shape = tensor.sized(axes)
            self.arrays[tensor.name] = buffer[: math.prod(shape)].reshape(shape)

    def bind(self, method: Any, names: Mapping[str, str] | None = None) -> None:
        """`method` is an IO binding's `bind_input` or `bind_output`. With `names`, only those, and so renamed."""
        for name, array in self.arrays.items():
            if names is None or name in names:
                method(names[name] if names else name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)

    def close(self) -> None:
        self._buffers, self.arrays = {}, {}


class StateOwner(Protocol):
    def lend_states(self, tensors: Sequence[contract.Tensor], binding: Any) -> None:
        """Bind the last tensors of the cache as these inputs of a head's graph."""


class States(NamedTuple):
    """Where a head finds the target's hidden states for one request."""

    owner: StateOwner
    lane: int = 0  # along the batch axis of the owner's cache

    def bind(self, sizes: contract.Geometry, binding: Any) -> object:
        """Returns what must live as long as the binding."""
        self.owner.lend_states(contract.target_states(sizes), binding)
        binding.bind_cpu_input(contract.TARGET_LANE, lane := np.array([self.lane], np.int64))
        return self.owner, lane


class Memory(Protocol):
    """Binds what it owns. Past and present get one buffer, which makes a pass append in place."""

    on_device: bool

    @property
    def states(self) -> States: ...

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
        self._binding = binding
        self.cache = HostCache(graph)
        self.cache.bind(binding)
        self._outputs = HostBuffers(contract.bulk_outputs(graph.geometry), graph.geometry.largest_axes)

    @property
    def states(self) -> States:
        return States(self.cache)

    def reshape(self, axes: dict[str, int]) -> None:
        self._outputs.reshape(axes)
        self._outputs.bind(self._binding.bind_output)

    def finish_pass(self, start: int) -> None:
        if (rows := self._outputs.arrays.get(contract.NEW_ROWS)) is not None:
            self.cache.store(start, rows)

    def logits(self) -> Floats:
        logits: Floats = self._outputs.arrays[contract.LOGITS]
        return logits

    def move(self, pairs: Sequence[tuple[int, int]]) -> None:
        self.cache.move(pairs)

    def clear(self, slots: int) -> None:
        self.cache.clear(slots)

    def close(self) -> None:
        self._binding = None
        self._outputs.close()
        del self.cache


class DeviceMemory:
    """A WebGPU buffer has no address, so rows are moved by a small graph that is bound to the same buffers."""

    on_device = True

    def __init__(self, folder: Path, graph: Graph, backend: str, session: Any, binding: Any, lanes: int = 1) -> None:
        self._sizes = sizes = graph.geometry
        self._onnxruntime = import_onnxruntime(backend)
        self._device, self._binding = backend, binding
        # Two sessions may share a CUDA buffer only if neither owns it, and only a session makes WebGPU's.
        self._create = (
            session.create_ortvalue_from_shape_and_type
            if backend == "webgpu"
            else self._onnxruntime.OrtValue.ortvalue_from_shape_and_type
        )
        self._shape = (lanes, *contract.lane_cache_shape(sizes)[1:])
        self.cache = [self._create(self._shape, _ONNX_TYPES[sizes.cache_type], backend) for _ in contract.pasts(sizes)]
        if self.cache:  # Medusa has none
            self._mover = open_session(folder / str(graph.mover), backend, None)
            self._mover_binding = self._mover.io_binding()
        for past, present, value in zip(contract.pasts(sizes), contract.presents(sizes), self.cache, strict=True):
            for bound in (binding, self._mover_binding):
                bound.bind_ortvalue_input(past.name, value)
                bound.bind_ortvalue_output(present.name, value)
        self.clear(sizes.capacity)
        self._logits: Any = None
        self._fetched: Floats | None = None

    @property
    def states(self) -> States:
        return States(self)

    def lend_states(self, tensors: Sequence[contract.Tensor], binding: Any) -> None:
        for tensor, value in zip(tensors, self.cache[-len(tensors) :], strict=True):
            binding.bind_ortvalue_input(tensor.name, value)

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

    def move(self, pairs: Sequence[tuple[int, int]], lane: int = 0) -> None:
        sources, places = (np.array([slots] * self._shape[0], np.int64) for slots in zip(*pairs, strict=True))
        others = np.arange(len(sources)) != lane
        sources[others] = places[others]
        for name, slots in ((contract.FROM_SLOTS, sources), (contract.TO_SLOTS, places)):
            self._mover_binding.bind_cpu_input(name, slots)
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
