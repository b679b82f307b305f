"""The `cuda` backend on Foredraft's kernels. One graph serves any batch, at any length of its sequences."""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial

from ..backend import ForwardInput, Limits, PassScores, has_images
from ..bundle import graph_io
from ..bundle.geometry import MOST_UNSETTLED, power_of_two
from ..bundle.held_file import TokenTable
from ..bundle.paging import MOST_SHARED_ROWS, SPARE_SEQUENCES
from ..cuda_kernels.launcher import Launcher
from ..gpu.backend import GpuBackend
from ..gpu.contexts import Arrays, Bound, Contexts
from ..gpu.engine import Axes, Bucket, Engine
from ..gpu.lane_states import LaneStates, SavedState
from ..states.saved import Resumed
from .gpu_pages import GpuPages
from .inputs import PagedInputs
from .pages import PagedCache, table_shape

_Parts = Mapping[int, ForwardInput]  # by sequence

_ONE_LANE = range(1)
_REPLAY_BUCKETS = (0, 4, MOST_UNSETTLED)  # few, since each has graphs of its own


def padded_rows(rows: int) -> int:
    """Rounds a pass's rows up to a bucket: 1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, and then steps of 128."""
    if rows <= 32:
        return power_of_two(rows)
    return rows + -rows % (16 if rows <= 64 else 32 if rows <= 128 else 64 if rows <= 256 else 128)


class GpuPagedBackend(GpuBackend):
    """Runs a paged graph on a GPU, with Foredraft's CUDA kernels.

    Sequences' parts share a launch as far as they fit `MOST_SHARED_ROWS`, and a longer chunk of a prompt has its own.
    Recurrent layers need a lane for each sequence, so there each lane is padded to the widest part.
    """

    def __init__(
        self,
        launcher: Launcher,
        engine: Engine,
        sequences: int,
        batched: bool,
        target: "GpuPagedBackend | None" = None,
        table: TokenTable | None = None,
    ) -> None:
        """With `batched`, sequences share passes. For a head, `target` is the backend whose hidden states it reads."""
        geometry = self._geometry = engine.geometry
        assert geometry.paging
        device = launcher.device
        super().__init__(device, geometry.vocabulary)
        spare = 0 if geometry.recurrence else SPARE_SEQUENCES  # a lane's state takes memory from the start
        self.limits = Limits.of(geometry, sequences, copies=True, spare_sequences=spare)
        self.per_pass = sequences if batched else 1
        self._lane_states = LaneStates(device, geometry, sequences) if geometry.recurrence else None
        if self._lane_states:
            self._lane_states.zero()
        new_group = partial(GpuPages, launcher, table_shape(geometry, sequences + spare))
        self.cache: PagedCache = PagedCache(geometry, new_group, self if geometry.recurrence else None)
        self.states = self.cache.states
        self.storage = None if geometry.recurrence else self.cache.whole
        self._read_caches: list[PagedCache] = [self.cache, *([target.cache] if target else [])]
        self._table = table
        self._kept = device.allocate(4)
        self._most_logits = MOST_SHARED_ROWS if self.per_pass > 1 else geometry.widest_pass
        widest = Bucket(_ONE_LANE, geometry.widest_prefill, self._most_logits, has_images=True)
        tallest = Bucket(range(min(self.per_pass, MOST_SHARED_ROWS)), 1, 1)
        self._contexts = Contexts(device, engine, self._layout, [widest.axes, tallest.axes], regions=1)

    def make_ready(self) -> None:
        """Captures every bucket of sequence 0, and of batches. Call it before any request.

        The widest bucket goes first, so that the others reuse its memory in the arena.
        """
        widths = sorted({padded_rows(rows) for rows in range(1, self._geometry.widest_prefill + 1)}, reverse=True)
        replays = _REPLAY_BUCKETS[::-1] if self._lane_states else (MOST_UNSETTLED,)
        buckets = [
            Bucket(_ONE_LANE, rows, self._padded_logits(rows), replayed=replayed)
            for rows in widths
            for replayed in replays
        ]
        with self._device:
            for bucket in buckets:
                bound = self._contexts.add(bucket)
                bound.inputs.write(())
                bound.inputs.write_resumed({0: Resumed()} if self._lane_states else {})
                self._run(bound)

    @property
    def cache_bytes(self) -> int:
        return self.cache.page_bytes_in_use

    def commit(self, seq_id: int, start: int, rows: Sequence[int]) -> None:
        self.cache.commit(seq_id, start, rows)

    def copy(self, source: int, destination: int, slots: int) -> None:
        self.cache.copy(source, destination, slots)

    def trim(self, seq_id: int, slots: int) -> None:
        self.cache.trim(seq_id, slots)

    def save(self, seq_id: int, rows: range) -> SavedState:
        """Returns a copy of a sequence's recurrent state.

        With `restore` and `slide`, this implements `StateBuffers`.
        """
        assert self._lane_states
        with self._device:
            return self._lane_states.save(seq_id)

    def restore(self, seq_id: int, saved: SavedState | None) -> None:
        assert self._lane_states
        self._lane_states.restore(seq_id, saved)

    def slide(self, seq_id: int, rows: range) -> None:
        raise ValueError("a recurrent state has no window")

    def _forward(self, passes: _Parts, resumed: Mapping[int, Resumed]) -> Mapping[int, PassScores]:
        self.cache.make_writable(passes)
        self._in_flight = True
        for cache in self._read_caches:
            cache.update_tables()
        if len(passes) == 1:
            return self._launch(passes, resumed)
        found: dict[int, PassScores] = {}
        latest: dict[int, PassScores] = {}
        resumed = dict(resumed)
        for group in self._groups(passes):
            found |= {seq_id: _copied(scores) for seq_id, scores in latest.items()}
            latest = self._launch(group, resumed)
            for seq_id in group if self._lane_states else ():  # from now on its lane holds what it has left unsettled
                end = group[seq_id].start + len(group[seq_id].tokens)
                resumed[seq_id] = resumed[seq_id]._replace(replayed=end - resumed[seq_id].settled)
        return found | latest

    def _groups(self, passes: _Parts) -> Iterator[_Parts]:
        """Divides the parts into groups that each share a launch.

        The group with the most logits goes last, where they need not be copied.
        """
        groups: list[dict[int, ForwardInput]] = []
        for seq_id, part in sorted(passes.items()):
            if group := next((each for each in groups if self._fits(each | {seq_id: part})), None):
                group[seq_id] = part
            else:
                groups.append({seq_id: part})
        return iter(sorted(groups, key=lambda group: sum(part.num_logits for part in group.values())))

    def _fits(self, parts: _Parts) -> bool:
        widths = [len(part.tokens) for part in parts.values()]
        if self._lane_states:
            return len(self._lanes_for(parts)) * padded_rows(max(widths)) <= MOST_SHARED_ROWS
        return sum(widths) <= MOST_SHARED_ROWS

    def _lanes_for(self, parts: _Parts) -> range:
        """Returns the lanes to run for these parts.

        There are few choices, since each needs captured graphs of its own.
        """
        last = max(parts)
        return range(last, last + 1) if len(parts) == 1 else range(min(power_of_two(last + 1), self.limits.sequences))

    def _padded_logits(self, rows: int) -> int:
        """Returns how many rows get logits in a bucket of `rows` rows.

        Each row of a shared launch may need them. A longer chunk of a prompt needs its last row's alone.
        """
        return min(rows, self._most_logits) if rows <= MOST_SHARED_ROWS else 1

    def _launch(self, parts: _Parts, resumed: Mapping[int, Resumed]) -> dict[int, PassScores]:
        bound = self._write_in_lanes(parts, resumed) if self._lane_states else self._write_end_to_end(parts)
        cold = not bound.warm
        self._run(bound)
        found = {}
        first = 0
        for seq_id, part in parts.items():
            found[seq_id] = self._scores(bound, slice(first, first + part.num_logits), cold)
            first += part.num_logits
        return found

    def _write_end_to_end(self, parts: _Parts) -> Bound:
        placed = []
        rows = 0
        for seq_id, part in parts.items():
            placed.append((rows, seq_id, part))
            rows += len(part.tokens)
        rows = padded_rows(rows)
        bound = self._bound(Bucket(_ONE_LANE, rows, self._padded_logits(rows), has_images=has_images(parts.values())))
        bound.inputs.write(placed)
        return bound

    def _write_in_lanes(self, parts: _Parts, resumed: Mapping[int, Resumed]) -> Bound:
        assert self.states
        lanes = self._lanes_for(parts)
        rows = padded_rows(max(len(part.tokens) for part in parts.values()))
        by_lane = [resumed.get(lane) or self.states.idle(lane) for lane in lanes]
        by_lane = [own if lane in parts else own._replace(folded=0) for lane, own in zip(lanes, by_lane, strict=True)]
        room = next(room for room in _REPLAY_BUCKETS if room >= max(each.replayed for each in by_lane))
        bucket = Bucket(lanes, rows, self._padded_logits(rows), replayed=room, has_images=has_images(parts.values()))
        bound = self._bound(bucket)
        bound.inputs.write([(lanes.index(seq_id) * rows, seq_id, part) for seq_id, part in parts.items()])
        bound.inputs.write_resumed(dict(enumerate(by_lane)))
        return bound

    def _bound(self, bucket: Bucket) -> Bound:
        return self._contexts.captured.get(bucket) or self._contexts.add(bucket)

    def _run(self, bound: Bound) -> None:
        """Runs a bound pass and waits for it. A new bucket's first pass runs uncaptured, and is captured afterwards."""
        is_new = not bound.warm
        self._start(bound)
        self._finish(bound)
        if is_new:
            self._contexts.capture(bound)

    def _layout(self, bucket: Bucket, arrays: Arrays) -> tuple[PagedInputs, Axes, dict[str, int]]:
        groups = [group for cache in self._read_caches for group in (cache.whole, cache.sliding)]
        axes: Axes = {}
        addresses = {graph_io.KEPT: self._kept}
        for tensor, group in zip(graph_io.page_tables(self._geometry), groups, strict=True):
            axes.update(zip(map(str, tensor.shape), group.shape, strict=True))
            addresses[tensor.name] = group.address
        if self._lane_states:
            addresses |= self._lane_states.addresses(bucket.lanes.start)
        return PagedInputs(arrays, self._table), axes, addresses


def _copied(scores: PassScores) -> PassScores:
    """Returns a copy of `scores` on the host, with all its logits, which the next launch can't overwrite."""
    logits = [scores.logits(row) for row in range(len(scores.top_ids))]
    return deepcopy(replace(scores, fetch=lambda row: logits[row]))
