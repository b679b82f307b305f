"""One request's keys, values and recurrent state in host memory."""

import mmap
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import ForedraftError
from ..bundle import batch_io, graph_io
from ..bundle.geometry import SLIDING, Geometry
from ..bundle.manifest import Graph


class HostKvCache:
    def __init__(self, graph: Graph) -> None:
        self._sizes = sizes = graph.geometry
        self._whole = _Sheets(sizes, graph.source)
        self._sliding = _Sheets(sizes.sliding_geometry, graph.source)
        self._slides_down = sizes.sliding_geometry.capacity < sizes.capacity
        self.array = self._whole.array
        pasts = graph_io.recurrent_pasts(sizes)
        self.recurrent = [np.zeros(past.sized({graph_io.BATCH: 1}), past.dtype) for past in pasts]

    def bind(self, binding: Any, named: Callable[[str], str] = str) -> None:
        """Past and present get one buffer, which makes a pass append in place."""
        states = [*self.recurrent, *self._sliding.array]
        for tensors, arrays, bind in (
            (graph_io.pasts(self._sizes), self.array, binding.bind_input),
            (graph_io.presents(self._sizes), self.array, binding.bind_output),
            (graph_io.state_pasts(self._sizes), states, binding.bind_input),
            (graph_io.state_presents(self._sizes), states, binding.bind_output),
        ):
            for tensor, part in zip(tensors, arrays, strict=False):
                shape = tensor.sized(graph_io.largest_axes(self._sizes))
                bind(named(tensor.name), "cpu", 0, part.dtype.type, shape, part.ctypes.data)

    def lend_states(self, tensors: Sequence[graph_io.Tensor], binding: Any) -> None:
        """To a head's graph."""
        for tensor, part in zip(tensors, self.array[-len(tensors) :], strict=True):
            binding.bind_input(tensor.name, "cpu", 0, part.dtype.type, part.shape, part.ctypes.data)

    def store(self, outputs: Mapping[str, NDArray[Any]], rows: slice, start: int, sliding_index: int) -> None:
        """Takes these `rows` of a pass's `graph_io.new_rows`."""
        for sheets, prefix, first in ((self._whole, "", start), (self._sliding, SLIDING, sliding_index)):
            if (new := outputs.get(prefix + graph_io.NEW_ROWS)) is not None:
                sheets.array[-len(new) :, ..., first : first + rows.stop - rows.start, :] = new[..., rows, :]

    def move(self, pairs: Sequence[tuple[int, int]], sliding_offset: int) -> None:
        for array, offset in ((self.array, 0), (self._sliding.array, sliding_offset)):
            for source, place in pairs:
                array[..., place - offset, :] = array[..., source - offset, :]

    def clear(self, slots: int) -> None:
        self.array[..., :slots, :] = 0

    def copy_from(self, other: "HostKvCache", slots: int) -> None:
        self.array[..., :slots, :] = other.array[..., :slots, :]

    def trim(self, slots: int) -> None:
        self._whole.keep(range(slots))
        if not slots:
            self._sliding.keep(range(0))

    def save_state(self, rows: range) -> "_Saved":
        windows = self._sliding.array[..., rows.start : rows.stop, :]
        return [array.copy() for array in self.recurrent], rows, windows.copy()

    def restore_state(self, saved: "_Saved | None") -> None:
        for index, array in enumerate(self.recurrent):
            array[...] = saved[0][index] if saved else 0
        self._sliding.zero()
        if saved:
            _, rows, windows = saved
            self._sliding.array[..., rows.start : rows.stop, :] = windows

    def slide(self, rows: range) -> None:
        if self._slides_down:
            self._sliding.array[..., : len(rows), :] = self._sliding.array[..., rows.start : rows.stop, :]
        else:
            self._sliding.keep(rows)


_Saved = tuple[list[NDArray[Any]], range, NDArray[Any]]  # the recurrent tensors; the sliding layers' slots and rows


class HostStateBuffers:
    """The `StateBuffers` of these caches, which are by sequence."""

    def __init__(self, caches: Sequence[HostKvCache]) -> None:
        self._caches = caches

    def save(self, seq_id: int, rows: range) -> _Saved:
        return self._caches[seq_id].save_state(rows)

    def restore(self, seq_id: int, saved: _Saved | None) -> None:
        self._caches[seq_id].restore_state(saved)

    def slide(self, seq_id: int, rows: range) -> None:
        self._caches[seq_id].slide(rows)


class _Sheets:
    """An anonymous mapping, which is zeroed and aligned, and takes memory only as slots are filled."""

    def __init__(self, sizes: Geometry, source: str) -> None:
        try:
            self._memory = mmap.mmap(-1, max(sizes.slot_bytes * sizes.capacity, 1), access=mmap.ACCESS_COPY)
        except OSError as error:
            raise ForedraftError(
                f"Cannot allocate the cache of {source} for {sizes.context} tokens: {error.strerror}. Free some "
                "memory, or export again with a smaller `--context`."
            ) from None
        if hasattr(mmap, "MADV_NOHUGEPAGE"):  # a huge page would commit a head's whole context for its first token
            self._advise(mmap.MADV_NOHUGEPAGE, 0, len(self._memory))
        shape = (sizes.sheets, *batch_io.lane_cache_shape(sizes))  # [sheet, B, head, slot, head size]
        self.array = np.ndarray(shape, sizes.cache_type, self._memory)

    def keep(self, rows: range) -> None:
        """Give back the whole pages of each head's other slots."""
        if not hasattr(mmap, "MADV_DONTNEED") or not self.array.size:
            return
        line, slot = self.array.strides[-3:-1] if rows else (len(self._memory), 0)
        for first in range(0, len(self._memory), line):
            self._advise(mmap.MADV_DONTNEED, first, first + rows.start * slot)
            self._advise(mmap.MADV_DONTNEED, first + rows.stop * slot, first + line)

    def zero(self) -> None:
        """Linux zeroes the pages that it is given back, and others need not."""
        self.keep(range(0))
        if sys.platform != "linux" or len(self._memory) % mmap.PAGESIZE:
            self.array[...] = 0

    def _advise(self, advice: int, first: int, end: int) -> None:
        first = first + -first % mmap.PAGESIZE
        end = end - end % mmap.PAGESIZE
        try:
            if first < end:
                self._memory.madvise(advice, first, end - first)
        except OSError:
            pass  # a kernel need not know it, and locked memory can't be given back
