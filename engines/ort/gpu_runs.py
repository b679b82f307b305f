"""Two ways to run a pass on onnxruntime's GPU providers: kernel by kernel, or by replaying a captured graph."""

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..backend import ForwardInput, has_images
from ..bundle import graph_io
from ..bundle.geometry import SHORTEST_GPU_SPAN, Geometry, power_of_two
from ..inputs import BatchInputs
from ..states.saved import Resumed
from .gpu_buffers import Device
from .host_buffers import HostBuffers
from .providers import run_options

Summaries = Mapping[str, NDArray[Any]]  # see `graph_io.summaries`


class PassShape(NamedTuple):
    lanes: range  # of the KV cache
    rows: int
    span: int
    num_logits: int
    replayed: int = 0  # rows that recurrent layers have room for, beside the pass's own

    def can_serve(self, other: "PassShape") -> bool:
        """Whether a pass of the `other` shape can run in this one, padded with a longer mask or more scored rows."""
        is_larger = self.span >= other.span and self.num_logits >= other.num_logits
        return is_larger and self._replace(span=other.span, num_logits=other.num_logits) == other

    @property
    def axes(self) -> dict[str, int]:
        own = {graph_io.BATCH: len(self.lanes), graph_io.RECURRING: self.replayed + self.rows}
        return graph_io.axes(self.rows, self.span, self.num_logits) | own


class Lanes(NamedTuple):
    """What each lane does in a pass. All three fields are keyed by lane."""

    passes: Mapping[int, ForwardInput]
    idle: Mapping[int, int]  # see `BatchInputs.write`
    resumed: Mapping[int, Resumed]

    def write(self, inputs: BatchInputs) -> None:
        inputs.write(self.passes, self.idle)
        inputs.write_resumed(self.resumed)


def span_bucket(span: int, capacity: int) -> int:
    """Rounds a span up to 256, 384, 512, 768, 1024, ..., or at most `capacity`.

    Attention reads every column, so there are two buckets to a doubling.
    """
    bucket = max(power_of_two(span), SHORTEST_GPU_SPAN)
    if SHORTEST_GPU_SPAN < span <= bucket * 3 // 4:
        bucket = bucket * 3 // 4
    return min(bucket, capacity)


class PlainRun:
    """Runs passes of any shape, uncaptured. Inputs and summaries are in host memory, and onnxruntime copies them."""

    def __init__(self, device: Device, geometry: Geometry, session: Any) -> None:
        self._device = device
        self._geometry = geometry
        self._session = session
        self._options = run_options(None)
        self._sent = HostBuffers(graph_io.step_inputs(geometry))
        self._summaries = HostBuffers(graph_io.summaries(geometry))
        self.logits: Any = None

    def run(self, binding: Any, shape: PassShape, lanes: Lanes) -> Summaries:
        """Runs one pass, and returns its summaries. The KV cache must already be bound to `binding`."""
        self._sent.reshape(graph_io.with_images(shape.axes) if has_images(lanes.passes.values()) else shape.axes)
        lanes.write(BatchInputs(self._sent.arrays, shape.lanes, self._device.table))
        self._sent.bind(binding.bind_input)  # binding is what copies them to the device
        self._summaries.reshape(shape.axes)
        self._summaries.bind(binding.bind_output)
        if self.logits is None or self.logits.shape()[0] != shape.num_logits:
            self.logits = self._device.empty((shape.num_logits, self._geometry.vocabulary), "float32")
        binding.bind_ortvalue_output(graph_io.LOGITS, self.logits)
        self._session.run_with_iobinding(binding, self._options)
        return self._summaries.arrays

    def close(self) -> None:
        self._session = self.logits = None


class CapturedRun:
    """Runs passes of one shape, by replaying a graph that its first run captures.

    So every input and output is a device buffer that never moves. onnxruntime may repeat the first run. That only
    writes the same rows to the same slots again, and is harmless unless the pass folds tokens into a recurrent state.
    """

    def __init__(
        self,
        device: Device,
        geometry: Geometry,
        session: Any,
        binding: Any,
        shape: PassShape,
        logits: Any,
        graph_id: int,
    ) -> None:
        """The KV cache must already be bound to `binding`. `logits` is a buffer that other runs may share."""
        self.logits = logits
        self.graph_id = graph_id
        self._device = device
        self._session = session
        self._binding = binding
        self._options = run_options(graph_id)
        self._threads: set[int] = set()  # the threads that have run it
        self._sent = device.mirror(graph_io.step_inputs(geometry), shape.axes, binding)
        self._inputs = BatchInputs(self._sent.arrays, shape.lanes, device.table)
        self._top_k = geometry.top_k

        packed = graph_io.packed_summaries(geometry)
        self._packed = np.zeros(packed.sized(shape.axes), packed.dtype)
        self._host_output = device.on_host(self._packed)
        self._device_output = device.empty(self._packed.shape, packed.dtype)
        binding.bind_ortvalue_output(packed.name, self._device_output)
        binding.bind_ortvalue_output(graph_io.LOGITS, logits)

    @property
    def is_cold(self) -> bool:
        """Whether the next run, on this thread, will capture."""
        if self._device.captures_per_thread:
            return threading.get_ident() not in self._threads
        return not self._threads

    def capture(self, lanes: Lanes) -> None:
        """Captures the graph by a run that folds nothing into the recurrent state, so that the real run is a replay."""
        self.run(lanes._replace(resumed={lane: each._replace(folded=0) for lane, each in lanes.resumed.items()}))

    def run(self, lanes: Lanes) -> Summaries:
        lanes.write(self._inputs)
        self._device.copy(self._sent.sources, self._sent.destinations)
        self._session.run_with_iobinding(self._binding, self._options)
        self._threads.add(threading.get_ident())
        self._device.copy([self._device_output], [self._host_output])
        return graph_io.unpack_summaries(self._packed, self._top_k)
