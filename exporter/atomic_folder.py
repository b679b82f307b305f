"""Putting a bundle in place atomically: the destination holds the old bundle or the new one, never a part.

Importable without the `export` extra.
"""

import ctypes
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..engines.bundle.reader import listed_files
from ..engines.files import locked_folder
from ..errors import ForedraftError

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


@contextmanager
def staged(destination: Path, force: bool) -> Iterator[Path]:
    """Yields an empty folder, which becomes `destination` if the body succeeds.

    It lies in a hidden staging folder beside the destination. The next write there clears what a killed one left.
    """
    try:
        resolved = Path(os.path.realpath(destination))
        _check_destination(resolved, force)
        staging = resolved.with_name(f".{resolved.name}.partial")
        new = staging / "new"
        old = staging / "old"
        with locked_folder(staging, f"Another export or build is writing {destination}. Wait for it to finish."):
            try:
                _tidy(resolved, new, old)
                _check_destination(resolved, force)
                new.mkdir()
                yield new
                for path in [*new.rglob("*"), new]:
                    _sync(path)
                _check_destination(resolved, force)  # files may have been put there meanwhile
                _replace(resolved, new, old)
                _sync(resolved.parent)
            finally:
                _tidy(resolved, new, old)
    except OSError as error:
        raise ForedraftError(
            f"Cannot write {destination}: {error.strerror or error}. Check the free disk space and the "
            "permissions, or choose another place with `-o`."
        ) from None


def _check_destination(destination: Path, force: bool) -> None:
    if not destination.exists():
        return
    if not destination.is_dir():
        raise ForedraftError(f"{destination} is a file. Name a new or empty folder with `-o`.")
    present = {path.name for path in destination.iterdir()}
    if others := sorted(present - (listed_files(destination) or set())):
        raise ForedraftError(
            f"{destination} holds files that are not part of a bundle, such as {others[0]}, and `--force` replaces "
            "only a bundle. Move them, or name a new or empty folder with `-o`."
        )
    if present and not force:
        raise ForedraftError(f"{destination} already holds a bundle. Add `--force` to replace it.")
    if destination == Path.cwd() or os.path.ismount(destination):
        raise ForedraftError(
            f"{destination} is the current folder or a mount point, which can't be replaced in one step. Name a "
            f"folder inside it, such as `-o {destination / 'bundle'}`."
        )


def _tidy(destination: Path, new: Path, old: Path) -> None:
    if old.exists() and not destination.exists():  # stopped between the two renames of `_replace`
        old.rename(destination)
    for folder in (new, old):
        shutil.rmtree(folder, ignore_errors=True)


def _replace(destination: Path, new: Path, old: Path) -> None:
    if destination.exists():
        if _exchange(new, destination):
            return
        destination.rename(old)
    new.rename(destination)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders atomically, and returns True. Returns False where the system or the file system can't."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return rename is not None and rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0


def _sync(path: Path) -> None:
    if path.is_dir() and os.name == "nt":  # Windows can't open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
