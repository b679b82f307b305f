"""Putting files in place."""

import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any


def write_atomically(path: Path, content: Any) -> None:
    """A reader finds the old file or the new one, never a part."""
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
