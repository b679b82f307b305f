"""What `foredraft serve` runs: the app on its bundle, and on any bundle that later takes that one's place."""

import gc
import logging
import math
import threading
from contextlib import suppress
from pathlib import Path

from ...engines.bundle.manifest import MANIFEST_FILE
from ...engines.bundle.reader import ENGINES_FOLDER
from ...engines.files import change_time
from ...engines.host_memory import give_back_freed
from ...errors import ForedraftError
from ..generator import Generator, pipeline_of
from .settings import ServerSettings

POLL = 0.5  # seconds between looks at the bundle

_log = logging.getLogger("foredraft.server")


class Host:
    """Owns the app and its generator, and loads the bundle again whenever its folder changes.

    A new bundle loads beside the old one, which then finishes its requests. A bundle that fails to load is not used.
    """

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._loaded = _contents(settings.bundle)  # before loading, so that a change meanwhile is seen
        self._open = [settings.load()]  # the last takes the requests, and any others are draining
        settings.start_log()  # only now, so that the address stays the first line that `serve` prints
        try:
            self.app = settings.app_for(self._open[0])
        except BaseException:
            self._open[0].close()
            raise
        _collect_garbage()
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="foredraft-watch", daemon=True)
        self._watcher.start()

    def close(self) -> None:
        """Stop watching the bundle, and close every generator. Requests that are still running end in errors."""
        self._closing.set()
        for generator in list(self._open):
            generator.close()
        self._watcher.join()  # it may be loading

    def _watch(self) -> None:
        """Poll the bundle's folder until the host closes, and swap in the new bundle when it has changed.

        The files must stay unchanged for one poll, since a copy may be under way. After a load fails, the next attempt
        waits for another change.
        """
        folder = self._settings.bundle
        seen = tried = None
        while not self._closing.wait(POLL):
            contents = _contents(folder)
            before, seen = seen, None if contents in (None, self._loaded) else _stamps(folder)
            if seen and seen == before and seen != tried:
                try:
                    self._swap()
                    self._loaded, tried = contents, None
                except Exception as error:
                    tried = seen
                    unexpected = not isinstance(error, ForedraftError)
                    _log.error("%s has changed, but the earlier bundle stays. %s", folder, error, exc_info=unexpected)

    def _swap(self) -> None:
        old, new = self._open[-1], self._settings.load()
        self._open.append(new)
        try:
            whole = pipeline_of(new).bundle.manifest.target.geometry.context
            if new.context < min(old.context, whole):
                raise ForedraftError(
                    f"Beside it, the new one has memory for a context of only {new.context}. Restart the server."
                )
            if self._closing.is_set():
                raise ForedraftError("The server is shutting down.")
            self.app.switch_to(new)
        except BaseException:
            self._open.pop().close()
            raise
        _log.info("%s has changed, and new requests now go to it.", self._settings.bundle)
        threading.Thread(target=self._retire, args=([old],), name="foredraft-drain", daemon=True).start()

    def _retire(self, held: list[Generator]) -> None:
        """Let a replaced generator finish its requests, then close it and free its memory.

        A thread keeps its arguments alive, so the generator comes in a list that it can be removed from.
        """
        held[0].close(drain=math.inf)
        self._open.remove(held.pop())
        _collect_garbage()


def _contents(folder: Path) -> list[bytes] | None:
    """Read the manifest and the engines' JSON files, which hold the checksums of all the bundle's other files.

    Returns None if they can't be read, as while there is no manifest.
    """
    with suppress(OSError):
        return [
            path.read_bytes() for path in (folder / MANIFEST_FILE, *sorted(folder.glob(f"{ENGINES_FOLDER}/*.json")))
        ]
    return None


def _stamps(folder: Path) -> list[tuple[Path, int, int]] | None:
    with suppress(OSError):
        paths = sorted([*folder.iterdir(), *folder.glob(f"{ENGINES_FOLDER}/*")])
        return [(path, path.stat().st_size, change_time(path)) for path in paths if path.is_file()]
    return None


def _collect_garbage() -> None:
    """Collect garbage, freeze the objects that are left, and return freed memory to the system.

    A collection holds the GIL, and freezing spares later ones from visiting what stays loaded.
    """
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    give_back_freed()
