"""The backend for onnxruntime's GPU providers, with KV caches and logits in device memory."""

import itertools
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import ForedraftError
from ..backend import IDLE, Execution, Floats, ForwardInput, Limits, PassScores, has_images, moves, run_with_states
from ..bundle import graph_io
from ..bundle.geometry import MOST_UNSETTLED, power_of_two, span_for
from ..bundle.manifest import Graph
from ..states.kinds import sliding_offset, states_of
from ..states.saved import Resumed
from .gpu_buffers import Device, DeviceKvCache
from .gpu_runs import CapturedRun, Lanes, PassShape, PlainRun, Summaries, span_bucket
from .lasting_thread import on_gpu_thread, on_lasting_thread
from .providers import calling, one_line, open_session, turn_on

_logger = logging.getLogger("foredraft")
_CAPTURED = Execution(captured=True)
_REPLAY_BUCKETS = (0, 4, MOST_UNSETTLED)  # few, since each has graphs of its own
_READY_ROWS = (1, 2, 4, 8, 16)  # the buckets that steps of decoding use
_WORTH_CAPTURING = 64  # a shape is captured after this many passes. Until then it runs in a larger one that is ready


@dataclass
class _Batch:
    """The sequences that share their passes, and all that is bound to their KV cache."""

    cache: DeviceKvCache
    states: tuple[DeviceKvCache, Any] | None  # for a head: the target's KV cache, and its lane there as a device buffer
    captured: dict[PassShape, CapturedRun] = field(default_factory=dict)
    plain: dict[range, Any] = field(default_factory=dict)  # a binding, by its lanes
    ready: list[PassShape] = field(default_factory=list)  # the shapes that were captured at load, the smallest first
    wanted: Counter[PassShape] = field(default_factory=Counter)  # how often each shape was needed before its capture


class OrtGpuBackend:
    """Runs a graph of standard operators on `cuda` or `webgpu`.

    It pads a pass to a bucket's shape, and replays that bucket's captured graph. A wide prefill runs kernel by kernel.
    """

    storage = cache_bytes = backlog = None

    def __init__(
        self,
        folder: Path,
        graph: Graph,
        provider: str,
        sequences: int = 1,
        batched: bool = False,
        target: "OrtGpuBackend | None" = None,
        tensor_cores: bool = True,
    ) -> None:
        """With `batched`, sequences share passes. For a head, `target` is the backend whose hidden states it reads."""
        self.limits = Limits.of(graph.geometry, sequences, takes_trees=not graph.traced)
        self.per_pass = sequences if batched and not graph.traced else 1
        self.states = states_of(graph.geometry, self, turn_on(provider))
        self._geometry = graph.geometry
        self._source = graph.source
        self._provider = provider
        self._target = target
        self._calling = partial(calling, source=graph.source, backend=provider)
        self._batches: list[_Batch] = []
        self._fallback: str | None = None  # why nothing is captured
        self._execution = Execution()
        self._graph_ids = itertools.count(1)
        self._plain_widths: set[int] = set()  # the widths that have run uncaptured
        self._logit_buffers: dict[int, Any] = {}  # of captured runs, by rows
        self._logits: Any = None  # the last pass's, on the device
        self._downloaded: dict[int, Floats] = {}  # the rows of `_logits` that have been asked for
        with self._calling("load"):
            path = folder / graph.auxiliaries.get(provider, graph.graph)
            self._session = self._open_session(path, graph.traced, tensor_cores)
            self._device = Device(folder, graph, provider, self._session)
            self._plain = PlainRun(self._device, self._geometry, self._session)
        self.open(0)

    def reserve_memory(self) -> None:
        """Takes all the memory that it will need: every KV cache, and that of the largest pass. Call it first.

        CUDA's arena adds a region for each request that is larger than any before, and never merges them. So passes
        that grow with a prompt would take several times what the last of them does.
        """
        for seq_id in range(self.limits.sequences):
            self.open(seq_id)
        lanes = range(self.per_pass)
        shape = PassShape(lanes, self._geometry.widest_prefill, self._geometry.capacity, len(lanes))
        if self._geometry.recurrence:
            shape = shape._replace(replayed=MOST_UNSETTLED)
        with self._calling("run"):
            idle = Lanes(dict.fromkeys(lanes, IDLE), {}, dict.fromkeys(lanes, Resumed()))
            self._plain.run(self._bind(self._batches[0], lanes), shape, idle)

    def capture_ahead(self) -> None:
        """Captures the shapes that a lone request decodes in, so that its first answer is as fast as later ones.

        Call it before any request.
        """
        on_gpu_thread(self._capture_ahead)
        on_lasting_thread(self._capture_ahead)  # the main thread has graphs of its own
        self._batches[0].ready = sorted(self._batches[0].captured, key=lambda shape: shape[1:])

    def open(self, seq_id: int) -> None:
        if seq_id // self.per_pass == len(self._batches):
            with self._calling("load"):
                cache = DeviceKvCache(self._device, self._geometry, self.per_pass)
                self._batches.append(_Batch(cache, self._target_states(seq_id)))

    def forward(self, passes: Mapping[int, ForwardInput]) -> Mapping[int, PassScores]:
        if self._device.captures_per_thread and not self._fallback:  # and passes come from short-lived threads
            return on_lasting_thread(partial(run_with_states, self.states, passes, self._forward))
        return run_with_states(self.states, passes, self._forward)

    def commit(self, seq_id: int, start: int, rows: Sequence[int]) -> None:
        batch, lane = self._lane_of(seq_id)
        if pairs := moves(start, rows):
            with self._calling("move rows in the cache of"):
                batch.cache.move(lane, pairs)
                if self._geometry.sliding:
                    batch.cache.move(lane, moves(start - sliding_offset(self.states, seq_id), rows), sliding=True)

    def copy(self, source: int, destination: int, slots: int) -> None:
        raise ValueError("the mover copies within a sequence only")

    def trim(self, seq_id: int, slots: int) -> None:
        batch, lane = self._lane_of(seq_id)
        batch.cache.lengths[lane] = min(batch.cache.lengths[lane], slots)
        if self.states:
            self.states.trim(seq_id, slots)

    def save(self, seq_id: int, rows: range) -> list[Any]:
        """Returns a copy of a sequence's state. With `restore` and `slide`, this implements `StateBuffers`."""
        batch, lane = self._lane_of(seq_id)
        with self._calling("save the state of"):
            return batch.cache.save_state(lane)

    def restore(self, seq_id: int, saved: list[Any] | None) -> None:
        batch, lane = self._lane_of(seq_id)
        with self._calling("restore the state of"):
            batch.cache.restore_state(lane, saved)

    def slide(self, seq_id: int, rows: range) -> None:
        batch, lane = self._lane_of(seq_id)
        with self._calling("slide the window of"):
            batch.cache.move(lane, list(zip(rows, range(len(rows)), strict=True)), sliding=True)

    def last_pass(self) -> Execution:
        return self._execution

    def close(self) -> None:
        with turn_on(self._provider):
            self._batches = []
            self._logit_buffers = {}
            self._logits = self._session = None
            if self.states:
                self.states.close()
            self._plain.close()
            self._device.close()

    def _open_session(self, path: Path, traced: bool, tensor_cores: bool) -> Any:
        opened = partial(open_session, path, self._provider, None, tensor_cores=tensor_cores)
        if traced:
            self._fall_back("its graph is Optimum's, whose shapes change with every token")
        elif not self._geometry.capturable:
            self._fall_back("an earlier release exported it. Export it again for faster passes")
        else:
            try:
                return opened(capture=True)
            except ForedraftError as error:
                session = opened()  # this raises if capture was not the trouble
                self._fall_back(one_line(error.__cause__ or error))
                return session
        return opened(optimize=traced)

    def _fall_back(self, reason: str) -> None:
        self._fallback = reason
        self._execution = Execution(fallback=reason)
        _logger.warning("%s runs on %s without graph capture: %s.", self._source, self._provider, reason)

    def _capture_ahead(self) -> None:
        geometry = self._geometry
        batch = self._batches[0]
        replays = _REPLAY_BUCKETS if geometry.recurrence else (0,)
        with self._calling("run"):
            for span, rows, replayed in itertools.product(geometry.spans, _READY_ROWS, replays):
                if self._fallback:
                    break
                part = ForwardInput(min(span - rows, geometry.context) - 1, [0] * rows, [-1] * rows, rows)
                self._run(batch, Lanes({0: part}, {}, {0: Resumed(replayed=replayed)}))
            batch.cache.move(0, [(1, 0)])
        batch.cache.lengths[0] = 0

    def _ready_shape(self, batch: _Batch, shape: PassShape) -> PassShape:
        """Returns the shape to run a pass of `shape` in.

        That is a larger one that was captured at load, if any, until `shape` has been wanted often enough to repay its
        own capture.
        """
        if shape in batch.captured or batch.wanted[shape] >= _WORTH_CAPTURING:
            return shape
        batch.wanted[shape] += 1
        return next((ready for ready in batch.ready if ready.can_serve(shape)), shape)

    def _target_states(self, seq_id: int) -> tuple[DeviceKvCache, Any] | None:
        if self._target is None:
            return None
        self._target.open(seq_id)
        batch, lane = self._target._lane_of(seq_id)
        buffer = self._device.empty((1,), "int64")
        self._device.copy([self._device.on_host(np.array([lane], np.int64))], [buffer])
        return batch.cache, buffer

    def _lane_of(self, seq_id: int) -> tuple[_Batch, int]:
        return self._batches[seq_id // self.per_pass], seq_id % self.per_pass

    def _forward(self, passes: Mapping[int, ForwardInput], resumed: Mapping[int, Resumed]) -> Mapping[int, PassScores]:
        batch, _ = self._lane_of(next(iter(passes)))
        by_lane = {seq_id % self.per_pass: part for seq_id, part in passes.items()}
        lanes = Lanes(by_lane, {}, {seq_id % self.per_pass: own for seq_id, own in resumed.items()})
        scores = {}
        first = 0
        with self._calling("run"):
            self._downloaded = {}
            summaries, span, cold = self._run(batch, lanes)
            for seq_id, part in passes.items():
                own = slice(first, first + part.num_logits)
                finite = bool(np.isfinite(summaries[graph_io.LOGIT_SUMS][own]).all())
                if not finite:
                    batch.cache.clear(seq_id % self.per_pass, span)
                scores[seq_id] = PassScores.of(summaries, own, finite, cold, partial(self._row_of_logits, first))
                first = own.stop
        return scores

    def _run(self, batch: _Batch, lanes: Lanes) -> tuple[Summaries, int, bool]:
        """Runs a pass, captured if it can be. Returns the summaries, the span, and whether the pass was cold.

        `lanes` doesn't have the idle lanes yet.
        """
        rows = max(len(part.tokens) for part in lanes.passes.values())
        num_logits = sum(part.num_logits for part in lanes.passes.values())
        if self._fallback or rows > self._geometry.widest_pass or has_images(lanes.passes.values()):
            return self._run_plainly(batch, lanes, rows, num_logits)
        shape, every_lane = self._prepare(batch, lanes, power_of_two(rows), power_of_two(num_logits))
        shape = self._ready_shape(batch, shape)
        run = batch.captured.get(shape)
        cold = run is None or run.is_cold
        may_repeat = cold  # so far, nothing has run that can't run again
        try:
            run = run or self._new_captured_run(batch, shape)
            if cold and self._geometry.recurrence:
                run.capture(every_lane)
                may_repeat = False
            summaries = run.run(every_lane)
        except Exception as error:  # onnxruntime's exceptions share no base class
            if not may_repeat:
                raise
            batch.captured.pop(shape, None)
            # This raises if capture wasn't the trouble.
            summaries, span, _ = self._run_plainly(batch, lanes, rows, num_logits)
            self._fall_back(one_line(error))
            return summaries, span, True
        self._logits = run.logits
        self._execution = _CAPTURED
        return summaries, shape.span, cold

    def _run_plainly(self, batch: _Batch, lanes: Lanes, rows: int, num_logits: int) -> tuple[Summaries, int, bool]:
        shape, lanes = self._prepare(batch, lanes, rows, num_logits)
        if shape.lanes not in batch.plain:
            batch.plain[shape.lanes] = self._bind(batch, shape.lanes)
        summaries = self._plain.run(batch.plain[shape.lanes], shape, lanes)
        self._logits = self._plain.logits
        self._execution = Execution(fallback=self._fallback)
        cold = rows not in self._plain_widths  # kernels are compiled on first use
        self._plain_widths.add(rows)
        return summaries, shape.span, cold

    def _prepare(self, batch: _Batch, lanes: Lanes, rows: int, num_logits: int) -> tuple[PassShape, Lanes]:
        """Fits the KV cache to a pass. Returns its shape, and `lanes` with the idle ones."""
        geometry = self._geometry
        cache = batch.cache
        passes = lanes.passes
        bound = self._lanes_for(passes)
        for lane, part in passes.items():
            cache.lengths[lane] = part.start + len(part.tokens)
        end = max(part.start for part in passes.values()) + rows
        if not geometry.capturable:  # such a graph may write beyond the mask, to the spare slots after the context
            idle = {lane: geometry.context for lane in bound if lane not in passes}
            return PassShape(bound, rows, span_for(end), num_logits), lanes._replace(idle=idle)

        idle = {lane: min(cache.lengths[lane], geometry.context) for lane in bound if lane not in passes}
        end = max([end, *(slot + rows for slot in idle.values())])
        span = span_bucket(span_for(end), geometry.capacity)
        if self._device.resizes_cache:
            if not span <= cache.slots < 2 * span:  # so it doesn't change back and forth at a bucket's edge
                self._unbind(batch)
                cache.resize(span)
            span = cache.slots
        if not self.states:
            return PassShape(bound, rows, span, num_logits), lanes._replace(idle=idle)

        # Only the first batch has more than one lane, so an idle lane's number is its sequence's.
        resumed = {**lanes.resumed, **{lane: self.states.idle(lane) for lane in idle}}
        replayed = max(own.replayed for own in resumed.values())
        room = next(bucket for bucket in _REPLAY_BUCKETS if bucket >= replayed)
        return PassShape(bound, rows, span, num_logits, room), Lanes(passes, idle, resumed)

    def _lanes_for(self, passes: Mapping[int, ForwardInput]) -> range:
        """Returns the lanes of the KV cache to bind.

        There are few choices, since each needs captured graphs of its own.
        """
        if not self._device.has_addresses:
            return range(self.per_pass)
        last = max(passes)
        if len(passes) == 1:
            return range(last, last + 1)
        return range(min(power_of_two(last + 1), self.per_pass))

    def _new_captured_run(self, batch: _Batch, shape: PassShape) -> CapturedRun:
        if shape.num_logits not in self._logit_buffers:
            self._logit_buffers[shape.num_logits] = self._device.empty(
                (shape.num_logits, self._geometry.vocabulary), "float32"
            )
        binding = self._bind(batch, shape.lanes)
        logits = self._logit_buffers[shape.num_logits]
        run = CapturedRun(self._device, self._geometry, self._session, binding, shape, logits, next(self._graph_ids))
        batch.captured[shape] = run
        return run

    def _bind(self, batch: _Batch, lanes: range) -> Any:
        binding = self._session.io_binding()
        batch.cache.bind(binding, lanes)
        if batch.states:
            target_cache, lane = batch.states
            target_cache.lend_states(graph_io.target_states(self._geometry), binding)
            binding.bind_ortvalue_input(graph_io.TARGET_LANE, lane)
        return binding

    def _unbind(self, batch: _Batch) -> None:
        batch.plain.clear()
        while batch.captured:
            _, run = batch.captured.popitem()
            self._session.release_captured_graph(run.graph_id)

    def _row_of_logits(self, first: int, row: int) -> Floats:
        row += first
        if row not in self._downloaded:
            with self._calling("read the logits of"):
                self._downloaded.update(self._device.download_rows(self._logits, row))
        return self._downloaded[row]
