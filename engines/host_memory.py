"""Large blocks of the host's memory, straight from the system, so that freeing one gives it back."""

import ctypes
import mmap
import sys
from contextlib import suppress

import numpy as np

from ..errors import ForedraftError
from .backend import Bytes


def zeroed(size: int, purpose: str, remedy: str = "lower `cache_tokens`") -> Bytes:
    try:
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise ForedraftError(f"Cannot allocate {purpose}: {error.strerror}. Free some memory, or {remedy}.") from None
    return on_huge_pages(memory)


def on_huge_pages(memory: mmap.mmap) -> Bytes:
    """Where Linux grants them, they fill five times as fast, and weights are read from them a sixth faster."""
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def give_back_freed() -> None:
    """glibc keeps small blocks that were freed, such as a tokenizer's, for the thread that had them."""
    if sys.platform == "linux":
        with suppress(AttributeError):  # musl
            ctypes.CDLL(None).malloc_trim(0)
