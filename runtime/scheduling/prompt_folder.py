"""The files of `prompt_cache`, which are never trusted if they are damaged."""

import logging
import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from ...engines.backend import Bytes
from ...engines.bounded_folder import BoundedFolder
from ...errors import ForedraftError

_DEFAULT_BYTES = 10_000_000_000
_OWN_FOLDER = "foredraft-prompts"  # so that nothing else in the user's folder is ever deleted
_CHECKSUM_BYTES = 4


class PromptFolder(BoundedFolder):
    """The size-limited folder that holds cached prompts. Each file ends in the CRC-32 of its name and content."""

    def __init__(self, parent: str | os.PathLike[str], most_bytes: int | None) -> None:
        path = Path(os.path.expanduser(parent), _OWN_FOLDER).absolute()  # noqa: PTH111  (Path's may raise)
        try:
            super().__init__(path, most_bytes or _DEFAULT_BYTES, within_half_the_disk=not most_bytes)
            self.make_room(0)
        except (OSError, ValueError) as error:
            raise ForedraftError(
                f"Cannot keep prompts in {path}: {getattr(error, 'strerror', error)}. Give `prompt_cache` a folder "
                "of your own."
            ) from None
        self._has_warned = False

    def has(self, name: str) -> bool:
        return os.path.exists(self.path / name)  # noqa: PTH110  (Path's may raise)

    def read(self, name: str) -> Bytes | None:
        """Return a file's content, or None if it is missing or damaged.

        A damaged file is deleted, so that it will be written again.
        """
        with suppress(OSError):
            stored = np.fromfile(self.path / name, np.uint8)
            content = stored[:-_CHECKSUM_BYTES]
            if stored[-_CHECKSUM_BYTES:].tobytes() == _checksum(name, [content]):
                return content
            (self.path / name).unlink()
        return None

    def write(self, name: str, parts: Sequence[Bytes]) -> None:
        """Write `parts` and their checksum as the file `name`. A failure is not raised: the first logs a warning."""
        try:
            with self.creating(name, _CHECKSUM_BYTES + sum(part.nbytes for part in parts)) as file:
                file.writelines([*(part.data for part in parts), _checksum(name, parts)])
        except OSError as error:
            if not self._has_warned:
                logging.getLogger("foredraft").warning("Cannot keep a prompt in %s: %s.", self.path, error.strerror)
            self._has_warned = True


def _checksum(name: str, parts: Sequence[Bytes]) -> bytes:
    checksum = zlib.crc32(name.encode())
    for part in parts:
        checksum = zlib.crc32(part.data, checksum)
    return checksum.to_bytes(_CHECKSUM_BYTES, "little")
