"""Buffers on one of onnxruntime's GPU providers: KV caches, logits, and the small graphs that copy parts of them."""

import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..backend import Floats
from ..bundle import auxiliary_io, graph_io
from ..bundle.geometry import ITEM_BYTES, SPAN_BUCKET, Geometry
from ..bundle.held_file import open_table
from ..bundle.manifest import Graph
from .providers import import_onnxruntime, open_session

_ONNX_TYPES = {"float32": 1, "uint8": 2, "int64": 7, "float16": 10, "bfloat16": 16}
_ALIGNMENT = 256  # as CUDA's own allocations have


class Mirror(NamedTuple):
    """Arrays on the host, and the OrtValues between which to copy them to the device."""

    arrays: dict[str, NDArray[Any]]
    sources: list[Any]
    destinations: list[Any]


class Device:
    """Makes and copies the buffers of one model, as OrtValues."""

    def __init__(self, folder: Path, graph: Graph, provider: str, session: Any) -> None:
        self.provider = provider
        self.has_addresses = provider == "cuda"  # so a part of a buffer can be bound
        self.captures_per_thread = provider == "cuda"
        self.resizes_cache = provider in graph_io.RESIZING_PROVIDERS and provider in graph.auxiliaries
        self._onnxruntime = import_onnxruntime(provider)
        # Two sessions may share a CUDA buffer only if neither owns it, and only a session makes WebGPU's.
        self._create: Any = (
            session.create_ortvalue_from_shape_and_type
            if provider == "webgpu"
            else self._onnxruntime.OrtValue.ortvalue_from_shape_and_type
        )
        # Never captured: onnxruntime repeats a captured graph's first run, and moving rows twice corrupts a KV cache.
        self.mover = open_session(folder / graph.mover, provider, None) if graph.mover else None
        self.sliding_mover = None
        if graph.geometry.sliding:
            self.sliding_mover = open_session(folder / graph.auxiliaries[auxiliary_io.SLIDING_MOVER], provider, None)
        self.table = open_table(folder, graph)
        self._gatherers = {
            name: (gatherer, open_session(folder / graph.auxiliaries[name], provider, None))
            for name, gatherer in auxiliary_io.gatherers(graph.geometry).items()
            if name in graph.auxiliaries and (name == auxiliary_io.PICKER or self.resizes_cache)
        }
        self._copiers = {
            name: (copier, open_session(folder / graph.auxiliaries[name], provider, None))
            for name, copier in auxiliary_io.state_copiers(graph.geometry).items()
        }

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        return self._create(shape, _ONNX_TYPES[dtype], self.provider)

    def zeros(self, shape: Sequence[int], dtype: str) -> Any:
        zeros = np.zeros(shape, f"u{ITEM_BYTES[dtype]}")  # numpy has no bfloat16
        buffer = self.empty(shape, dtype)
        self.copy([self._onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(zeros, _ONNX_TYPES[dtype])], [buffer])
        return buffer

    def on_host(self, array: NDArray[Any]) -> Any:
        """An OrtValue that shares the array's memory."""
        return self._onnxruntime.OrtValue.ortvalue_from_numpy(array)

    def copy(self, sources: Sequence[Any], destinations: Sequence[Any]) -> None:
        if self.provider == "webgpu":
            self._onnxruntime.copy_tensors(sources, destinations)
        else:
            for source, destination in zip(sources, destinations, strict=True):
                destination.update_inplace(source)

    def mirror(self, tensors: Sequence[graph_io.Tensor], axes: Mapping[str, int], binding: Any) -> "Mirror":
        """Bind device buffers as these inputs. Where buffers have addresses they are one block, for one copy."""
        shapes = [tensor.sized(axes) for tensor in tensors]
        if not self.has_addresses:
            arrays = {t.name: np.zeros(shape, t.dtype) for t, shape in zip(tensors, shapes, strict=True)}
            buffers = [self.empty(array.shape, array.dtype.name) for array in arrays.values()]
            for name, buffer in zip(arrays, buffers, strict=True):
                binding.bind_ortvalue_input(name, buffer)
            return Mirror(arrays, [self.on_host(array) for array in arrays.values()], buffers)

        lengths = [math.prod(shape) * ITEM_BYTES[t.dtype] for t, shape in zip(tensors, shapes, strict=True)]
        *offsets, total = itertools.accumulate((length + -length % _ALIGNMENT for length in lengths), initial=0)
        host_block = np.zeros(total, np.uint8)
        block = self.empty((total,), "uint8")
        arrays = {}
        for tensor, shape, offset in zip(tensors, shapes, offsets, strict=True):
            arrays[tensor.name] = np.ndarray(shape, tensor.dtype, host_block, offset)
            address = block.data_ptr() + offset
            binding.bind_input(tensor.name, self.provider, 0, _ONNX_TYPES[tensor.dtype], shape, address)
        return Mirror(arrays, [self.on_host(host_block)], [block])

    def gather(self, name: str, source: Any, indices: NDArray[np.int32], result: Any) -> None:
        """Run one of `auxiliary_io.gatherers`."""
        gatherer, session = self._gatherers[name]
        binding = session.io_binding()
        binding.bind_ortvalue_input(gatherer.source.name, source)
        binding.bind_cpu_input(gatherer.indices.name, indices)
        binding.bind_ortvalue_output(gatherer.result.name, result)
        session.run_with_iobinding(binding)

    def copy_lane(self, name: str, lane: int, sources: Sequence[Any], results: Sequence[Any]) -> None:
        """Run one of `auxiliary_io.state_copiers`."""
        copier, session = self._copiers[name]
        binding = session.io_binding()
        binding.bind_cpu_input(graph_io.TARGET_LANE, np.array([lane], np.int32))
        for tensor, buffer in zip(copier.inputs[1:], sources, strict=True):
            binding.bind_ortvalue_input(tensor.name, buffer)
        for tensor, buffer in zip(copier.outputs, results, strict=True):
            binding.bind_ortvalue_output(tensor.name, buffer)
        session.run_with_iobinding(binding)

    def download_rows(self, logits: Any, row: int) -> dict[int, Floats]:
        """Downloads one row of the logits, and returns it keyed by its index. Without a picker, returns all rows."""
        rows, vocabulary = logits.shape()
        if rows > 1 and auxiliary_io.PICKER in self._gatherers:
            host = np.empty((1, vocabulary), np.float32)
            self.gather(auxiliary_io.PICKER, logits, np.array([row], np.int32), self.on_host(host))
            return {row: host[0]}
        host = np.empty((rows, vocabulary), np.float32)
        self.copy([logits], [self.on_host(host)])
        return dict(enumerate(host))

    def close(self) -> None:
        self._create = self.mover = self.sliding_mover = self.table = None
        self._gatherers = {}
        self._copiers = {}


class DeviceKvCache:
    """The KV caches of several sequences, a lane each along the graph's batch axis.

    No pass writes to the last slot, which therefore stays zero.
    """

    def __init__(self, device: Device, geometry: Geometry, lanes: int) -> None:
        self._device = device
        self._geometry = geometry
        self.lengths = [0] * lanes  # the slots of each lane that must be kept
        self.slots = SPAN_BUCKET if device.resizes_cache else geometry.capacity  # of keys and values
        axes = {graph_io.BATCH: lanes, graph_io.SPAN: self.slots}
        tensors = graph_io.resizable(graph_io.pasts(geometry), geometry)
        self.buffers = [device.zeros(tensor.sized(axes), tensor.dtype) for tensor in tensors]
        self._states = [device.zeros(past.sized(axes), past.dtype) for past in graph_io.state_pasts(geometry)]
        self._mover_bindings: dict[bool, Any] = {}  # keyed by whether the mover is the sliding layers'

    def bind(self, binding: Any, lanes: range) -> None:
        """Binds these lanes of the cache and states. Past and present get one buffer, so a pass appends in place."""
        self._bind(binding, lanes, states=False)
        self._bind(binding, lanes, states=True)

    def _bind(self, binding: Any, lanes: range, states: bool) -> None:
        geometry = self._geometry
        if states:
            bound = zip(graph_io.state_pasts(geometry), graph_io.state_presents(geometry), self._states, strict=True)
        else:
            bound = zip(graph_io.pasts(geometry), graph_io.presents(geometry), self.buffers, strict=True)
        for past, present, buffer in bound:
            if len(lanes) == len(self.lengths):
                binding.bind_ortvalue_input(past.name, buffer)
                binding.bind_ortvalue_output(present.name, buffer)
                continue
            lane_shape = buffer.shape()[1:]
            address = buffer.data_ptr() + lanes.start * math.prod(lane_shape) * ITEM_BYTES[past.dtype]
            destination = (self._device.provider, 0, _ONNX_TYPES[past.dtype], [len(lanes), *lane_shape], address)
            binding.bind_input(past.name, *destination)
            binding.bind_output(present.name, *destination)

    def save_state(self, lane: int) -> list[Any]:
        saved = [
            self._device.empty(tensor.sized({}), tensor.dtype) for tensor in auxiliary_io.saved_states(self._geometry)
        ]
        self._device.copy_lane(auxiliary_io.SAVER, lane, self._states, saved)
        return saved

    def restore_state(self, lane: int, saved: list[Any] | None) -> None:
        if saved is None:
            saved = [
                self._device.zeros(each.sized({}), each.dtype) for each in auxiliary_io.saved_states(self._geometry)
            ]
        self._device.copy_lane(auxiliary_io.RESTORER, lane, self._states + saved, self._states)

    def lend_states(self, tensors: Sequence[graph_io.Tensor], binding: Any) -> None:
        """Binds the hidden states, which are the last buffers and never resized, as these inputs of a head's graph."""
        for tensor, buffer in zip(tensors, self.buffers[-len(tensors) :], strict=True):
            binding.bind_ortvalue_input(tensor.name, buffer)

    def resize(self, slots: int) -> None:
        """Copy keys and values to buffers of this length, one at a time. Earlier bindings must be gone."""
        self._mover_bindings = {}
        self.slots = 0  # if this is interrupted, the next pass resizes again
        for index in range(2 * self._geometry.layers):
            lanes, heads, old_slots, head_size = self.buffers[index].shape()
            sources = np.minimum(np.arange(slots, dtype=np.int32), old_slots - 1)
            sources[-1] = old_slots - 1
            resized = self._device.empty((lanes, heads, slots, head_size), self._geometry.cache_type)
            self._device.gather(auxiliary_io.RESIZER, self.buffers[index], sources, resized)
            self.buffers[index] = resized
        self.slots = slots

    def move(self, lane: int, pairs: Sequence[tuple[int, int]], sliding: bool = False) -> None:
        """Copy the first slot of each pair to the second, in one run of the mover, or of the sliding layers' one."""
        mover = self._device.sliding_mover if sliding else self._device.mover
        lanes = len(self.lengths)
        if mover is None:  # the model has no such cache
            return
        if sliding not in self._mover_bindings:
            binding = mover.io_binding()
            self._bind(binding, range(lanes), states=sliding)
            self._mover_bindings[sliding] = binding
        binding = self._mover_bindings[sliding]
        sources, destinations = (np.array([slots] * lanes, np.int64) for slots in zip(*pairs, strict=True))
        others = np.arange(lanes) != lane
        sources[others] = destinations[others]
        binding.bind_cpu_input(auxiliary_io.FROM_SLOTS, sources)
        binding.bind_cpu_input(auxiliary_io.TO_SLOTS, destinations)
        mover.run_with_iobinding(binding)

    def clear(self, lane: int, slots: int) -> None:
        """Zero the first `slots` of a lane."""
        self.move(lane, [(self.slots - 1, slot) for slot in range(slots)])
