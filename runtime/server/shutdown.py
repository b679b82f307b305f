"""Stopping uvicorn so that every client gets an answer or an error, and none is left hanging."""

import asyncio
import socket
import time
from collections.abc import Callable
from types import FrameType

import uvicorn

from . import App, settings

_LAST_WORDS = 2  # seconds in which clients may read their errors
_POLL = 0.05  # seconds


class GracefulServer(uvicorn.Server):
    """After the grace, or at a second signal, it ends the requests in errors. uvicorn would cancel them unanswered."""

    def __init__(self, app: App, end_requests: Callable[[], None]) -> None:
        super().__init__(uvicorn.Config(app, log_level="warning", lifespan="off"))
        self._end_requests = end_requests
        self._hurried = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._hurried = self.should_exit
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        cutting_off = asyncio.create_task(self._cut_off())
        try:
            await super().shutdown(sockets)
        finally:
            cutting_off.cancel()

    async def _cut_off(self) -> None:
        deadline = time.monotonic() + settings.GRACE
        while time.monotonic() < deadline and not self._hurried:
            await asyncio.sleep(_POLL)
        await asyncio.to_thread(self._end_requests)
        await asyncio.sleep(_LAST_WORDS)
        for connection in list(self.server_state.connections):  # those that neither send nor read
            connection.transport.abort()
