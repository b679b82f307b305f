"""A batch as data: rows that lie end to end, and KV caches in pages.

A pass has the rows of any sequences, one sequence after another. The row table says whose each row is and which row it
continues. The page table has each sequence's pages. A page holds PAGE slots of every layer, in lines of LINE channels.
"""

from typing import Annotated, NamedTuple

import msgspec

PAGE = 64
LINE = 32
LINE_BYTES = 2 * LINE  # the bytes of one line for one slot
MOST_SHARED_ROWS = 128  # a wider pass is a chunk of one prompt, on a GPU
SPARE_SEQUENCES = 256  # beside the running sequences. They keep prefixes for reuse, as far as there is memory

_Count = Annotated[int, msgspec.Meta(ge=1)]
_Size = Annotated[int, msgspec.Meta(ge=0)]


class Row(NamedTuple):
    """A line of the row table, in int32. A row of padding has all zeros."""

    sequence: int  # its line of the page table
    start: int  # the slot of its sequence's first row
    number: int  # its index among its sequence's rows in this pass
    rows: int  # how many rows its sequence has in this pass
    parent: int  # the `number` of the row that it continues, or -1 for the cached tokens
    is_tree: int  # some row of its sequence doesn't continue the one before it


class PageLayout(NamedTuple):
    """The contents of one group's pages. On a GPU only `lines` matters, since everything there lies slot by slot."""

    lines: int
    head_size: int
    state_width: int = 0


class Paging(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a graph's paged variant has that the standard graph doesn't.

    None of its tensors depends on the context, so its `context` may be longer than the standard graph's.
    """

    context: _Count
    lines: _Size  # of a page: any hidden states, and then keys and values, layer by layer
    short_rope_length: _Size = 0  # see `Geometry`
    # A `geometry.SlidingLayers`, if sliding layers have pages of their own, which are freed as the window moves on.
    sliding: tuple[_Count, _Count, _Count, _Count] | None = None
    # onnxruntime's operators in this variant that may round a row differently in another pass.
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
    """Returns the lines that `width` channels of float32 hidden states take."""
    return 2 * lines_for(width)


def pages_for(slots: int) -> int:
    return -(-slots // PAGE)
