"""The KV caches and recurrent states of one model in a GPU's memory. Each sequence has a lane along the batch axis."""

import math
import weakref
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ...bundle import graph_io
from ...cuda import Box, Device
from ..buckets import SPAN_STEP
from .row_mover import RowMover


class _Region(NamedTuple):
    """Tensors [B, kv heads, slots, head size], one after another. Each is a sheet."""

    address: int
    sheets: int
    resizable: bool


class _Copy(NamedTuple):
    """The arguments of `Device.copy_box`."""

    place: Box
    source: Box
    width: int
    heads: int
    sheets: int = 1


class _SavedState:
    """An allocation, which goes back to `free` with the last reference."""

    def __init__(self, address: int, free: list[int]) -> None:
        self.address = address
        weakref.finalize(self, free.append, address)


class KvCache:
    """A pass takes neighbouring lanes, so sequences change lanes to leave no idle one between them.

    Where the graph reads all that it is given, keys and values are laid out for a `span` that follows the longest
    sequence. Both rearrangements go through a spare sheet, and are finished by the next call if one is interrupted.
    """

    def __init__(self, device: Device, sizes: graph_io.Geometry, sequences: int) -> None:
        self._device = device
        self._sizes = sizes
        self._slot = sizes.head_size * graph_io.ITEM_BYTES[sizes.cache_type]
        self._mover = RowMover(device)
        self.lanes = list(range(sequences))  # by sequence
        self.ends = [0] * sequences  # by sequence: no later slot is of use
        self.span = sizes.capacity  # slots of each head's keys and values
        self.pending: deque[_Copy] = deque()

        lane_bytes = sizes.kv_heads * sizes.capacity * self._slot
        size = max(sizes.sheets * sequences * lane_bytes, 1)  # Medusa has no cache
        self.address = device.allocate(size)
        device.zero(self.address, size)
        resizable = 2 * sizes.layers if sizes.cache_in_blocks else 0
        regions = (
            _Region(self.address, resizable, True),
            _Region(self.address + resizable * sequences * lane_bytes, sizes.sheets - resizable, False),
        )
        self._regions = [region for region in regions if region.sheets]
        self._spare = device.allocate(lane_bytes) if resizable or sequences > 1 else 0

        # Two kinds of recurrent tensor, each with a sheet for a layer. No output may be an input, so a pass writes
        # to the second allocation.
        self._recurrent_layers = sizes.recurrence.layers if sizes.recurrence else 0
        firsts = graph_io.recurrent_pasts(sizes)[:: self._recurrent_layers or 1]
        self._recurrent_widths = [4 * math.prod(tensor.sized({graph_io.BATCH: 1})) for tensor in firsts]
        size = sequences * sizes.recurrent_bytes
        self._pasts, self._presents = (device.allocate(size) if size else 0 for _ in range(2))
        self._free_states: list[int] = []

    def addresses(self, lane: int) -> list[int]:
        """Of each of `graph_io.pasts`, for a batch that begins at `lane`."""
        return [box.address for box in self._sheets(lane)]

    def recurrent_addresses(self, lane: int) -> list[int]:
        """Likewise of `graph_io.recurrent_pasts`, and then of `recurrent_presents`."""
        boxes = [box for side in (self._pasts, self._presents) for box in self._state_at(side, lane)]
        return [box.sheet(layer).address for box in boxes for layer in range(self._recurrent_layers)]

    def advance(self, lanes: range) -> None:
        """After a pass of these lanes, its recurrent presents become the pasts."""
        pasts, presents = (self._state_at(side, lanes.start) for side in (self._pasts, self._presents))
        for copy in self._state_copies(pasts, presents):
            self._device.copy_box(*copy._replace(heads=len(lanes)))

    def save(self, seq_id: int) -> _SavedState:
        """This and `restore` make it the `StateBuffers` of its recurrent states."""
        with self._device as device:
            self.finish()
            free = self._free_states
            saved = _SavedState(free.pop() if free else device.allocate(self._sizes.recurrent_bytes), free)
            live = self._state_at(self._pasts, self.lanes[seq_id])
            for copy in self._state_copies(self._state_at(saved.address, 0, lanes=1), live):
                device.copy_box(*copy)
        return saved

    def restore(self, seq_id: int, saved: _SavedState | None) -> None:
        live = self._state_at(self._pasts, self.lanes[seq_id])
        if saved:
            for copy in self._state_copies(live, self._state_at(saved.address, 0, lanes=1)):
                self._device.copy_box(*copy)
            return
        for box in live:
            for layer in range(self._recurrent_layers):
                self._device.zero(box.sheet(layer).address, box.head_pitch)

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
            self._resize(span, longest)
        elif 2 * (longest + SPAN_STEP) <= self.span:  # not at once, or a rollback at the edge would resize twice
            while span < longest:
                span *= 2
            if span < self.span:
                self._resize(span, longest)

    def finish(self) -> None:
        """Queues what is left of a rearrangement. The last copy may be repeated without harm."""
        while self.pending:
            self._device.copy_box(*self.pending[0])
            self.pending.popleft()

    def store(self, seq_id: int, start: int, count: int, rows: Box) -> None:
        """Takes `count` of the sequence's `graph_io.NEW_ROWS`, which are at `rows`."""
        for region in self._regions:
            place = self._box(region, self.lanes[seq_id]).after(start * self._slot)
            self._device.copy_box(place, rows, count * self._slot, self._sizes.kv_heads, region.sheets)
            rows = rows.sheet(region.sheets)

    def move(self, seq_id: int, pairs: Sequence[tuple[int, int]]) -> None:
        for region in self._regions:
            box = self._box(region, self.lanes[seq_id])
            self._mover.move(box, region.sheets, self._sizes.kv_heads, self._slot, pairs)

    def copy(self, source: int, place: int, slots: int) -> None:
        self.finish()
        for region in self._regions:
            ends = self._box(region, self.lanes[place]), self._box(region, self.lanes[source])
            self._device.copy_box(*ends, slots * self._slot, self._sizes.kv_heads, region.sheets)
        self.ends[place] = slots

    def clear(self, seq_id: int) -> None:
        for box in self._sheets(self.lanes[seq_id]):
            self._device.zero(box.address, self._sizes.kv_heads * box.head_pitch)
        self.ends[seq_id] = 0

    def _swap(self, one: int, other: int) -> None:
        heads = self._sizes.kv_heads
        copies = []
        kept, moved = (self.ends[seq_id] * self._slot for seq_id in (other, one))
        for ours, theirs in zip(self._sheets(self.lanes[one]), self._sheets(self.lanes[other]), strict=True):
            spare = theirs._replace(address=self._spare)
            copies += [_Copy(spare, theirs, kept, heads), _Copy(theirs, ours, moved, heads)]
            copies.append(_Copy(ours, spare, kept, heads))
        our_state, their_state = (self._state_at(self._pasts, self.lanes[seq_id]) for seq_id in (one, other))
        spare_state = self._state_at(self._presents, 0)
        for place, source in ((spare_state, their_state), (their_state, our_state), (our_state, spare_state)):
            copies += self._state_copies(place, source)
        lanes = list(self.lanes)
        lanes[one], lanes[other] = lanes[other], lanes[one]
        self.lanes, self.pending = lanes, deque(copy for copy in copies if copy.width)  # in one step
        self.finish()

    def _resize(self, span: int, longest: int) -> None:
        """In the order that overwrites nothing which has yet to move."""
        region = self._regions[0]
        by_lane = sorted(zip(self.lanes, self.ends, strict=True))
        parts = [(sheet, lane, end) for sheet in range(region.sheets) for lane, end in by_lane if end]
        copies = []
        for sheet, lane, end in reversed(parts) if span > self.span else parts:
            old, new = (self._box(region, lane, span=each).sheet(sheet) for each in (self.span, span))
            spare = old._replace(address=self._spare)
            width = min(end, self.span) * self._slot
            copies += [_Copy(spare, old, width, self._sizes.kv_heads), _Copy(new, spare, width, self._sizes.kv_heads)]
        self.span, self.pending = span, deque(copies)  # in one step
        self.finish()

    def _state_at(self, address: int, lane: int, lanes: int = 0) -> list[Box]:
        """A box for each kind of recurrent tensor, in an allocation of so many `lanes`. Its heads are the lanes."""
        boxes = []
        for width in self._recurrent_widths:
            sheet = (lanes or len(self.lanes)) * width
            boxes.append(Box(address + lane * width, sheet, width))
            address += self._recurrent_layers * sheet
        return boxes

    def _state_copies(self, places: Sequence[Box], sources: Sequence[Box]) -> list[_Copy]:
        pairs = zip(places, sources, strict=True)
        return [_Copy(place, source, place.head_pitch, 1, self._recurrent_layers) for place, source in pairs]

    def _sheets(self, lane: int) -> Iterator[Box]:
        return (self._box(region, lane).sheet(sheet) for region in self._regions for sheet in range(region.sheets))

    def _box(self, region: _Region, lane: int, span: int = 0) -> Box:
        """A lane, as keys and values are laid out now, or would be for `span`."""
        head_pitch = self._slot * ((span or self.span) if region.resizable else self._sizes.capacity)
        lane_bytes = self._sizes.kv_heads * head_pitch
        return Box(region.address + lane * lane_bytes, len(self.lanes) * lane_bytes, head_pitch)
