"""Pages in a GPU's memory. One that is freed is kept for the next sequence."""

import weakref
from collections.abc import Sequence

import numpy as np

from ..backend import Bytes
from ..bundle.paging import LINE, PageLayout
from ..cuda_kernels.compiler import Kernel
from ..cuda_kernels.launcher import Launcher
from ..cuda_kernels.operator import blocks_for
from .pages import Page, PageGroup

MOVE = Kernel.of("move.cu", 128)._replace(overlaps=False)

_SLAB_BYTES = 32 << 20  # how much is asked of the driver at a time, or one page if that is more
_CHANNELS_A_THREAD = 8


class GpuPages(PageGroup):
    def __init__(self, launcher: Launcher, shape: tuple[int, int], layout: PageLayout) -> None:
        """`shape` is the page table's: sequences by pages."""
        device = self._device = launcher.device
        super().__init__(layout, device.allocate_pinned(8 * shape[0] * shape[1]).view(np.int64).reshape(shape))
        self._launcher = launcher
        self._lines = layout.lines
        self._free: list[int] = []
        self.address = device.allocate(self._table.nbytes)
        device.zero(self.address, self._table.nbytes)
        if layout.lines:  # Medusa keeps nothing
            launcher.load([MOVE])
            self._grow()

    def move(self, seq_id: int, start: int, rows: Sequence[int]) -> None:
        table = self.address + seq_id * self._table[0].nbytes
        arguments = {"pages": table, "start": start, "lines": self._lines, "rows": sum(1 << row for row in rows)}
        with self._device:
            self._launcher.launch(MOVE, (blocks_for(self._lines * LINE, _CHANNELS_A_THREAD * MOVE.threads),), arguments)

    def read_first_lines(self, seq_id: int, slots: range, lines: int) -> Bytes:
        """Downloads the first `lines` lines, where hidden states are, of each page with these slots: [pages, bytes]."""
        pages = [page for page in self._holding(seq_id, slots) if page]
        content = np.empty((len(pages), self.page_bytes // self._lines * lines), np.uint8)
        with self._device as device:
            for page, part in zip(pages, content, strict=True):
                device.download_unpinned(part, page.address)
        return content

    def _new_page(self, original: Page | None) -> Page:
        with self._device as device:
            if not self._free:
                self._grow()
            page = Page(self._free.pop())
            weakref.finalize(page, self._free.append, page.address)
            if original:
                device.copy(page.address, original.address, self.page_bytes)
        return page

    def _content(self, page: Page) -> Bytes:
        content = np.empty(self.page_bytes, np.uint8)
        with self._device as device:
            device.download_unpinned(content, page.address)
        return content

    def _fill(self, page: Page, content: Bytes) -> None:
        with self._device as device:
            device.upload_unpinned(page.address, content.ctypes.data, content.nbytes)

    def _publish(self, seq_id: int) -> None:
        line = self._table[seq_id]
        self._device.upload(self.address + seq_id * line.nbytes, line)

    def _grow(self) -> None:
        count = min(max(_SLAB_BYTES // self.page_bytes, 1), self.shape[1])
        slab = self._device.allocate(count * self.page_bytes)
        self._free.extend(slab + index * self.page_bytes for index in reversed(range(count)))
