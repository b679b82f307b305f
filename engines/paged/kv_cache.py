"""One model's KV caches in a GPU's memory, as pages that are taken when a sequence first writes to them."""

import weakref
from collections.abc import Sequence

import numpy as np

from ..bundle.paging import LINE, LINE_BYTES, PAGE, pages_for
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


_Pages = list[_Page | None]  # of one sequence. None is one that it has dropped


class Snapshot:
    """A sequence's pages at one moment. Nothing is copied until a sequence writes to one of them."""

    def __init__(self, pages: _Pages) -> None:
        self.pages = pages


class PagedKvCache:
    """Sequences with a common prefix share its pages, and one that writes to a shared page first gets a copy.

    No kernel reads a slot that has not been written, so pages are never cleared.
    """

    def __init__(self, launcher: Launcher, lines: int, capacity: int, sequences: int) -> None:
        """`lines` are those of a page."""
        device = self._device = launcher.device
        self._launcher = launcher
        self._lines = lines
        self._page_bytes = PAGE * lines * LINE_BYTES
        self._free: list[int] = []
        self._pages: list[_Pages] = [[] for _ in range(sequences)]
        self._snapshots: weakref.WeakSet[Snapshot] = weakref.WeakSet()
        self._stale: set[int] = set()  # sequences whose lines of the table on the GPU may be out of date
        self.shape = sequences, pages_for(capacity) + 1  # of the table. A tree looks up the page after its first
        self._table = device.allocate_pinned(8 * self.shape[0] * self.shape[1]).view(np.int64).reshape(self.shape)
        self.address = device.allocate(self._table.nbytes)
        device.zero(self.address, self._table.nbytes)
        if lines:  # Medusa keeps nothing
            launcher.load([MOVE])
            self._grow()

    @property
    def pages_in_use(self) -> int:
        return len({page.address for pages in self._holders() for page in pages if page})

    def make_writable(self, seq_id: int, start: int, end: int) -> None:
        pages = self._pages[seq_id]
        for index in range(start // PAGE, pages_for(end) if self._lines else 0):
            pages += [None] * (index + 1 - len(pages))
            page = pages[index]
            if page and page.may_be_shared:
                page.may_be_shared = sum(held[index : index + 1] == [page] for held in self._holders()) > 1
            if not page or page.may_be_shared:
                own = self._new_page()
                if page:
                    self._device.copy(own.address, page.address, self._page_bytes)
                self._stale.add(seq_id)
                pages[index] = own

    def upload_table(self) -> None:
        """Call it before a pass, while nothing that reads the pinned table is queued."""
        for seq_id in self._stale:
            line = self._table[seq_id]
            pages = self._pages[seq_id]
            line[: len(pages)] = [page.address if page else 0 for page in pages]
            line[len(pages) :] = 0
            self._device.upload(self.address + seq_id * line.nbytes, line)
        self._stale.clear()

    def move(self, seq_id: int, start: int, rows: Sequence[int]) -> None:
        """Puts these rows of the sequence's last pass into the slots from `start` on."""
        table = self.address + seq_id * self._table[0].nbytes
        arguments = {"pages": table, "start": start, "lines": self._lines, "rows": sum(1 << row for row in rows)}
        if self._lines:
            self._launcher.launch(MOVE, (blocks_for(self._lines * LINE, _CHANNELS_A_THREAD * MOVE.threads),), arguments)

    def save(self, seq_id: int, slots: range) -> Snapshot:
        """This, `restore` and `slide` make it the `StateBuffers` of sliding windows."""
        snapshot = Snapshot(self._holding(seq_id, slots))
        self._snapshots.add(snapshot)
        for page in filter(None, snapshot.pages):
            page.may_be_shared = True
        return snapshot

    def restore(self, seq_id: int, saved: Snapshot | None) -> None:
        self._stale.add(seq_id)
        self._pages[seq_id] = list(saved.pages) if saved else []

    def slide(self, seq_id: int, slots: range) -> None:
        """Keeps only the pages that have these slots."""
        self._stale.add(seq_id)
        self._pages[seq_id] = self._holding(seq_id, slots)

    def _holding(self, seq_id: int, slots: range) -> _Pages:
        first = slots.start // PAGE
        return [*[None] * first, *self._pages[seq_id][first : pages_for(slots.stop)]]

    def _holders(self) -> list[_Pages]:
        return self._pages + [snapshot.pages for snapshot in self._snapshots]

    def _new_page(self) -> _Page:
        if not self._free:
            self._grow()
        return _Page(self._free)

    def _grow(self) -> None:
        count = min(max(_SLAB_BYTES // self._page_bytes, 1), self.shape[1])
        slab = self._device.allocate(count * self._page_bytes)
        self._free.extend(slab + index * self._page_bytes for index in reversed(range(count)))
