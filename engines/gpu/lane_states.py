"""A model's `graph_io.state_pasts` in a GPU's memory: recurrent states, or the caches of its sliding layers."""

import math
import weakref
from collections.abc import Iterator, Sequence

from ..bundle import graph_io
from ..bundle.geometry import ITEM_BYTES, Geometry
from ..cuda import Box, Device
from .row_mover import RowMover


class SavedState:
    """An allocation, which goes back to `free` with the last reference."""

    def __init__(self, address: int, free: list[int]) -> None:
        self.address = address
        weakref.finalize(self, free.append, address)


class LaneStates:
    """Each tensor has a lane for every sequence. Tensors of one shape lie one after another, in one box."""

    def __init__(self, device: Device, geometry: Geometry, lanes: int, mover: RowMover | None = None) -> None:
        """Sliding layers need the `mover`."""
        self._device = device
        self._geometry = geometry
        self._sliding = geometry.sliding_geometry
        self._lanes = lanes
        self._mover = mover
        self._tensors: dict[tuple[int | str, ...], tuple[int, int]] = {}  # by shape: how many, and the bytes of a lane
        for tensor in graph_io.state_pasts(geometry):
            width = math.prod(tensor.sized({graph_io.BATCH: 1})) * ITEM_BYTES[tensor.dtype]
            self._tensors[tensor.shape] = self._tensors.get(tensor.shape, (0,))[0] + 1, width
        size = lanes * geometry.state_bytes
        self._pasts = device.allocate(size)
        self._presents = self._pasts
        if geometry.recurrence and not geometry.paging:  # TensorRT lets no such output be an input
            self._presents = device.allocate(size)
        self._free: list[int] = []

    @property
    def widest(self) -> int:
        """The bytes of the largest tensor's lane."""
        return max(width for _, width in self._tensors.values())

    def zero(self) -> None:
        self._device.zero(self._pasts, self._lanes * self._geometry.state_bytes)

    def addresses(self, lane: int) -> dict[str, int]:
        """Of the pasts and the presents, for a batch that begins at `lane`."""
        sides = (
            (graph_io.state_pasts(self._geometry), self._pasts),
            (graph_io.state_presents(self._geometry), self._presents),
        )
        return {
            tensor.name: box.address
            for tensors, address in sides
            for tensor, box in zip(tensors, self.tensors(lane, address), strict=False)
        }

    def tensors(self, lane: int, address: int = 0) -> Iterator[Box]:
        """That lane of each past. Its `head_pitch` is its size."""
        for box, tensors in self._boxes(address or self._pasts, lane, self._lanes):
            yield from map(box.tensor, range(tensors))

    def advance(self, lanes: range) -> None:
        """After a pass of these lanes, its recurrent presents become the pasts."""
        pasts, presents = (self._boxes(side, lanes.start, self._lanes) for side in (self._pasts, self._presents))
        self._copy(pasts, presents, len(lanes))

    def save(self, lane: int) -> SavedState:
        saved = SavedState(
            self._free.pop() if self._free else self._device.allocate(self._geometry.state_bytes), self._free
        )
        self._copy(self._boxes(saved.address, 0, 1), self._boxes(self._pasts, lane, self._lanes))
        return saved

    def restore(self, lane: int, saved: SavedState | None) -> None:
        if saved:
            self._copy(self._boxes(self._pasts, lane, self._lanes), self._boxes(saved.address, 0, 1))
            return
        for box in self.tensors(lane):
            self._device.zero(box.address, box.head_pitch)

    def slide(self, lane: int, rows: range) -> None:
        """In pieces that don't overlap their sources."""
        for first in range(0, len(rows), rows.start):
            self._copy_rows(
                self._slots(lane, first), self._slots(lane, rows.start + first), len(rows[first:][: rows.start])
            )

    def store(self, lane: int, index: int, count: int, rows: Box) -> None:
        """Takes `count` of the sliding layers' new rows."""
        self._copy_rows(self._slots(lane, index), rows, count)

    def move(self, lane: int, pairs: Sequence[tuple[int, int]]) -> None:
        assert self._mover
        sliding = self._sliding
        self._mover.move(self._slots(lane, 0), sliding.tensors, sliding.kv_heads, sliding.row_bytes, pairs)

    def _slots(self, lane: int, first: int) -> Box:
        """Of the sliding layers' heads, from that one on."""
        sliding = self._sliding
        ((box, _),) = self._boxes(self._pasts, lane, self._lanes)
        return box._replace(head_pitch=sliding.capacity * sliding.row_bytes).after(first * sliding.row_bytes)

    def _copy_rows(self, destination: Box, source: Box, count: int) -> None:
        sliding = self._sliding
        self._device.copy_box(destination, source, count * sliding.row_bytes, sliding.kv_heads, sliding.tensors)

    def _boxes(self, address: int, lane: int, lanes: int) -> list[tuple[Box, int]]:
        """Each with its number of tensors, in an allocation of so many `lanes`. Their heads are the lanes."""
        boxes = []
        for tensors, width in self._tensors.values():
            boxes.append((Box(address + lane * width, lanes * width, width), tensors))
            address += tensors * lanes * width
        return boxes

    def _copy(
        self, destinations: Sequence[tuple[Box, int]], sources: Sequence[tuple[Box, int]], lanes: int = 1
    ) -> None:
        for (destination, tensors), (source, _) in zip(destinations, sources, strict=True):
            self._device.copy_box(destination, source, destination.head_pitch, lanes, tensors)
