"""The TensorRT backend. A pass is one upload, the engine and one small download, replayed as a CUDA graph."""

import math
from collections.abc import Iterable, Mapping, Sequence

from ..backend import IDLE, ForwardInput, Limits, PassScores, has_images, moves
from ..bundle import graph_io
from ..bundle.geometry import Geometry
from ..bundle.held_file import TokenTable
from ..cuda import Box, Device
from ..gpu.backend import GpuBackend
from ..gpu.contexts import Arrays, Bound
from ..gpu.engine import Axes, Bucket, Widths
from ..gpu.pinned import size_of
from ..inputs import BatchInputs, PassInputs
from ..states.kinds import sliding_offset, states_of
from ..states.saved import Resumed
from . import buckets
from .buckets import SPAN_STEP, WIDEST_SHARED
from .contexts import FlexibleContexts
from .engine import Engine
from .kv_cache import KvCache

NAMES = ("tensorrt", "tensorrt-legacy")

# Requests take turns on a draft, where changing lanes at every turn would cost more than it saves. So a request counts
# as alone only once it has run this many passes in a row.
_PASSES_OF_A_LONE_DRAFT = 32


class TensorRtBackend(GpuBackend):
    """Runs a model's TensorRT engine, with a lane of the KV cache for each sequence.

    Only the sequences that have a part in a pass are in its batch. Prefill and wide trees run by themselves. A lone
    sequence moves to the first lane, whose buckets are all captured.
    """

    _contexts: FlexibleContexts

    def __init__(
        self,
        device: Device,
        engine: Engine,
        widths: Widths,
        sequences: int,
        batched: bool,
        target: "TensorRtBackend | None" = None,
        table: TokenTable | None = None,
    ) -> None:
        """With `batched`, sequences share passes. For a head, `target` is the backend whose hidden states it reads."""
        geometry = engine.geometry
        super().__init__(device, geometry.vocabulary)
        self.limits = Limits.of(geometry, sequences, copies=True)
        self.per_pass = sequences if batched else 1
        self.cache = KvCache(device, geometry, sequences)
        self.states = states_of(geometry, self.cache)
        self._engine = engine
        self._geometry = geometry
        self._widths = widths
        self._lone_rows = buckets.narrow_rows(widths, 1)
        self._sliding = geometry.sliding_geometry
        self._resizes = geometry.cache_in_blocks and geometry.layers > 0
        self._returns_rows = geometry.returned_tensors > 0
        self._returns_sliding_rows = self._sliding.returned_tensors > 0
        self._target_cache: KvCache | None = target.cache if target else None
        self._table = table
        largest = graph_io.largest_axes(geometry)
        batch = Bucket(range(sequences), WIDEST_SHARED, WIDEST_SHARED, geometry.capacity, has_images=True).axes
        self._contexts = FlexibleContexts(device, engine, self._layout, [largest, batch], regions=sequences)
        new_rows = graph_io.new_rows(geometry) + graph_io.new_rows(self._sliding)
        self._new_rows = {tensor.name: device.allocate(size_of([tensor], largest)) for tensor in new_rows}
        # `_find`'s results for captured buckets, so that a step of decoding need not work them out again.
        self._by_kind: dict[tuple[int, ...], tuple[Bound, PassScores]] = {}
        self._patience = 0 if batched else _PASSES_OF_A_LONE_DRAFT
        self._streak = (0, 0)  # the last sequence to run alone, and how many such passes it has had in a row

    @property
    def lone_buckets(self) -> list[Bucket]:
        """The buckets that a lone request decodes in."""
        return list(buckets.narrow_buckets(self._geometry, self._widths, [range(1)]))

    @property
    def shared_buckets(self) -> list[Bucket]:
        """The buckets that only several requests decode in: a target's batches, or a draft's other lanes."""
        further = range(1, self.limits.sequences)
        groups = [range(0 if self.per_pass > 1 else lane, lane + 1) for lane in further]
        return list(buckets.narrow_buckets(self._geometry, self._widths, groups))

    def make_ready(self, wanted: Iterable[Bucket]) -> None:
        """Captures the `wanted` buckets, and starts the flexible contexts for all other passes.

        Call it before any request.
        """
        geometry = self._geometry
        contexts = self._contexts
        with self._device:
            for bucket in wanted:
                self._lay_out(bucket)
                contexts.capture(self._rehearsed(contexts.add(bucket)))
            shapes = (2 * WIDEST_SHARED, 1), (geometry.widest_pass, geometry.widest_pass)
            wide = [Bucket(range(1), rows, logits, buckets.span_for(geometry, 0, rows)) for rows, logits in shapes]
            for bucket in (*wide, *self.lone_buckets, *self.shared_buckets):
                if bucket not in contexts.captured and not contexts.has_flexible(bucket):
                    self._lay_out(bucket)
                    self._rehearsed(contexts.flexible(bucket))
            self.cache.zero()
            self._device.synchronize()
        self._engine.save_kernels()

    def commit(self, seq_id: int, start: int, rows: Sequence[int]) -> None:
        if pairs := moves(start, rows):
            with self._device:
                self.cache.move(seq_id, pairs, sliding_offset(self.states, seq_id))

    def copy(self, source: int, destination: int, slots: int) -> None:
        with self._device:
            self.cache.copy(source, destination, slots)
        if self.states:
            self.states.share(source, destination, slots)

    def trim(self, seq_id: int, slots: int) -> None:
        """Discards all but a sequence's first `slots` slots. They stay allocated, but need no longer be moved."""
        self.cache.ends[seq_id] = min(self.cache.ends[seq_id], slots)
        if self.states:
            self.states.trim(seq_id, slots)

    def close(self) -> None:
        self._by_kind = {}
        super().close()

    def _settle(self) -> None:
        if self.cache.pending:
            self.cache.finish()

    def _layout(self, bucket: Bucket, arrays: Arrays) -> tuple[PassInputs | BatchInputs, Axes, dict[str, int]]:
        geometry = self._geometry
        cache = self.cache
        lanes = bucket.lanes
        addresses = dict(self._new_rows)
        for tensors in (graph_io.pasts(geometry), graph_io.presents(geometry)):
            addresses.update(zip((tensor.name for tensor in tensors), cache.addresses(lanes.start), strict=False))
        if geometry.state_bytes:
            addresses |= cache.states.addresses(lanes.start)
        if self._target_cache:
            names = [tensor.name for tensor in graph_io.target_states(geometry)]
            addresses.update(zip(names, self._target_cache.addresses(0)[-len(names) :], strict=True))
        inputs = PassInputs(arrays, self._table) if len(lanes) == 1 else BatchInputs(arrays, lanes, self._table)
        return inputs, {graph_io.TARGET_BATCH: len(cache.lanes)}, addresses

    def _lay_out(self, bucket: Bucket) -> None:
        """Sets the KV cache's span to the bucket's. The cache must be empty, since nothing is moved."""
        if self._resizes:
            self.cache.span = bucket.span

    def _rehearsed(self, bound: Bound) -> Bound:
        """Runs a bound context once on a dummy token, to warm it up, and returns it."""
        lanes = bound.bucket.lanes
        if len(lanes) == 1:
            bound.inputs.write(*IDLE)
        else:
            bound.inputs.write(dict.fromkeys(lanes, IDLE), {})
        self._contexts.enqueue(bound)
        self._device.synchronize()
        bound.warm = True
        return bound

    def _forward(self, passes: Mapping[int, ForwardInput], resumed: Mapping[int, Resumed]) -> Mapping[int, PassScores]:
        found: dict[int, PassScores] = {}
        if self.limits.sequences > 1:  # lanes change first, since each part's results lie in its lane's buffers
            narrow = {seq_id: part for seq_id, part in passes.items() if len(part.tokens) <= WIDEST_SHARED}
            if len(narrow) > 1:
                found = self._run_together(narrow, resumed)
            elif narrow:
                self._move_up_if_alone(*narrow)
        for seq_id, part in passes.items():
            if seq_id not in found:
                found[seq_id] = self._run_alone(seq_id, part, resumed.get(seq_id))
        return found

    def _move_up_if_alone(self, seq_id: int) -> None:
        last, count = self._streak
        count = count + 1 if last == seq_id else 1
        self._streak = seq_id, count
        if count > self._patience and self.cache.lanes[seq_id]:
            self.cache.gather([seq_id])

    def _run_alone(self, seq_id: int, part: ForwardInput, resumed: Resumed | None) -> PassScores:
        start, tokens, num_logits = part.start, part.tokens, part.num_logits
        cache = self.cache
        count = len(tokens)
        if self._resizes:
            self._fit({seq_id: part}, buckets.padded_rows(self._geometry, self._lone_rows, count, num_logits)[0])
        kind = (cache.lanes[seq_id], start // SPAN_STEP, count, num_logits, cache.span, has_images([part]))
        bound, scores = self._by_kind.get(kind) or self._find(kind)
        scores.cold = not bound.warm
        bound.inputs.write(*part)
        if resumed:
            bound.inputs.write_resumed(resumed)
        if self._target_cache:
            bound.sent.arrays[graph_io.TARGET_LANE][0] = self._target_cache.lanes[seq_id]
        self._run(bound, ((seq_id, part, resumed),))
        scores.finite = math.isfinite(sum(bound.logit_sums))
        if not scores.finite:
            cache.clear(seq_id)
        return scores

    def _run_together(
        self, passes: Mapping[int, ForwardInput], resumed: Mapping[int, Resumed]
    ) -> dict[int, PassScores]:
        cache = self.cache
        narrow = buckets.narrow_rows(self._widths, len(passes))
        rows, _ = buckets.padded_rows(self._geometry, narrow, max(len(part.tokens) for part in passes.values()), 1)
        if self._resizes:
            self._fit(passes, rows)
        cache.gather(passes)
        bucket = Bucket(range(len(passes)), rows, rows, cache.span, has_images=has_images(passes.values()))
        bound = self._contexts.captured.get(bucket) or self._contexts.flexible(bucket)
        cold = not bound.warm
        bound.inputs.write({cache.lanes[seq_id]: part for seq_id, part in passes.items()}, {})
        if resumed:
            bound.inputs.write_resumed({cache.lanes[seq_id]: resumed[seq_id] for seq_id in passes})
        self._run(bound, [(seq_id, part, resumed.get(seq_id)) for seq_id, part in passes.items()])

        found = {}
        first = 0
        for seq_id, part in passes.items():
            found[seq_id] = self._scores(bound, slice(first, first + part.num_logits), cold)
            if not found[seq_id].finite:
                cache.clear(seq_id)
            first += part.num_logits
        return found

    def _fit(self, passes: Mapping[int, ForwardInput], rows: int) -> None:
        for seq_id, part in passes.items():
            self.cache.ends[seq_id] = part.start
        self.cache.fit(buckets.span_for(self._geometry, max(part.start for part in passes.values()), rows))

    def _run(self, bound: Bound, parts: Sequence[tuple[int, ForwardInput, Resumed | None]]) -> None:
        """Runs a pass whose inputs are written, stores any rows that it returns, and waits for the summaries."""
        self._start(bound)
        for seq_id, part, resumed in parts:
            self.cache.ends[seq_id] = part.start + len(part.tokens)
            if self._returns_rows:
                self.cache.store(
                    seq_id, part.start, len(part.tokens), self._rows_of(self._geometry, bound.bucket, seq_id)
                )
            if resumed and self._returns_sliding_rows:
                rows = self._rows_of(self._sliding, bound.bucket, seq_id)
                self.cache.states.store(self.cache.lanes[seq_id], resumed.sliding_index, len(part.tokens), rows)
        if self._geometry.recurrence:
            self.cache.states.advance(bound.bucket.lanes)
        self._finish(bound)

    def _rows_of(self, geometry: Geometry, bucket: Bucket, seq_id: int) -> Box:
        """Where a sequence's part of `graph_io.new_rows` is."""
        head_pitch = bucket.rows * geometry.row_bytes
        lane_bytes = geometry.kv_heads * head_pitch
        place = bucket.lanes.index(self.cache.lanes[seq_id])
        return Box(
            self._new_rows[geometry.prefix + graph_io.NEW_ROWS] + place * lane_bytes,
            len(bucket.lanes) * lane_bytes,
            head_pitch,
        )

    def _find(self, kind: tuple[int, ...]) -> tuple[Bound, PassScores]:
        lane, stretch, count, num_logits, span, with_images = kind
        rows, scored_rows = buckets.padded_rows(self._geometry, self._lone_rows, count, num_logits)
        if not self._geometry.tree_mask:
            span = buckets.span_for(self._geometry, stretch * SPAN_STEP, rows)
        bucket = Bucket(range(lane, lane + 1), rows, scored_rows, span, has_images=bool(with_images))
        captured = self._contexts.captured.get(bucket)
        bound = captured or self._contexts.flexible(bucket)
        found = bound, self._scores(bound, slice(0, num_logits), cold=False)
        if captured:
            self._by_kind[kind] = found
        return found
