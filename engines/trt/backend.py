"""The TensorRT backend. A pass is one upload, the engine and one small download, replayed as a CUDA graph."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backend import Execution, Floats, ForwardInput, Limits, PassScores, moves, run_with_states
from ..bundle import graph_io
from ..bundle.geometry import Geometry
from ..cuda import Box, Device
from ..inputs import BatchInputs, PassInputs
from ..states.kinds import sliding_offset, states_of
from ..states.saved import Resumed
from . import buckets
from .buckets import SPAN_STEP, WIDEST_SHARED, Bucket
from .cache.kv_cache import KvCache
from .engine import Engine
from .pinned import PinnedBlock, size_of

NAMES = ("tensorrt", "tensorrt-legacy")

_LOG = logging.getLogger("foredraft")
_NOT_CAPTURED = "TensorRT could not capture a pass as a CUDA graph, so its kernels are launched one by one"


@dataclass
class _Prepared:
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


class TensorRtBackend:
    """Only the sequences that have a part in a pass are in its batch. Prefill and wide trees run by themselves."""

    def __init__(
        self,
        device: Device,
        engine: Engine,
        sequences: int,
        target: "TensorRtBackend | None" = None,
        table: NDArray[Any] | None = None,
    ) -> None:
        """`device` owns all that this allocates. A head is given the `target` whose states it reads."""
        sizes = engine.sizes
        self.limits = Limits.of(sizes, sequences, copies=True)
        self.per_pass = 1 if target else sequences
        self.cache = KvCache(device, sizes, sequences)
        self.states = states_of(sizes, self.cache)
        self._table = table
        self._device = device
        self._engine = engine
        self._sizes = sizes
        self._sliding = sizes.sliding_geometry
        self._resizes = sizes.cache_in_blocks and sizes.layers > 0
        self._returns_rows = sizes.returned_sheets > 0
        self._returns_sliding_rows = self._sliding.returned_sheets > 0
        self._target_cache: KvCache | None = target.cache if target else None

        self._sent_tensors = graph_io.step_inputs(sizes) + tuple(
            tensor for tensor in graph_io.inputs(sizes) if tensor.name == graph_io.TARGET_LANE
        )
        self._summaries = graph_io.summaries(sizes)
        largest = graph_io.largest_axes(sizes)
        # Each lane has its own rows of logits, so that a pass that is split overwrites none. A batch takes the first.
        self._row = device.allocate_pinned(4 * sizes.vocabulary).view(np.float32)
        self._lane_logits = sizes.widest_pass * self._row.nbytes
        self._logits_address = device.allocate(sequences * self._lane_logits)
        new_rows = graph_io.new_rows(sizes) + graph_io.new_rows(self._sliding)
        self._new_rows = {tensor.name: device.allocate(size_of([tensor], largest)) for tensor in new_rows}
        sent = size_of(self._sent_tensors, largest)
        received = size_of(self._summaries, {graph_io.SCORED: max(sequences * WIDEST_SHARED, sizes.widest_pass)})
        self._sent_address = device.allocate(sent)
        self._received_address = device.allocate(received)
        self._received = [device.allocate_pinned(received) for _ in range(sequences)]
        self._prefill_sent = device.allocate_pinned(sent)

        prefill = Bucket(range(1), sizes.widest_prefill, 1, sizes.capacity)
        self._prefill_context = engine.add_context(buckets.profile_for(sizes, prefill), captured=False)
        self._prefill: _Prepared | None = None
        self._prefilled: set[tuple[int, int]] = set()
        self._prepared: dict[Bucket, _Prepared] = {}
        self._by_kind: dict[tuple[int, ...], tuple[_Prepared, PassScores]] = {}  # so that a step works nothing out
        self._in_flight = False
        self._last = Execution()
        self._warned = False

    def open(self, seq_id: int) -> None:
        """Every KV cache is allocated from the start."""

    def forward(self, passes: Mapping[int, ForwardInput]) -> Mapping[int, PassScores]:
        with self._device:
            if self._in_flight:  # an interrupted pass may still be reading what is written next
                self._device.synchronize()
            if self.cache.pending:
                self.cache.finish()
            return run_with_states(self.states, passes, self._forward)

    def commit(self, seq_id: int, start: int, rows: Sequence[int]) -> None:
        if pairs := moves(start, rows):
            with self._device:
                self.cache.move(seq_id, pairs, sliding_offset(self.states, seq_id))

    def copy(self, source: int, place: int, slots: int) -> None:
        with self._device:
            self.cache.copy(source, place, slots)
        if self.states:
            self.states.share(source, place, slots)

    def trim(self, seq_id: int, slots: int) -> None:
        """The memory stays allocated, but those slots need no longer be moved."""
        self.cache.ends[seq_id] = min(self.cache.ends[seq_id], slots)
        if self.states:
            self.states.trim(seq_id, slots)

    def last_pass(self) -> Execution:
        return self._last

    def close(self) -> None:
        """Lets go of the host memory. What is on the GPU is the device's to free."""
        self._prepared = {}
        self._by_kind = {}
        self._prefill = None
        self._received = []
        self._prefill_sent = np.empty(0, np.uint8)

    def _forward(self, passes: Mapping[int, ForwardInput], resumed: Mapping[int, Resumed]) -> Mapping[int, PassScores]:
        found: dict[int, PassScores] = {}
        if len(passes) > 1:
            narrow = {seq_id: part for seq_id, part in passes.items() if len(part.tokens) <= WIDEST_SHARED}
            if len(narrow) > 1:
                found = self._run_together(narrow, resumed)
        for seq_id, part in passes.items():
            if seq_id not in found:
                found[seq_id] = self._run_alone(seq_id, part, resumed.get(seq_id))
        return found

    def _run_alone(self, seq_id: int, part: ForwardInput, resumed: Resumed | None) -> PassScores:
        start, tokens, _, num_logits, _ = part
        cache = self.cache
        count = len(tokens)
        if self._resizes:
            self._fit({seq_id: part}, buckets.padded_rows(self._sizes, count, num_logits)[0])
        kind = (cache.lanes[seq_id], start // SPAN_STEP, count, num_logits, cache.span)
        prepared, scores = self._by_kind.get(kind) or self._find(kind)
        scores.cold = not prepared.warm
        prepared.inputs.write(*part)
        if resumed:
            prepared.inputs.write_resumed(resumed)
        if self._target_cache:
            prepared.sent.arrays[graph_io.TARGET_LANE][0] = self._target_cache.lanes[seq_id]
        self._run(prepared, ((seq_id, part, resumed),))
        scores.finite = math.isfinite(sum(prepared.logit_sums))
        if not scores.finite:
            cache.clear(seq_id)
        return scores

    def _run_together(
        self, passes: Mapping[int, ForwardInput], resumed: Mapping[int, Resumed]
    ) -> dict[int, PassScores]:
        cache = self.cache
        rows, _ = buckets.padded_rows(self._sizes, max(len(part.tokens) for part in passes.values()), 1)
        if self._resizes:
            self._fit(passes, rows)
        cache.gather(passes)
        prepared = self._prepare(Bucket(range(len(passes)), rows, rows, cache.span))
        cold = not prepared.warm
        prepared.inputs.write({cache.lanes[seq_id]: part for seq_id, part in passes.items()}, {})
        if resumed:
            prepared.inputs.write_resumed({cache.lanes[seq_id]: resumed[seq_id] for seq_id in passes})
        self._run(prepared, [(seq_id, part, resumed.get(seq_id)) for seq_id, part in passes.items()])

        found = {}
        first = 0
        for seq_id, part in passes.items():
            own = slice(first, first + part.num_logits)
            finite = math.isfinite(sum(prepared.logit_sums[own]))
            if not finite:
                cache.clear(seq_id)
            fetch = partial(self._logits, self._logits_address + first * self._row.nbytes)
            found[seq_id] = PassScores.of(prepared.received.arrays, own, finite, cold, fetch)
            first = own.stop
        return found

    def _fit(self, passes: Mapping[int, ForwardInput], rows: int) -> None:
        for seq_id, part in passes.items():
            self.cache.ends[seq_id] = part.start
        self.cache.fit(buckets.span_for(self._sizes, max(part.start for part in passes.values()), rows))

    def _run(self, prepared: _Prepared, parts: Sequence[tuple[int, ForwardInput, Resumed | None]]) -> None:
        """Runs what has been written to its inputs, and waits for the summaries."""
        device = self._device
        self._in_flight = True
        if prepared.graph is not None:
            device.launch(prepared.graph)
        else:
            self._enqueue(prepared)
        for seq_id, part, resumed in parts:
            self.cache.ends[seq_id] = part.start + len(part.tokens)
            if self._returns_rows:
                self.cache.store(
                    seq_id, part.start, len(part.tokens), self._rows_of(self._sizes, prepared.bucket, seq_id)
                )
            if resumed and self._returns_sliding_rows:
                rows = self._rows_of(self._sliding, prepared.bucket, seq_id)
                self.cache.states.store(self.cache.lanes[seq_id], resumed.sliding_index, len(part.tokens), rows)
        if self._sizes.recurrence:
            self.cache.states.advance(prepared.bucket.lanes)
        device.synchronize()
        self._in_flight = False
        # TensorRT settles a new shape on its first run, which therefore can't be the one that is captured.
        if not prepared.warm and not prepared.bucket.is_prefill:
            self._capture(prepared)
        prepared.warm = True
        self._last = prepared.execution

    def _rows_of(self, sizes: Geometry, bucket: Bucket, seq_id: int) -> Box:
        """Where a sequence's part of `graph_io.new_rows` is."""
        head_pitch = bucket.rows * sizes.row_bytes
        lane_bytes = sizes.kv_heads * head_pitch
        place = bucket.lanes.index(self.cache.lanes[seq_id])
        return Box(
            self._new_rows[sizes.prefix + graph_io.NEW_ROWS] + place * lane_bytes,
            len(bucket.lanes) * lane_bytes,
            head_pitch,
        )

    def _capture(self, prepared: _Prepared) -> None:
        capturable = self._engine.can_capture(prepared.context)
        if capturable and (found := self._device.capture(partial(self._enqueue, prepared))):
            prepared.execution = Execution(captured=True, kernels=found.kernels)
            prepared.graph = found.executable
            return
        prepared.execution = Execution(fallback=_NOT_CAPTURED)
        if not self._warned:
            self._warned = True
            _LOG.warning("%s. Decoding is slower, and its results are the same.", _NOT_CAPTURED)

    def _logits(self, first: int, row: int) -> Floats:
        with self._device as device:
            device.download(self._row, first + row * self._row.nbytes)
            device.synchronize()
        return self._row.copy()

    def _enqueue(self, prepared: _Prepared) -> None:
        self._device.upload(prepared.sent.address, prepared.sent.block)
        self._engine.enqueue(prepared.context)
        self._device.download(prepared.received.block, prepared.received.address)

    def _find(self, kind: tuple[int, ...]) -> tuple[_Prepared, PassScores]:
        lane, stretch, count, num_logits, span = kind
        rows, scored_rows = buckets.padded_rows(self._sizes, count, num_logits)
        if not self._sizes.tree_mask:
            span = buckets.span_for(self._sizes, stretch * SPAN_STEP, rows)
        prepared = self._prepare(Bucket(range(lane, lane + 1), rows, scored_rows, span))
        fetch = partial(self._logits, self._logits_address + lane * self._lane_logits)
        found = prepared, PassScores.of(prepared.received.arrays, slice(num_logits), True, False, fetch)
        if not prepared.bucket.is_prefill:
            self._by_kind[kind] = found
        return found

    def _prepare(self, bucket: Bucket) -> _Prepared:
        """Prefill reshapes one context. Other buckets get their own, since changing one spoils its CUDA graph."""
        if bucket.is_prefill:
            if self._prefill is None or self._prefill.bucket != bucket:
                self._prefill = None  # a failure below must not leave a stale match
                self._prefill = self._bind(self._prefill_context, bucket, self._prefill_sent)
                self._prefill.warm = (bucket.rows, bucket.span) in self._prefilled
                self._prefilled.add((bucket.rows, bucket.span))
            return self._prefill
        if bucket not in self._prepared:
            pinned = self._device.allocate_pinned(size_of(self._sent_tensors, bucket.axes))
            context = self._engine.add_context(buckets.profile_for(self._sizes, bucket), captured=True)
            self._prepared[bucket] = self._bind(context, bucket, pinned)
        return self._prepared[bucket]

    def _bind(self, context: int, bucket: Bucket, pinned: NDArray[np.uint8]) -> _Prepared:
        sizes = self._sizes
        lane = bucket.lanes.start
        axes = bucket.axes | {graph_io.TARGET_BATCH: self.limits.sequences}
        sent = PinnedBlock(self._sent_tensors, axes, pinned, self._sent_address)
        received = PinnedBlock(self._summaries, axes, self._received[lane], self._received_address)
        addresses = sent.addresses | received.addresses | self._new_rows
        addresses[graph_io.LOGITS] = self._logits_address + lane * self._lane_logits
        for tensors in (graph_io.pasts(sizes), graph_io.presents(sizes)):
            addresses.update(zip((tensor.name for tensor in tensors), self.cache.addresses(lane), strict=False))
        if self.states:
            addresses |= self.cache.states.addresses(lane)
        if self._target_cache:
            names = [tensor.name for tensor in graph_io.target_states(sizes)]
            addresses.update(zip(names, self._target_cache.addresses(0)[-len(names) :], strict=True))
        self._engine.bind(context, {tensor.name: tensor.sized(axes) for tensor in graph_io.inputs(sizes)}, addresses)
        table = self._table
        inputs = (
            PassInputs(sent.arrays, table) if len(bucket.lanes) == 1 else BatchInputs(sent.arrays, bucket.lanes, table)
        )
        return _Prepared(bucket, context, sent, received, inputs, received.arrays[graph_io.LOGIT_SUMS].data)
