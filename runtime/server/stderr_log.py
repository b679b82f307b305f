"""Where `foredraft serve` logs: standard error, which must not hold up the server if nobody reads it."""

import logging
import os
import queue
import threading
from contextlib import suppress

from ..scheduling.log_records import REQUESTS

LOG_LEVELS = ("debug", "info", "warning", "error")

_BACKLOG = 10_000  # lines. Further ones are dropped
_LAST_WRITES = 1  # seconds that the backlog gets at exit
_STDERR = 2


def log_to_stderr(level: str) -> None:
    handler = _BackgroundHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("foredraft")
    logger.addHandler(handler)
    logger.setLevel(level.upper())
    logger.propagate = False
    REQUESTS.setLevel(logging.WARNING)  # the server logs its own line for each request


class _BackgroundHandler(logging.Handler):
    """A log handler that writes to standard error from its own thread, and drops lines if the backlog is full.

    The thread bypasses `sys.stderr`, whose lock it would otherwise hold at exit.
    """

    def __init__(self) -> None:
        super().__init__()
        self._backlog: queue.Queue[bytes | threading.Event] = queue.Queue(_BACKLOG)
        threading.Thread(target=self._write, name="foredraft-log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            self._backlog.put_nowait(f"{self.format(record)}\n".encode(errors="backslashreplace"))

    def flush(self) -> None:
        written = threading.Event()
        with suppress(queue.Full):
            self._backlog.put_nowait(written)
            written.wait(_LAST_WRITES)

    def _write(self) -> None:
        while True:
            item = self._backlog.get()
            if isinstance(item, threading.Event):
                item.set()
                continue
            with suppress(OSError):
                os.write(_STDERR, item)
