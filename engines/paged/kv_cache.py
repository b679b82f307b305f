"""One model's KV caches in a GPU's memory, as pages that are taken when a sequence first writes to them."""

import weakref
from collections.abc import Sequence

import numpy as np

from ..bundle.paging import LINE, PAGE, Paging, pages_for
from ..cuda_kernels.compiler import Kernel
from ..cuda_kernels.launcher import Launcher
from ..cuda_kernels.operator import blocks_for

MOVE = Kernel.of("move.cu", 128)._replace(overlaps=False)

_SLAB_BYTES = 32 << 20  # that are asked of the driver at a time, or one page if that is more
_CHANNELS_A_THREAD = 8


class _Page:
    """It goes back to `free` with the last sequence that has it."""

    def __init__(self, free: list[int]) -> None:
        self.address = free.pop()
        self.may_be_shared = False
        weakref.finalize(self, free.append, self.address)


class PagedKvCache:
    """Sequences with a common prefix share its pages, and one that writes to a shared page first gets a copy.

    No kernel reads a slot that has not been written, so pages are never cleared.
    """

    def __init__(self, launcher: Launcher, paging: Paging, capacity: int, sequences: int) -> None:
        device = self._device = launcher.device
        self._launcher = launcher
        self._lines = paging.lines
        self._page_bytes = PAGE * paging.slot_bytes
        self._free: list[int] = []
        self._pages: list[list[_Page]] = [[] for _ in range(sequences)]
        self._stale: set[int] = set()  # sequences whose lines of the table on the GPU may be out of date
        self.shape = sequences, pages_for(capacity) + 1  # of the table. A tree looks up the page after its first
        self._table = device.allocate_pinned(8 * self.shape[0] * self.shape[1]).view(np.int64).reshape(self.shape)
        self.address = device.allocate(self._table.nbytes)
        device.zero(self.address, self._table.nbytes)
        if self._lines:  # Medusa keeps nothing
            launcher.load([MOVE])
            self._grow()

    @property
    def pages_in_use(self) -> int:
        return len({page.address for pages in self._pages for page in pages})

    def make_writable(self, seq_id: int, start: int, end: int) -> None:
        pages = self._pages[seq_id]
        for index in range(min(start // PAGE, len(pages)), pages_for(end) if self._lines else 0):
            if index == len(pages):
                self._stale.add(seq_id)
                pages.append(self._new_page())
            elif pages[index].may_be_shared:
                self._unshare(seq_id, index)

    def upload_table(self) -> None:
        """Call it before a pass, while nothing that reads the pinned table is queued."""
        for seq_id in self._stale:
            line = self._table[seq_id]
            pages = self._pages[seq_id]
            line[: len(pages)] = [page.address for page in pages]
            line[len(pages) :] = 0
            self._device.upload(self.address + seq_id * line.nbytes, line)
        self._stale.clear()

    def move(self, seq_id: int, start: int, rows: Sequence[int]) -> None:
        """Puts these rows of the sequence's last pass into the slots from `start` on."""
        table = self.address + seq_id * self._table[0].nbytes
        arguments = {"pages": table, "start": start, "lines": self._lines, "rows": sum(1 << row for row in rows)}
        if self._lines:
            self._launcher.launch(MOVE, (blocks_for(self._lines * LINE, _CHANNELS_A_THREAD * MOVE.threads),), arguments)

    def share(self, source: int, destination: int, slots: int) -> None:
        pages = self._pages[source][: pages_for(slots)]
        for page in pages:
            page.may_be_shared = True
        self._stale.add(destination)
        self._pages[destination] = pages

    def trim(self, seq_id: int, slots: int) -> None:
        self._stale.add(seq_id)
        del self._pages[seq_id][pages_for(slots) :]

    def _unshare(self, seq_id: int, index: int) -> None:
        page = self._pages[seq_id][index]
        if sum(pages[index : index + 1] == [page] for pages in self._pages) == 1:
            page.may_be_shared = False
            return
        own = self._new_page()
        self._device.copy(own.address, page.address, self._page_bytes)
        self._stale.add(seq_id)
        self._pages[seq_id][index] = own

    def _new_page(self) -> _Page:
        if not self._free:
            self._grow()
        return _Page(self._free)

    def _grow(self) -> None:
        count = min(max(_SLAB_BYTES // self._page_bytes, 1), self.shape[1])
        slab = self._device.allocate(count * self._page_bytes)
        self._free.extend(slab + index * self._page_bytes for index in reversed(range(count)))
