"""One engine's execution contexts, each bound to a bucket's buffers and captured as a CUDA graph."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backend import Execution
from ..bundle import graph_io
from ..cuda import Device
from .engine import Axes, Bucket, Engine
from .pinned import PinnedBlock, size_of

_NOT_CAPTURED = "Foredraft could not capture a pass as a CUDA graph, so its kernels are launched one by one"

Arrays = Mapping[str, NDArray[Any]]
# Takes a bucket and its inputs' pinned arrays. Returns the object that fills those arrays, the sizes of further axes,
# and the addresses of all other tensors.
Layout = Callable[[Bucket, Arrays], tuple[Any, Axes, Mapping[str, int]]]


@dataclass
class Bound:
    """An execution context that is bound to one bucket's shapes and lanes, and its pinned memory."""

    bucket: Bucket
    context: int
    sent: PinnedBlock
    received: PinnedBlock
    inputs: Any  # the object that writes a pass's inputs to `sent`
    logits: int  # the address of the logits on the GPU
    logit_sums: memoryview
    warm: bool = False  # its shapes have been run
    graph: Any = None
    execution: Execution = field(default_factory=Execution)


class Contexts:
    """Makes, binds and captures an engine's execution contexts, and owns the buffers of their passes.

    A pass is one upload, the engine's kernels, and one small download. Whole logits stay on the GPU.
    """

    def __init__(self, device: Device, engine: Engine, layout: Layout, largest: Sequence[Axes], regions: int) -> None:
        """Allocates buffers for the largest passes, whose axes are `largest`, with results in so many `regions`.

        A pass's results lie in the region of its bucket's first lane, so passes that run one after another for
        different lanes don't overwrite each other's. A batch may fill all the regions.
        """
        geometry = engine.geometry
        self._device = device
        self._engine = engine
        self._layout = layout
        self._sent_tensors = graph_io.step_inputs(geometry) + tuple(
            tensor for tensor in graph_io.inputs(geometry) if tensor.name == graph_io.TARGET_LANE
        )
        self._summaries = graph_io.summaries(geometry)
        self._region_bytes = 4 * largest[0][graph_io.SCORED] * geometry.vocabulary
        self._logits = device.allocate(regions * self._region_bytes)
        self._most_sent = max(size_of(self._sent_tensors, axes) for axes in largest)
        received = max(size_of(self._summaries, axes) for axes in largest)
        self._sent_address = device.allocate(self._most_sent)
        self._received_address = device.allocate(received)
        self._received = [device.allocate_pinned(received) for _ in range(regions)]
        self.captured: dict[Bucket, Bound] = {}
        self._warned = False

    def add(self, bucket: Bucket) -> Bound:
        """Makes a context for this bucket alone, and binds it. Run it once, and then `capture` it."""
        pinned = self._device.allocate_pinned(size_of(self._sent_tensors, bucket.axes))
        return self._bind(self._engine.add_context(bucket, captured=True), bucket, pinned)

    def capture(self, bound: Bound) -> None:
        """Records a context's pass as a CUDA graph. If that fails, it warns once and the pass stays uncaptured.

        The context must have run already, since an engine settles a new shape and allocates on its first run.
        """
        capturable = self._engine.can_capture(bound.context)
        if capturable and (found := self._device.capture(partial(self.enqueue, bound), self._engine.has_arena)):
            bound.execution = Execution(captured=True, kernels=found.kernels)
            bound.graph = found.executable
        else:
            bound.execution = Execution(fallback=_NOT_CAPTURED)
            if not self._warned:
                self._warned = True
                logging.getLogger("foredraft").warning(
                    "%s. Decoding is slower, and its results are the same.", _NOT_CAPTURED
                )
        self.captured[bound.bucket] = bound

    def enqueue(self, bound: Bound) -> None:
        self._device.upload(bound.sent.address, bound.sent.block)
        self._engine.enqueue(bound.context)
        self._device.download(bound.received.block, bound.received.address)

    def close(self) -> None:
        """Lets go of the host memory. What is on the GPU is the device's to free."""
        self.captured = {}
        self._received = []

    def _bind(self, context: int, bucket: Bucket, pinned: NDArray[np.uint8]) -> Bound:
        region = bucket.lanes.start % len(self._received)
        logits = self._logits + region * self._region_bytes
        sent = PinnedBlock(self._sent_tensors, bucket.axes, pinned, self._sent_address)
        received = PinnedBlock(self._summaries, bucket.axes, self._received[region], self._received_address)
        inputs, axes, addresses = self._layout(bucket, sent.arrays)
        own = sent.addresses | received.addresses | {graph_io.LOGITS: logits}
        self._engine.bind(context, bucket.axes | axes, own | {**addresses})
        return Bound(bucket, context, sent, received, inputs, logits, received.arrays[graph_io.LOGIT_SUMS].data)
