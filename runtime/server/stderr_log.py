"""Where `foredraft serve` logs: standard error, which must not hold up the server if nobody reads it."""

import logging
import os
import queue
import threading
from contextlib import suppress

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


class _BackgroundHandler(logging.Handler):
    """Its thread bypasses `sys.stderr`, whose lock it would otherwise hold at exit."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[bytes] = queue.Queue(_BACKLOG)
        self._writer = threading.Thread(target=self._write, name="foredraft-log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        self._add(f"{self.format(record)}\n".encode(errors="backslashreplace"))

    def close(self) -> None:
        self._add(b"")
        self._writer.join(_LAST_WRITES)
        super().close()

    def _add(self, line: bytes) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(line)

    def _write(self) -> None:
        while line := self._lines.get():
            with suppress(OSError):
                os.write(_STDERR, line)
