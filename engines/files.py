"""Putting files in place, and locking them."""

import os
import secrets
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl


def write_atomically(path: Path, content: Any) -> None:
    """Writes a file through a temporary one, so that a reader finds the old file or the new one, never a part."""
    partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink(missing_ok=True)


def link_or_copy(source: Path | str, destination: Path | str) -> None:
    try:
        os.link(source, destination)
    except OSError:  # not every file system has hard links
        shutil.copyfile(source, destination)


def try_lock(file: BinaryIO) -> bool:
    """Tries to lock an open file exclusively, without waiting. Returns False if another holds the lock.

    The system releases the lock when the file is closed or the process ends.
    """
    try:
        if sys.platform == "win32":
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True
