"""One request's keys, values and recurrent state in host memory."""

import mmap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import ForedraftError
from ..bundle import graph_io
from ..bundle.manifest import Graph


class HostKvCache:
    """An anonymous mapping, which is zeroed and aligned, and takes memory only as slots are filled."""

    def __init__(self, graph: Graph) -> None:
        self._sizes = sizes = graph.geometry
        try:
            self._memory = mmap.mmap(-1, max(sizes.slot_bytes * sizes.capacity, 1), access=mmap.ACCESS_COPY)
        except OSError as error:
            raise ForedraftError(
                f"Cannot allocate the cache of {graph.source} for {sizes.context} tokens: {error.strerror}. Free "
                "some memory, or export again with a smaller `--context`."
            ) from None
        if hasattr(mmap, "MADV_NOHUGEPAGE"):  # a huge page would commit a head's whole context for its first token
            self._advise(mmap.MADV_NOHUGEPAGE, 0, len(self._memory))
        shape = (sizes.sheets, *graph_io.lane_cache_shape(sizes))  # [sheet, B, head, slot, head size]
        self.array = np.ndarray(shape, sizes.cache_type, self._memory)
        self.recurrent = [
            np.zeros(past.sized({graph_io.BATCH: 1}), past.dtype) for past in graph_io.recurrent_pasts(sizes)
        ]

    def bind(self, binding: Any, named: Callable[[str], str] = str) -> None:
        """Past and present get one buffer, which makes a pass append in place."""
        for tensors, arrays, bind in (
            (graph_io.pasts(self._sizes), self.array, binding.bind_input),
            (graph_io.presents(self._sizes), self.array, binding.bind_output),
            (graph_io.recurrent_pasts(self._sizes), self.recurrent, binding.bind_input),
            (graph_io.recurrent_presents(self._sizes), self.recurrent, binding.bind_output),
        ):
            for tensor, part in zip(tensors, arrays, strict=False):
                shape = tensor.sized(self._sizes.largest_axes)
                bind(named(tensor.name), "cpu", 0, part.dtype.type, shape, part.ctypes.data)

    def lend_states(self, tensors: Sequence[graph_io.Tensor], binding: Any) -> None:
        """To a head's graph."""
        for tensor, part in zip(tensors, self.array[-len(tensors) :], strict=True):
            binding.bind_input(tensor.name, "cpu", 0, part.dtype.type, part.shape, part.ctypes.data)

    def store(self, start: int, rows: NDArray[Any]) -> None:
        """`rows` are a pass's `graph_io.NEW_ROWS`."""
        self.array[-len(rows) :, ..., start : start + rows.shape[-2], :] = rows

    def move(self, pairs: Sequence[tuple[int, int]]) -> None:
        for source, place in pairs:
            self.array[..., place, :] = self.array[..., source, :]

    def clear(self, slots: int) -> None:
        self.array[..., :slots, :] = 0

    def copy_from(self, other: "HostKvCache", slots: int) -> None:
        self.array[..., :slots, :] = other.array[..., :slots, :]

    def trim(self, slots: int) -> None:
        """Give back the whole pages after the first `slots` of each head."""
        if not hasattr(mmap, "MADV_DONTNEED") or not self.array.size:
            return
        line, slot = self.array.strides[-3:-1] if slots else (len(self._memory), 0)
        for first in range(0, len(self._memory), line):
            self._advise(mmap.MADV_DONTNEED, first + slots * slot, first + line)

    def _advise(self, advice: int, first: int, end: int) -> None:
        first = first + -first % mmap.PAGESIZE
        end = end - end % mmap.PAGESIZE
        try:
            if first < end:
                self._memory.madvise(advice, first, end - first)
        except OSError:
            pass  # a kernel need not know it, and locked memory can't be given back


class HostStateBuffers:
    """The `StateBuffers` of these caches, which are by sequence."""

    def __init__(self, caches: Sequence[HostKvCache]) -> None:
        self._caches = caches

    def save(self, seq_id: int) -> list[NDArray[Any]]:
        return [array.copy() for array in self._caches[seq_id].recurrent]

    def restore(self, seq_id: int, saved: list[NDArray[Any]] | None) -> None:
        for index, array in enumerate(self._caches[seq_id].recurrent):
            array[...] = 0 if saved is None else saved[index]
