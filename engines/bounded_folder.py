"""A folder of files that can be made again: private to its owner, and bounded in size."""

import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from errno import EACCES, ENOSPC
from pathlib import Path
from typing import BinaryIO

_SLACK = 20  # so small a part of the limit may be written between two looks at the folder, which others may share
_BLOCK_BYTES = 512  # of `st_blocks`


def bytes_on_disk(status: os.stat_result) -> int:
    """What a file takes without its holes."""
    return min(status.st_size, _BLOCK_BYTES * getattr(status, "st_blocks", status.st_size))


class BoundedFolder:
    """The file that was used longest ago goes first. None is ever changed in place. Its methods raise OSError."""

    def __init__(self, path: Path, most_bytes: int, within_half_the_disk: bool = True) -> None:
        self.path = path
        path.mkdir(0o700, parents=True, exist_ok=True)
        if sys.platform != "win32" and path.stat().st_uid != os.geteuid():
            raise OSError(EACCES, "It belongs to another user")
        path.chmod(0o700)
        room = shutil.disk_usage(path).free + sum(size for _, size, _ in self._files())
        self.most_bytes = min(most_bytes, room // 2) if within_half_the_disk else most_bytes
        self._allowance = 0

    @contextmanager
    def creating(self, name: str, size: int) -> Iterator[BinaryIO]:
        """The file, of about this size, gets its name once it is whole."""
        if size > self.most_bytes:
            raise OSError(ENOSPC, "The file is larger than the folder may be")
        if size > self._allowance:
            self.make_room(max(self.most_bytes // _SLACK, size))
        self._allowance -= size
        partial = self.path / f"{name}.{secrets.token_hex(4)}.partial"
        try:
            with open(partial, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                yield file
            partial.replace(self.path / name)
        finally:
            with suppress(OSError):
                partial.unlink(missing_ok=True)

    def touch(self, names: Sequence[str]) -> None:
        """Marks them as used, the first most recently."""
        now = time.time_ns()
        for index, name in enumerate(names):
            with suppress(OSError):
                os.utime(self.path / name, ns=(now - 1000 * index,) * 2)

    def make_room(self, size: int) -> None:
        files = sorted(self._files(), reverse=True)
        total = size + sum(own for _, own, _ in files)
        while files and total > self.most_bytes:
            _, own, path = files.pop()
            with suppress(OSError):  # Windows keeps a file that is mapped
                Path(path).unlink()
            total -= own
        self._allowance = size

    def _files(self) -> list[tuple[int, int, str]]:
        """When each was last used, what it takes without its holes, and its path."""
        found = []
        for entry in os.scandir(self.path):
            with suppress(FileNotFoundError):  # another process has just deleted it
                status = entry.stat()
                found.append((status.st_mtime_ns, bytes_on_disk(status), entry.path))
        return found
