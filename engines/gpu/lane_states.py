"""A model's `graph_io.state_pasts` in a GPU's memory: recurrent states, or the caches of its sliding layers."""

import math
import weakref
from collections.abc import Iterator, Sequence

from ..bundle import graph_io
from ..bundle.geometry import ITEM_BYTES, Geometry
from ..cuda import Box, Device
from .row_mover import RowMover


class SavedState:
    """The GPU memory of one saved state. Its address returns to the `free` list when the last reference goes."""

    def __init__(self, address: int, free: list[int]) -> None:
        self.address = address
        weakref.finalize(self, free.append, address)


class LaneStates:
    """A model's recurrent or sliding state tensors on the GPU, each with a lane for every sequence.

    Tensors of one shape lie one after another, in one `Box`.
    """

    def __init__(self, device: Device, geometry: Geometry, lanes: int, mover: RowMover | None = None) -> None:
        """Allocates the states of so many `lanes`. `mover` is needed only for sliding layers."""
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
        """Returns the address of each past and present tensor, by name, for a batch that begins at `lane`."""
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
        """Yields a box for this lane of each past tensor. A box's `head_pitch` is the lane's size in bytes."""
        for box, tensors in self._boxes(address or self._pasts, lane, self._lanes):
            yield from map(box.tensor, range(tensors))

    def advance(self, lanes: range) -> None:
        """Copies these lanes' recurrent presents over their pasts. Call it after their pass."""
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
        """Moves the slots `rows` to the start of a lane's sliding cache, in pieces that don't overlap their sources."""
        for first in range(0, len(rows), rows.start):
            self._copy_rows(
                self._slots(lane, first), self._slots(lane, rows.start + first), len(rows[first:][: rows.start])
            )

    def store(self, lane: int, index: int, count: int, rows: Box) -> None:
        """Copies `count` new rows of the sliding layers from `rows` into a lane, starting at slot `index`."""
        self._copy_rows(self._slots(lane, index), rows, count)

    def move(self, lane: int, pairs: Sequence[tuple[int, int]]) -> None:
        assert self._mover
        sliding = self._sliding
        self._mover.move(self._slots(lane, 0), sliding.tensors, sliding.kv_heads, sliding.row_bytes, pairs)

    def _slots(self, lane: int, first: int) -> Box:
        """Returns a box of all the sliding layers' heads in one lane, starting at slot `first`."""
        sliding = self._sliding
        ((box, _),) = self._boxes(self._pasts, lane, self._lanes)
        return box._replace(head_pitch=sliding.capacity * sliding.row_bytes).after(first * sliding.row_bytes)

    def _copy_rows(self, destination: Box, source: Box, count: int) -> None:
        sliding = self._sliding
        self._device.copy_box(destination, source, count * sliding.row_bytes, sliding.kv_heads, sliding.tensors)

    def _boxes(self, address: int, lane: int, lanes: int) -> list[tuple[Box, int]]:
        """Returns a box and a number of tensors for each shape, starting at `lane`.

        The allocation at `address` has so many `lanes`. Lanes take the place of a box's heads.
        """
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
