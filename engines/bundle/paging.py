"""A batch as data: rows that lie end to end, and KV caches in pages.

A pass has the rows of any sequences, one sequence after another. The row table says whose each row is and which row it
continues. The page table has each sequence's pages. A page holds PAGE slots of every layer, in lines of LINE channels.
"""

from typing import Annotated, NamedTuple

import msgspec

PAGE = 64
LINE = 32
LINE_BYTES = 2 * LINE  # in one slot
MOST_SHARED_ROWS = 128  # a wider pass is a chunk of one prompt, on a GPU
SPARE_SEQUENCES = 256  # beside those that run. They keep prefixes, as far as there is memory

_Count = Annotated[int, msgspec.Meta(ge=1)]
_Size = Annotated[int, msgspec.Meta(ge=0)]


class Row(NamedTuple):
    """A line of the row table, in int32. A row of padding has all zeros."""

    sequence: int  # its line of the page table
    start: int  # the slot of its sequence's first row
    number: int  # among its sequence's rows
    rows: int  # of its sequence
    parent: int  # the `number` of the row that it continues, or -1 for the cached tokens
    is_tree: int  # some row of its sequence doesn't continue the one before it


class PageLayout(NamedTuple):
    """What the pages of one group hold. On a GPU only `lines` counts, since all that is there lies slot by slot."""

    lines: int
    head_size: int
    state_width: int = 0


class Paging(msgspec.Struct, frozen=True, omit_defaults=True):
    """What sets a graph's paged variant apart. No tensor of it depends on the context, so that may be longer."""

    context: _Count
    lines: _Size  # of a page: any hidden states, and then keys and values, layer by layer
    short_rope_length: _Size = 0  # see `Geometry`
    # Where sliding layers have pages of their own, which go back as the window moves on: `geometry.SlidingLayers`.
    sliding: tuple[_Count, _Count, _Count, _Count] | None = None
    # The operators of onnxruntime's in it that may round a row differently in another pass.
    inexact: tuple[str, ...] = ()
    on_host: bool = False  # it is for `engines/kernels`, and not for `engines/cuda_kernels`
    state_width: _Size = 0  # of the hidden states in a page on the host, which are float32

    @property
    def slot_bytes(self) -> int:
        return self.lines * LINE_BYTES

    @property
    def sliding_lines(self) -> int:
        layers, kv_heads, head_size, _ = self.sliding or (0, 0, 0, 0)
        return 2 * layers * kv_heads * lines_for(head_size)


def lines_for(channels: int) -> int:
    return -(-channels // LINE)


def state_lines(width: int) -> int:
    """For so many channels of float32."""
    return 2 * lines_for(width)


def pages_for(slots: int) -> int:
    return -(-slots // PAGE)
