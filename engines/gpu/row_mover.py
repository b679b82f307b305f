"""Moving a tree's accepted rows into place, in every layer, with one launch of a small kernel."""

import logging
import struct
from collections.abc import Sequence

import numpy as np

from ...errors import ForedraftError
from ..bundle.geometry import WIDEST_GPU_PREFILL
from ..cuda import Box, Device

_WORD = 4  # bytes

# A block for each head of each tensor, and a thread for each word of a slot. Slot i gets slot `sources[i]`, in
# ascending order, so no thread reads what it has overwritten, and no two threads share an address.
PTX = b"""
.version 6.3
.target sm_75
.address_size 64

// move: u64 first slot, u64 tensor pitch, u64 head pitch, u32 slot bytes, u32 count, u8 sources[256]
.visible .entry move_rows(.param .align 8 .b8 move[288])
{
    .reg .u64 %base, %pitch, %wide, %next, %from, %to;
    .reg .u32 %index, %slot, %left, %word;
    .reg .pred %more;

    ld.param.u64 %base, [move];
    cvta.to.global.u64 %base, %base;
    ld.param.u64 %pitch, [move+8];
    mov.u32 %index, %ctaid.y;
    cvt.u64.u32 %wide, %index;
    mad.lo.u64 %base, %wide, %pitch, %base;
    ld.param.u64 %pitch, [move+16];
    mov.u32 %index, %ctaid.x;
    cvt.u64.u32 %wide, %index;
    mad.lo.u64 %base, %wide, %pitch, %base;
    mov.u32 %index, %tid.x;
    mad.wide.u32 %base, %index, 4, %base;
    ld.param.u32 %slot, [move+24];
    ld.param.u32 %left, [move+28];
    cvt.u64.u32 %wide, %slot;
    mov.u64 %next, move;
    mov.u64 %to, %base;
ROW:
    ld.param.u8 %index, [%next+32];
    mad.wide.u32 %from, %index, %slot, %base;
    ld.global.u32 %word, [%from];
    st.global.u32 [%to], %word;
    add.u64 %to, %to, %wide;
    add.u64 %next, %next, 1;
    sub.u32 %left, %left, 1;
    setp.ne.u32 %more, %left, 0;
    @%more bra ROW;
    ret;
}
"""
_ARGUMENT = struct.Struct(f"<3Q2I{WIDEST_GPU_PREFILL}s")


class RowMover:
    """Moves rows within a KV cache by one kernel launch, or row by row if the driver can't compile the kernel."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._argument = np.zeros(_ARGUMENT.size, np.uint8)  # a launch copies it
        self._arguments = np.array([self._argument.ctypes.data], np.uint64)
        self._arguments_address = self._arguments.ctypes.data
        try:
            self._kernel = device.load_kernel(PTX, b"move_rows")
        except ForedraftError as error:
            self._kernel = None
            logging.getLogger("foredraft").warning("Accepted rows will be moved one by one. %s", error)

    def move(self, box: Box, tensors: int, heads: int, slot: int, pairs: Sequence[tuple[int, int]]) -> None:
        """Copies slots in every head of every tensor.

        `pairs` come from `backend.moves`, and `slot` is a slot's bytes.
        """
        if self._kernel is None or slot % _WORD:
            for source, destination in pairs:
                self._device.copy_box(box.after(destination * slot), box.after(source * slot), slot, heads, tensors)
            return
        first = pairs[0][1]
        sources = bytes([source - first for source, _ in pairs])
        _ARGUMENT.pack_into(self._argument.data, 0, *box.after(first * slot), slot, len(pairs), sources)
        self._device.run_kernel(self._kernel, (heads, tensors), slot // _WORD, self._arguments_address)
