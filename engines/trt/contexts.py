"""One engine's execution contexts, and the buffers that they are bound to.

Making a context and compiling its shapes takes up to seconds, so all are made while the bundle loads. A captured one
serves a single bucket, since changing it would spoil its CUDA graph. Every other pass reshapes a flexible one, whose
kernels are launched one by one, and for which TensorRT-RTX compiles each new shape in the background.
"""

import logging
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backend import Execution
from ..bundle import graph_io
from ..bundle.held_file import TokenTable
from ..cuda import Device
from ..inputs import BatchInputs, PassInputs
from .buckets import WIDEST_SHARED, Bucket, profile_for
from .cache.kv_cache import KvCache
from .engine import Engine
from .pinned import PinnedBlock, size_of

_NOT_CAPTURED = "TensorRT could not capture a pass as a CUDA graph, so its kernels are launched one by one"


@dataclass
class Bound:
    """An execution context that is bound to one bucket's shapes and lanes, and its pinned memory."""

    bucket: Bucket
    context: int
    sent: PinnedBlock
    received: PinnedBlock
    inputs: Any  # `PassInputs` for one sequence, else `BatchInputs`
    logit_sums: memoryview
    warm: bool = False  # its shapes have been run
    graph: Any = None
    execution: Execution = field(default_factory=Execution)


@dataclass
class _Flexible:
    context: int
    pinned: NDArray[np.uint8]
    bound: Bound | None = None


class Contexts:
    def __init__(
        self, device: Device, engine: Engine, cache: KvCache, target_cache: KvCache | None, table: TokenTable | None
    ) -> None:
        """A head is given the `target_cache` whose states it reads."""
        sizes = self._sizes = engine.sizes
        self._device = device
        self._engine = engine
        self._cache = cache
        self._target_cache = target_cache
        self._table = table
        lanes = len(cache.lanes)

        self._sent_tensors = graph_io.step_inputs(sizes) + tuple(
            tensor for tensor in graph_io.inputs(sizes) if tensor.name == graph_io.TARGET_LANE
        )
        self._summaries = graph_io.summaries(sizes)
        largest = graph_io.largest_axes(sizes)
        # Each lane has its own rows of logits, so that a pass that is split overwrites none. A batch takes the first.
        self._lane_logits = 4 * sizes.widest_pass * sizes.vocabulary
        self._logits = device.allocate(lanes * self._lane_logits)
        new_rows = graph_io.new_rows(sizes) + graph_io.new_rows(sizes.sliding_geometry)
        self.new_rows = {tensor.name: device.allocate(size_of([tensor], largest)) for tensor in new_rows}
        batch = Bucket(range(lanes), WIDEST_SHARED, WIDEST_SHARED, sizes.capacity).axes
        self._most_sent = max(size_of(self._sent_tensors, axes) for axes in (largest, batch))
        received = max(size_of(self._summaries, axes) for axes in (largest, batch))
        self._sent_address = device.allocate(self._most_sent)
        self._received_address = device.allocate(received)
        self._received = [device.allocate_pinned(received) for _ in range(lanes)]

        self.captured: dict[Bucket, Bound] = {}
        self._flexible: dict[tuple[int, int], _Flexible] = {}  # see `_flexible_key`
        self._shapes_run: set[tuple[int, ...]] = set()  # on flexible contexts
        self._warned = False

    def logits_of(self, lane: int) -> int:
        """The address of the logits of a pass whose first lane is this one."""
        return self._logits + lane * self._lane_logits

    def add(self, bucket: Bucket) -> Bound:
        """A context for this bucket alone. Run it once, and then `capture` it."""
        pinned = self._device.allocate_pinned(size_of(self._sent_tensors, bucket.axes))
        return self._bind(self._engine.add_context(profile_for(self._sizes, bucket), captured=True), bucket, pinned)

    def capture(self, bound: Bound) -> None:
        """TensorRT settles a new shape on its first run, which therefore can't be the one that is captured."""
        capturable = self._engine.can_capture(bound.context)
        if capturable and (found := self._device.capture(partial(self.enqueue, bound))):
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

    def flexible(self, bucket: Bucket) -> Bound:
        """The flexible context that serves this bucket, bound to it."""
        key = self._flexible_key(bucket)
        if key not in self._flexible:
            pinned = self._device.allocate_pinned(self._most_sent)
            self._flexible[key] = _Flexible(self._engine.add_context(key[0], captured=False), pinned)
        flexible = self._flexible[key]
        if flexible.bound is None or flexible.bound.bucket != bucket:
            flexible.bound = None  # a failure below must not leave a stale match
            flexible.bound = self._bind(flexible.context, bucket, flexible.pinned)
            shape = len(bucket.lanes), bucket.rows, bucket.num_logits, bucket.span
            flexible.bound.warm = shape in self._shapes_run
            self._shapes_run.add(shape)
        return flexible.bound

    def has_flexible(self, bucket: Bucket) -> bool:
        return self._flexible_key(bucket) in self._flexible

    def enqueue(self, bound: Bound) -> None:
        self._device.upload(bound.sent.address, bound.sent.block)
        self._engine.enqueue(bound.context)
        self._device.download(bound.received.block, bound.received.address)

    def close(self) -> None:
        """Lets go of the host memory. What is on the GPU is the device's to free."""
        self.captured = {}
        self._flexible = {}
        self._received = []

    def _flexible_key(self, bucket: Bucket) -> tuple[int, int]:
        """Its profile and its width. Each narrow width has a context, since steps of decoding alternate among them."""
        return profile_for(self._sizes, bucket), min(bucket.rows, WIDEST_SHARED + 1)

    def _bind(self, context: int, bucket: Bucket, pinned: NDArray[np.uint8]) -> Bound:
        sizes = self._sizes
        cache = self._cache
        lane = bucket.lanes.start
        axes = bucket.axes | {graph_io.TARGET_BATCH: len(cache.lanes)}
        sent = PinnedBlock(self._sent_tensors, axes, pinned, self._sent_address)
        received = PinnedBlock(self._summaries, axes, self._received[lane], self._received_address)
        addresses = sent.addresses | received.addresses | self.new_rows | {graph_io.LOGITS: self.logits_of(lane)}
        for tensors in (graph_io.pasts(sizes), graph_io.presents(sizes)):
            addresses.update(zip((tensor.name for tensor in tensors), cache.addresses(lane), strict=False))
        if sizes.state_bytes:
            addresses |= cache.states.addresses(lane)
        if self._target_cache:
            names = [tensor.name for tensor in graph_io.target_states(sizes)]
            addresses.update(zip(names, self._target_cache.addresses(0)[-len(names) :], strict=True))
        self._engine.bind(context, {tensor.name: tensor.sized(axes) for tensor in graph_io.inputs(sizes)}, addresses)
        table = self._table
        inputs = (
            PassInputs(sent.arrays, table) if len(bucket.lanes) == 1 else BatchInputs(sent.arrays, bucket.lanes, table)
        )
        return Bound(bucket, context, sent, received, inputs, received.arrays[graph_io.LOGIT_SUMS].data)
