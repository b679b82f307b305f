"""The KV caches and states of one model in a GPU's memory. Each sequence has a lane along the batch axis."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ..bundle.geometry import Geometry
from ..cuda import Box, Device
from ..gpu.lane_states import LaneStates, SavedState
from ..gpu.row_mover import RowMover
from .buckets import SPAN_STEP


class _Region(NamedTuple):
    """Tensors [B, kv heads, slots, head size], one after another."""

    address: int
    tensors: int
    resizable: bool


class _Copy(NamedTuple):
    """The arguments of `Device.copy_box`."""

    destination: Box
    source: Box
    width: int
    heads: int
    tensors: int = 1


class KvCache:
    """A TensorRT model's KV caches and states on the GPU, with a lane for each sequence.

    A pass takes neighbouring lanes, so sequences change lanes to leave no idle one between them. Where the graph reads
    all that it is given, keys and values are laid out for a `span` that follows the longest sequence. Both
    rearrangements go through a spare tensor, and are finished by the next call if one is interrupted.
    """

    def __init__(self, device: Device, geometry: Geometry, sequences: int) -> None:
        self._device = device
        self._geometry = geometry
        self._slot = geometry.row_bytes
        self._mover = RowMover(device)
        self.lanes = list(range(sequences))  # by sequence
        self.ends = [0] * sequences  # by sequence: how many of its slots are in use
        self.span = geometry.capacity  # slots of each head's keys and values
        self.pending: deque[_Copy] = deque()

        lane_bytes = geometry.kv_heads * geometry.capacity * self._slot
        self._size = max(geometry.tensors * sequences * lane_bytes, 1)  # Medusa has no cache
        self.address = device.allocate(self._size)
        resizable = 2 * geometry.layers if geometry.cache_in_blocks else 0
        regions = (
            _Region(self.address, resizable, True),
            _Region(self.address + resizable * sequences * lane_bytes, geometry.tensors - resizable, False),
        )
        self._regions = [region for region in regions if region.tensors]
        self._states = LaneStates(device, geometry, sequences, self._mover) if geometry.state_bytes else None
        spare = max(lane_bytes, self._states.widest if self._states else 0)
        self._spare = device.allocate(spare) if resizable or sequences > 1 else 0
        self.zero()

    @property
    def states(self) -> LaneStates:
        assert self._states, "it has neither recurrent nor sliding layers"
        return self._states

    def addresses(self, lane: int) -> list[int]:
        """Returns the address of each of `graph_io.pasts`, for a batch that begins at `lane`."""
        return [box.address for box in self._tensors(lane)]

    def save(self, seq_id: int, rows: range) -> SavedState:
        """Returns a copy of a sequence's state. With `restore` and `slide`, this implements `StateBuffers`."""
        with self._device:
            self.finish()
            return self.states.save(self.lanes[seq_id])

    def restore(self, seq_id: int, saved: SavedState | None) -> None:
        self.states.restore(self.lanes[seq_id], saved)

    def slide(self, seq_id: int, rows: range) -> None:
        self.states.slide(self.lanes[seq_id], rows)

    def gather(self, sequences: Collection[int]) -> None:
        """Gives these sequences the first lanes."""
        count = len(sequences)
        misplaced = [seq_id for seq_id in sequences if self.lanes[seq_id] >= count]
        idle = [seq_id for seq_id, lane in enumerate(self.lanes) if lane < count and seq_id not in sequences]
        for one, other in zip(misplaced, idle, strict=True):
            self._swap(one, other)

    def fit(self, span: int) -> None:
        """Lays keys and values out for a pass that needs `span` slots, and for what the other sequences hold."""
        longest = max(self.ends)
        if span > self.span:
            self._resize(span)
        elif span < self.span:  # with room to spare, or passes at the edge would resize back and forth
            shorter = self._geometry.span_holding(max(span, longest + SPAN_STEP + 1))
            if shorter < self.span:
                self._resize(shorter)

    def finish(self) -> None:
        """Queues what is left of a rearrangement. The last copy may be repeated without harm."""
        while self.pending:
            self._device.copy_box(*self.pending[0])
            self.pending.popleft()

    def store(self, seq_id: int, start: int, count: int, rows: Box) -> None:
        """Copies `count` of a sequence's `graph_io.NEW_ROWS` from `rows` into its cache, starting at slot `start`."""
        for region in self._regions:
            destination = self._box(region, self.lanes[seq_id]).after(start * self._slot)
            self._device.copy_box(destination, rows, count * self._slot, self._geometry.kv_heads, region.tensors)
            rows = rows.tensor(region.tensors)

    def move(self, seq_id: int, pairs: Sequence[tuple[int, int]], sliding_offset: int = 0) -> None:
        if self._geometry.sliding:
            lowered = [(source - sliding_offset, destination - sliding_offset) for source, destination in pairs]
            self.states.move(self.lanes[seq_id], lowered)
        for region in self._regions:
            box = self._box(region, self.lanes[seq_id])
            self._mover.move(box, region.tensors, self._geometry.kv_heads, self._slot, pairs)

    def copy(self, source: int, destination: int, slots: int) -> None:
        self.finish()
        for region in self._regions:
            ends = self._box(region, self.lanes[destination]), self._box(region, self.lanes[source])
            self._device.copy_box(*ends, slots * self._slot, self._geometry.kv_heads, region.tensors)
        self.ends[destination] = slots

    def zero(self) -> None:
        """Zeroes every lane. A masked slot is still multiplied by 0, so it must hold no NaN."""
        self._device.zero(self.address, self._size)
        if self._states:
            self._states.zero()

    def clear(self, seq_id: int) -> None:
        for box in self._tensors(self.lanes[seq_id]):
            self._device.zero(box.address, self._geometry.kv_heads * box.head_pitch)
        self.ends[seq_id] = 0

    def _swap(self, one: int, other: int) -> None:
        heads = self._geometry.kv_heads
        copies = []
        kept, moved = (self.ends[seq_id] * self._slot for seq_id in (other, one))
        for ours, theirs in zip(self._tensors(self.lanes[one]), self._tensors(self.lanes[other]), strict=True):
            spare = theirs._replace(address=self._spare)
            copies += [_Copy(spare, theirs, kept, heads), _Copy(theirs, ours, moved, heads)]
            copies.append(_Copy(ours, spare, kept, heads))
        if self._states:
            for ours, theirs in zip(*(self._states.tensors(self.lanes[each]) for each in (one, other)), strict=True):
                spare = theirs._replace(address=self._spare)
                swap = (spare, theirs), (theirs, ours), (ours, spare)
                copies += [_Copy(destination, source, ours.head_pitch, 1) for destination, source in swap]
        lanes = list(self.lanes)
        lanes[one], lanes[other] = lanes[other], lanes[one]
        self.lanes, self.pending = lanes, deque(copy for copy in copies if copy.width)  # in one step
        self.finish()

    def _resize(self, span: int) -> None:
        """Lays keys and values out for another `span`, in an order that overwrites nothing which has yet to move."""
        region = self._regions[0]
        by_lane = sorted(zip(self.lanes, self.ends, strict=True))
        parts = [(tensor, lane, end) for tensor in range(region.tensors) for lane, end in by_lane if end]
        copies = []
        for tensor, lane, end in reversed(parts) if span > self.span else parts:
            old, new = (self._box(region, lane, span=each).tensor(tensor) for each in (self.span, span))
            spare = old._replace(address=self._spare)
            width = min(end, self.span) * self._slot
            copies += [
                _Copy(spare, old, width, self._geometry.kv_heads),
                _Copy(new, spare, width, self._geometry.kv_heads),
            ]
        self.span, self.pending = span, deque(copies)  # in one step
        self.finish()

    def _tensors(self, lane: int) -> Iterator[Box]:
        return (self._box(region, lane).tensor(tensor) for region in self._regions for tensor in range(region.tensors))

    def _box(self, region: _Region, lane: int, span: int = 0) -> Box:
        """Returns a region's box for one lane, as keys and values are laid out now, or would be for `span`."""
        head_pitch = self._slot * ((span or self.span) if region.resizable else self._geometry.capacity)
        lane_bytes = self._geometry.kv_heads * head_pitch
        return Box(region.address + lane * lane_bytes, len(self.lanes) * lane_bytes, head_pitch)
