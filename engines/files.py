"""Putting files in place, locking them and noticing changes to them, in the same way on every system."""

import io
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from ..errors import ForedraftError

if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes import wintypes

    _kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel32.CreateFileW.restype = wintypes.HANDLE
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


@contextmanager
def locked_folder(folder: Path, busy: str) -> Iterator[None]:
    """Makes a staging folder and holds the lock file in it. If another holds that, raises ForedraftError with `busy`.

    Afterwards the lock file is gone, and so is the folder if it is empty.
    """
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "lock"
    with path.open("ab") as lock:
        # The last holder may have deleted the file since it was opened here.
        if not (try_lock(lock) and path.exists() and os.path.samestat(path.stat(), os.fstat(lock.fileno()))):
            raise ForedraftError(busy)
        try:
            yield
        finally:
            if sys.platform == "win32":  # which deletes no open file, and so none that the next holder has
                lock.close()
            with suppress(OSError):
                path.unlink(missing_ok=True)
                folder.rmdir()


def open_shared(path: Path) -> io.FileIO:
    """Opens a file for reading, and lets others delete or rename it meanwhile. On Windows, `open` would not."""
    if sys.platform == "win32":
        read, share_all, existing = wintypes.DWORD(0x80000000), 7, 3
        handle = _kernel32.CreateFileW(str(path), read, share_all, None, existing, 0, None)
        if handle == wintypes.HANDLE(-1).value:
            raise ctypes.WinError(ctypes.get_last_error())
        return io.FileIO(msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT))
    return io.FileIO(path)


def change_time(file: Path | int) -> int:
    """When a file, by its path or descriptor, last changed in any way. No copy can keep this time.

    It is only for comparing with itself. On Windows `st_ctime` won't do, since it is the time of creation there.
    """
    if sys.platform == "win32":
        if isinstance(file, Path):
            with open_shared(file) as opened:
                return change_time(opened.fileno())
        times = (ctypes.c_int64 * 5)()  # FILE_BASIC_INFO: creation, access, write, change, and the attributes
        handle = wintypes.HANDLE(msvcrt.get_osfhandle(file))
        if not _kernel32.GetFileInformationByHandleEx(handle, 0, times, ctypes.sizeof(times)):
            raise ctypes.WinError(ctypes.get_last_error())
        return int(times[3])
    return os.stat(file).st_ctime_ns  # noqa: PTH116  (it may be a descriptor)
