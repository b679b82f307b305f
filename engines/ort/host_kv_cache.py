"""One request's keys, values and recurrent state in host memory."""

import math
import mmap
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import ForedraftError
from ..backend import Bytes
from ..bundle import graph_io
from ..bundle.geometry import ITEM_BYTES, SLIDING, SPAN_BUCKET, Geometry
from ..bundle.manifest import Graph


class HostKvCache:
    def __init__(self, graph: Graph) -> None:
        self._geometry = geometry = graph.geometry
        self._layers = _Tensors(geometry, graph.source)
        self._hidden = _Tensors(geometry, graph.source, of_states=True)
        self._sliding = _Tensors(geometry.sliding_geometry, graph.source)
        self._whole = (self._layers, self._hidden)
        self._slides_down = geometry.sliding_geometry.capacity < geometry.capacity
        pasts = graph_io.recurrent_pasts(geometry)
        self.recurrent = [np.zeros(past.sized({graph_io.BATCH: 1}), past.dtype) for past in pasts]

    @property
    def tensors(self) -> list[NDArray[Any]]:
        """The arrays of keys, values and hidden states, in the order of `graph_io.pasts`."""
        return [*self._layers.array, *self._hidden.array]

    def bind(self, binding: Any) -> None:
        """Binds the cache and states to an IO binding. Past and present get one buffer, so a pass appends in place."""
        states = [*self.recurrent, *self._sliding.array]
        for tensors, arrays, bind in (
            (graph_io.pasts(self._geometry), self.tensors, binding.bind_input),
            (graph_io.presents(self._geometry), self.tensors, binding.bind_output),
            (graph_io.state_pasts(self._geometry), states, binding.bind_input),
            (graph_io.state_presents(self._geometry), states, binding.bind_output),
        ):
            for tensor, part in zip(tensors, arrays, strict=False):
                shape = tensor.sized(graph_io.largest_axes(self._geometry))
                bind(tensor.name, "cpu", 0, part.dtype.type, shape, part.ctypes.data)

    def lend_states(self, tensors: Sequence[graph_io.Tensor], binding: Any) -> None:
        """Binds the hidden states, without a copy, as these inputs of a head's graph."""
        for tensor, part in zip(tensors, self._hidden.array, strict=True):
            binding.bind_input(tensor.name, "cpu", 0, part.dtype.type, part.shape, part.ctypes.data)

    def store(self, outputs: Mapping[str, NDArray[Any]], start: int, sliding_index: int) -> None:
        """Copies a pass's `graph_io.new_rows` into the cache at slot `start`, or `sliding_index` in sliding layers."""
        if (new := outputs.get(graph_io.NEW_ROWS)) is not None:
            layers = len(new) - self._geometry.state_tensors
            self._layers.write(start, new[:layers])
            self._hidden.write(start, new[layers:])
        if (new := outputs.get(SLIDING + graph_io.NEW_ROWS)) is not None:
            self._sliding.write(sliding_index, new)

    def of_slots(self, slots: range) -> list[NDArray[Any]]:
        """Returns views of the keys, values and hidden states in these slots."""
        return [tensors.around(slots) for tensors in self._whole]

    def of_state(self, rows: range) -> list[NDArray[Any]]:
        """Views of the recurrent tensors, and of these slots of the sliding layers."""
        return [*self.recurrent, self._sliding.around(rows)]

    def move(self, pairs: Sequence[tuple[int, int]], sliding_offset: int) -> None:
        for tensors, offset in ((self._layers, 0), (self._hidden, 0), (self._sliding, sliding_offset)):
            for source, destination in pairs:
                tensors.move(source - offset, destination - offset)

    def clear(self, slots: int) -> None:
        for tensors in self._whole:
            tensors.around(range(slots))[...] = 0

    def copy_from(self, other: "HostKvCache", slots: int) -> None:
        for own, others in zip(self._whole, other._whole, strict=True):
            own.around(range(slots))[...] = others.around(range(slots))

    def trim(self, slots: int) -> None:
        for tensors in self._whole:
            tensors.keep(range(slots))
        if not slots:
            self._sliding.keep(range(0))

    def save_state(self, rows: range) -> "_Saved":
        return [array.copy() for array in self.recurrent], rows, self._sliding.around(rows).copy()

    def restore_state(self, saved: "_Saved | None") -> None:
        for index, array in enumerate(self.recurrent):
            array[...] = saved[0][index] if saved else 0
        self._sliding.zero()
        if saved:
            _, rows, windows = saved
            self._sliding.around(rows)[...] = windows

    def slide(self, rows: range) -> None:
        if self._slides_down:
            self._sliding.write(0, self._sliding.around(rows))
        else:
            self._sliding.keep(rows)


_Saved = tuple[list[NDArray[Any]], range, NDArray[Any]]  # the recurrent tensors; the sliding layers' slots and rows


class HostStorage:
    """Implements `Storage` on a list of host KV caches, indexed by sequence."""

    def __init__(self, caches: Sequence[HostKvCache]) -> None:
        self._caches = caches

    def read(self, seq_id: int, slots: range) -> list[Bytes]:
        return [np.frombuffer(view.tobytes(), np.uint8) for view in self._views(seq_id, slots)]

    def write(self, seq_id: int, slots: range, content: Bytes) -> None:
        for view in self._views(seq_id, slots):
            view[...] = content[: view.nbytes].view(view.dtype).reshape(view.shape)
            content = content[view.nbytes :]

    def _views(self, seq_id: int, slots: range) -> list[NDArray[Any]]:
        return self._caches[seq_id].of_slots(slots)


class HostStateBuffers(HostStorage):
    """Implements `StateBuffers` and `Storage` for the recurrent or sliding states in a list of host KV caches."""

    def _views(self, seq_id: int, slots: range) -> list[NDArray[Any]]:
        return self._caches[seq_id].of_state(slots)

    def save(self, seq_id: int, rows: range) -> _Saved:
        return self._caches[seq_id].save_state(rows)

    def restore(self, seq_id: int, saved: _Saved | None) -> None:
        self._caches[seq_id].restore_state(saved)

    def slide(self, seq_id: int, rows: range) -> None:
        self._caches[seq_id].slide(rows)


class _Tensors:
    """Cache tensors in one anonymous mapping, which is zeroed and aligned, and takes memory only as slots fill."""

    def __init__(self, geometry: Geometry, source: str, of_states: bool = False) -> None:
        """Maps room for the geometry's keys and values or, with `of_states`, for its hidden states."""
        count, dtype = (
            (geometry.state_tensors, geometry.cache_type) if of_states else (2 * geometry.layers, geometry.kv_type)
        )
        shape = (
            count,
            1,
            geometry.kv_heads,
            geometry.capacity,
            geometry.head_size,
        )  # [tensor, B, head, slot, head size]
        try:
            self._memory = mmap.mmap(-1, max(math.prod(shape) * ITEM_BYTES[dtype], 1), access=mmap.ACCESS_COPY)
        except OSError as error:
            raise ForedraftError(
                f"Cannot allocate the cache of {source} for {geometry.context} tokens: {error.strerror}. Free some "
                "memory, or export again with a smaller `--context`."
            ) from None
        if hasattr(mmap, "MADV_NOHUGEPAGE"):  # a huge page would commit a head's whole context for its first token
            self._advise(mmap.MADV_NOHUGEPAGE, 0, len(self._memory))
        self.array = np.ndarray(shape, dtype, self._memory)
        self._block = (
            SPAN_BUCKET if geometry.transposes_keys and not of_states else 1
        )  # slots whose keys are transposed
        self._keys = self.array[0::2].reshape(
            len(self.array[0::2]), geometry.kv_heads, geometry.capacity // self._block, geometry.head_size, self._block
        )

    def around(self, rows: range) -> NDArray[Any]:
        """Returns a view of these slots, widened to whole blocks where keys are stored transposed."""
        rows = self._whole_blocks(rows)
        return self.array[..., rows.start : rows.stop, :]

    def write(self, first: int, rows: NDArray[Any]) -> None:
        """Copies `rows` into the slots from `first` on. The tensors must not be stored in transposed blocks."""
        if len(rows):
            self.array[..., first : first + rows.shape[-2], :] = rows

    def move(self, source: int, destination: int) -> None:
        block = self._block
        if block == 1:
            self.array[..., destination, :] = self.array[..., source, :]
        else:
            self._keys[..., destination // block, :, destination % block] = self._keys[
                ..., source // block, :, source % block
            ]
            self.array[1::2, ..., destination, :] = self.array[1::2, ..., source, :]

    def keep(self, rows: range) -> None:
        """Keeps the slots `rows` of each head, and returns the whole memory pages of its other slots to the system."""
        if not hasattr(mmap, "MADV_DONTNEED") or not self.array.size:
            return
        rows = self._whole_blocks(rows)
        line, slot = self.array.strides[-3:-1] if rows else (len(self._memory), 0)
        for first in range(0, len(self._memory), line):
            self._advise(mmap.MADV_DONTNEED, first, first + rows.start * slot)
            self._advise(mmap.MADV_DONTNEED, first + rows.stop * slot, first + line)

    def zero(self) -> None:
        """Zeroes every slot. Linux zeroes the pages that it is given back, so only elsewhere must all be written."""
        self.keep(range(0))
        if sys.platform != "linux" or len(self._memory) % mmap.PAGESIZE:
            self.array[...] = 0

    def _whole_blocks(self, rows: range) -> range:
        return range(rows.start - rows.start % self._block, rows.stop + -rows.stop % self._block)

    def _advise(self, advice: int, first: int, end: int) -> None:
        first = first + -first % mmap.PAGESIZE
        end = end - end % mmap.PAGESIZE
        try:
            if first < end:
                self._memory.madvise(advice, first, end - first)
        except OSError:
            pass  # the system may not know this advice, and locked memory can't be given back
