"""Files of a bundle that are read after it has loaded, when someone may have replaced or overwritten them."""

import os
import sys
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import ForedraftError
from ..files import change_time, open_shared
from .manifest import Graph

_MOST_AT_ONCE = 1 << 30  # bytes. Systems refuse or shorten a read of over 2 GB


def changed_error(path: Path) -> ForedraftError:
    return ForedraftError(
        f"{path} was changed while the bundle was open. Load the bundle again, once it is whole. To update one that is "
        "in use, rename a new folder into its place."
    )


class HeldFile:
    """An open file that stays readable if its path is moved or deleted, and that detects a write to it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._file = open_shared(path)
        except OSError:
            raise changed_error(path) from None
        weakref.finalize(self, self._file.close)
        self._seeking = threading.Lock()
        self._seen = os.fstat(self.fileno())
        self._changed_at = change_time(self.fileno())
        self.size = self._seen.st_size

    def fileno(self) -> int:
        return self._file.fileno()

    @property
    def is_changed(self) -> bool:
        """Whether the file has been written since it was opened.

        A copy over it may restore the time of modification, so the time of the last status change counts too.
        """
        changed_at = change_time(self.fileno())  # first, so that the status shows whatever explains it
        before, now = self._seen, os.fstat(self.fileno())
        if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            return True
        if _standing(now) != _standing(before):  # a change of links, mode or owner explains a new time
            self._seen, self._changed_at = now, change_time(self.fileno())
            return False
        return changed_at != self._changed_at

    def check(self) -> None:
        """Raises ForedraftError if the file has changed, so that what was read may be wrong. Call it after reading."""
        if self.is_changed:
            raise changed_error(self.path)

    def read_into(self, buffer: memoryview, offset: int = 0) -> None:
        while len(buffer):
            part = buffer[:_MOST_AT_ONCE]
            if sys.platform == "win32":
                with self._seeking:
                    self._file.seek(offset)
                    count = self._file.readinto(part)
            else:  # a forked process shares the file's position
                count = os.preadv(self.fileno(), [part], offset)
            if not count:
                raise changed_error(self.path)
            buffer = buffer[count:]
            offset += count


def _standing(status: os.stat_result) -> tuple[int, ...]:
    return status.st_nlink, status.st_mode, status.st_uid, status.st_gid


class TokenTable:
    """A graph's `Table`, [vocabulary, width]. It stays on disk, and rows are read as they are needed."""

    def __init__(self, path: Path, dtype: str, width: int) -> None:
        self._file = HeldFile(path)
        self._dtype = dtype
        self._width = width

    def rows(self, tokens: Sequence[int]) -> NDArray[Any]:
        found = np.empty((len(tokens), self._width), self._dtype)
        for token, row in zip(tokens, found, strict=True):
            self._file.read_into(row.view(np.uint8).data, token * row.nbytes)
        self._file.check()
        return found


def open_table(folder: Path, graph: Graph) -> TokenTable | None:
    table = graph.table
    return TokenTable(folder / table.file, table.dtype, table.width) if table else None
