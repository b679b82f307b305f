"""Pages and recurrent states in the host's memory. Each goes back to the system when it is freed."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from ..backend import Bytes, moves
from ..bundle.paging import LINE, LINE_BYTES, PAGE, PageLayout, lines_for, state_lines
from ..host_memory import zeroed
from ..states.saved import Resumed
from .pages import Page, PageGroup


class _HostPage(Page):
    def __init__(self, content: Bytes, layout: PageLayout) -> None:
        super().__init__(content.ctypes.data)
        self.content = content
        first = PAGE * LINE_BYTES * state_lines(layout.state_width)
        width = LINE * lines_for(layout.head_size)
        states = content[: 4 * PAGE * layout.state_width].reshape(PAGE, 4 * layout.state_width)
        heads = content[first:].view(np.uint16).reshape(-1, 2, PAGE * width)
        keys, values = heads[:, 0].reshape(-1, width, PAGE), heads[:, 1].reshape(-1, PAGE, width)
        self.by_slot: list[NDArray[Any]] = [states, keys.transpose(2, 0, 1), values.transpose(1, 0, 2)]


class HostPages(PageGroup):
    def __init__(self, shape: tuple[int, int], layout: PageLayout) -> None:
        """`shape` is the page table's: sequences by pages."""
        super().__init__(layout, np.zeros(shape, np.int64))
        self._layout = layout
        self.address = self._table.ctypes.data

    def move(self, seq_id: int, start: int, rows: Sequence[int]) -> None:
        for source, destination in moves(start, rows):
            read, written = (self._pages[seq_id][slot // PAGE] for slot in (source, destination))
            assert isinstance(read, _HostPage) and isinstance(written, _HostPage)
            for from_slots, to_slots in zip(read.by_slot, written.by_slot, strict=True):
                to_slots[destination % PAGE] = from_slots[source % PAGE]

    def _new_page(self, original: _HostPage | None) -> Page:
        page = _HostPage(zeroed(self.page_bytes, "a page of the KV cache"), self._layout)
        if original:
            self._fill(page, original.content)
        return page

    def _content(self, page: _HostPage) -> Bytes:
        return page.content

    def _fill(self, page: _HostPage, content: Bytes) -> None:
        page.content[:] = content


class HostRecurrentStates:
    """The `StateBuffers` of recurrent layers: one block of memory for each sequence, and for each saved state."""

    def __init__(self, sequences: int, state_bytes: int) -> None:
        self.table = np.zeros((sequences, 3), np.int64)  # `graph_io.RESUMED`
        self._state_bytes = state_bytes
        self._live: dict[int, Bytes] = {}
        self._in_use: WeakValueDictionary[int, Bytes] = WeakValueDictionary()

    @property
    def bytes_in_use(self) -> int:
        return len(self._in_use) * self._state_bytes

    def resume(self, seq_id: int, resumed: Resumed) -> None:
        """Writes the sequence's line of the `graph_io.RESUMED` table, for the next pass."""
        self.table[seq_id] = self._live[seq_id].ctypes.data, resumed.replayed, resumed.folded

    def drop(self, seq_id: int) -> None:
        self._live.pop(seq_id, None)

    def save(self, seq_id: int, rows: range) -> Bytes:
        return self._copy_of(self._live[seq_id])

    def restore(self, seq_id: int, saved: Bytes | None) -> None:
        self._live[seq_id] = self._copy_of(saved)

    def slide(self, seq_id: int, rows: range) -> None:
        raise ValueError("a recurrent state has no window")

    def read(self, seq_id: int, rows: range) -> list[Bytes]:
        return [self._live[seq_id]]

    def write(self, seq_id: int, rows: range, content: Bytes) -> None:
        self.restore(seq_id, content)

    def _copy_of(self, state: Bytes | None) -> Bytes:
        copy = zeroed(self._state_bytes, "a recurrent state")
        if state is not None:
            copy[:] = state
        self._in_use[id(copy)] = copy
        return copy
