"""A cache folder for files that can be made again. It is private to its owner, and bounded in size."""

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

# Other processes may share the folder, so its size is measured again after each 1/_SLACK of the limit is written.
_SLACK = 20
_BLOCK_BYTES = 512  # the unit of `st_blocks`


def bytes_on_disk(status: os.stat_result) -> int:
    """Returns the disk space that a file takes, not counting the holes of a sparse file."""
    return min(status.st_size, _BLOCK_BYTES * getattr(status, "st_blocks", status.st_size))


class BoundedFolder:
    """A folder that stays within a size limit by deleting its least recently used files.

    No file is ever changed in place. The methods raise OSError.
    """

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
        """Makes room for about `size` bytes, and yields a new file to write. It gets its `name` once it is complete."""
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
        """Marks the named files as just used, with the first as the most recent."""
        now = time.time_ns()
        for index, name in enumerate(names):
            with suppress(OSError):
                os.utime(self.path / name, ns=(now - 1000 * index,) * 2)

    def make_room(self, size: int) -> None:
        files = sorted(self._files(), reverse=True)
        total = size + sum(own for _, own, _ in files)
        while files and total > self.most_bytes:
            _, own, path = files.pop()
            with suppress(OSError):  # Windows can't delete a file that is mapped
                Path(path).unlink()
            total -= own
        self._allowance = size

    def _files(self) -> list[tuple[int, int, str]]:
        """Returns each file's time of last use, its bytes on disk, and its path."""
        found = []
        for entry in os.scandir(self.path):
            with suppress(FileNotFoundError):  # another process has just deleted it
                status = entry.stat()
                found.append((status.st_mtime_ns, bytes_on_disk(status), entry.path))
        return found
