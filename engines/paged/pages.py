"""KV caches in pages, wherever their memory is: which sequence has which page, and which pages are shared."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backend import Bytes, ForwardInput, moves
from ..bundle.geometry import Geometry
from ..bundle.paging import LINE_BYTES, PAGE, PageLayout, pages_for
from ..states.kinds import states_of
from ..states.saved import StateBuffers


class Page:
    """One page of a KV cache. Its memory is freed with the last reference to it."""

    def __init__(self, address: int) -> None:
        self.address = address
        self.may_be_shared = False


_Pages = list[Page | None]  # one sequence's pages, with None for each that it has dropped


class Snapshot:
    """A sequence's pages at one moment. Nothing is copied until a sequence writes to one of them."""

    def __init__(self, pages: _Pages) -> None:
        self.pages = pages


class PageGroup(ABC):
    """The pages of one kind of layer. A sequence takes a page when it first writes to it.

    Sequences with a common prefix share its pages, and one that writes to a shared page first gets a copy. No kernel
    uses a slot that has not been written, so pages are never cleared.
    """

    address: int  # of the page table, as the kernels read it

    def __init__(self, layout: PageLayout, table: NDArray[np.int64]) -> None:
        """`table` is the page table, all zeros, with a line for each sequence."""
        self.shape = table.shape
        self.page_bytes = PAGE * layout.lines * LINE_BYTES
        self._table = table
        self._pages: list[_Pages] = [[] for _ in table]
        self._in_use: weakref.WeakSet[Page] = weakref.WeakSet()
        self._snapshots: weakref.WeakSet[Snapshot] = weakref.WeakSet()
        self._stale: set[int] = set()  # sequences whose lines of the table may be out of date

    @property
    def pages_in_use(self) -> int:
        return len(self._in_use)

    def make_writable(self, seq_id: int, start: int, end: int) -> None:
        pages = self._pages[seq_id]
        for index in range(start // PAGE, pages_for(end) if self.page_bytes else 0):
            pages += [None] * (index + 1 - len(pages))
            page = pages[index]
            if page and page.may_be_shared:
                holders = self._pages + [snapshot.pages for snapshot in self._snapshots]
                page.may_be_shared = sum(held[index : index + 1] == [page] for held in holders) > 1
            if not page or page.may_be_shared:
                own = self._new_page(page)
                self._in_use.add(own)
                self._stale.add(seq_id)
                pages[index] = own

    def update_table(self) -> None:
        """Brings the page table's stale lines up to date. Call it before a pass, while no other is running."""
        for seq_id in self._stale:
            line = self._table[seq_id]
            pages = self._pages[seq_id]
            line[: len(pages)] = [page.address if page else 0 for page in pages]
            line[len(pages) :] = 0
            self._publish(seq_id)
        self._stale.clear()

    def save(self, seq_id: int, slots: range) -> Snapshot:
        """Returns a snapshot of the pages that have these slots, and marks them as shared.

        With `restore`, `slide`, `read` and `write`, this implements the `StateBuffers` of sliding windows.
        """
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

    def read(self, seq_id: int, slots: range) -> list[Bytes]:
        """Returns the bytes of each whole page that has any of these slots."""
        return [self._content(page) for page in self._holding(seq_id, slots) if page]

    def write(self, seq_id: int, slots: range, content: Bytes) -> None:
        self.make_writable(seq_id, slots.start, slots.stop)
        pages = [page for page in self._holding(seq_id, slots) if page]
        for page, part in zip(pages, content.reshape(len(pages), self.page_bytes), strict=True):
            self._fill(page, part)

    @abstractmethod
    def move(self, seq_id: int, start: int, rows: Sequence[int]) -> None:
        """Puts these rows of the sequence's last pass into the slots from `start` on."""

    @abstractmethod
    def _new_page(self, original: Any) -> Page:
        """Returns a new page, which is a copy of `original` unless that is None."""

    @abstractmethod
    def _content(self, page: Any) -> Bytes: ...

    @abstractmethod
    def _fill(self, page: Any, content: Bytes) -> None: ...

    def _publish(self, seq_id: int) -> None:  # noqa: B027
        """Brings a line of the table to where the kernels read it."""

    def _holding(self, seq_id: int, slots: range) -> _Pages:
        first = slots.start // PAGE
        return [*[None] * first, *self._pages[seq_id][first : pages_for(slots.stop)]]


class PagedCache:
    """All that a model keeps of its sequences: a list of groups of pages, and any recurrent states."""

    def __init__(
        self, geometry: Geometry, new_group: Callable[[PageLayout], PageGroup], recurrent: StateBuffers | None
    ) -> None:
        self.groups = [new_group(layout) for layout in geometry.page_layouts]
        self.whole, self.sliding = self.groups[0], self.groups[-1]  # one and the same, unless sliding layers are apart
        self.states = states_of(geometry, recurrent or self.sliding)

    @property
    def page_bytes_in_use(self) -> int:
        return sum(group.pages_in_use * group.page_bytes for group in self.groups)

    def make_writable(self, passes: Mapping[int, ForwardInput]) -> None:
        for group in self.groups:
            for seq_id, part in passes.items():
                group.make_writable(seq_id, part.start, part.start + len(part.tokens))

    def update_tables(self) -> None:
        for group in self.groups:
            group.update_table()

    def commit(self, seq_id: int, start: int, rows: Sequence[int]) -> None:
        """Keeps `rows` of the sequence's last pass.

        This, `copy` and `trim` implement `Backend`'s methods of those names.
        """
        for group in self.groups if moves(start, rows) else ():
            if group.page_bytes:
                group.move(seq_id, start, rows)

    def copy(self, source: int, destination: int, slots: int) -> None:
        self.whole.restore(destination, self.whole.save(source, range(slots)))
        if self.states:
            self.states.share(source, destination, slots)

    def trim(self, seq_id: int, slots: int) -> None:
        for group in self.groups:
            group.slide(seq_id, range(slots))
        if self.states:
            self.states.trim(seq_id, slots)


def table_shape(geometry: Geometry, sequences: int) -> tuple[int, int]:
    """Returns the page table's shape: sequences by pages.

    Each line has a spare entry, since a tree looks up the page after its first.
    """
    return sequences, pages_for(geometry.capacity) + 1
