"""One request's answer over ASGI, which ends as soon as its client has gone."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ...errors import ForedraftError, QueueFullError
from ..results import Chunk, Stats
from .protocol import ApiError, Body
from .responses import Reply

GONE = 499  # the status by which metrics know a client that left

_log = logging.getLogger("foredraft.server")
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def json_response(value: object, status: int = 200) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
    return Response(msgspec.json.encode(value), status, headers, "application/json")


class Exchange(Response):
    """Nothing is sent before the first chunk, so that a full queue or an early failure gets its own status."""

    def __init__(
        self, chunks: AsyncGenerator[Chunk, None], reply: Reply, body: Body, count: Callable[[int, Stats | None], None]
    ) -> None:
        super().__init__()
        self._chunks = chunks
        self._reply = reply
        self._asked = body
        self._count = count
        self._status = GONE
        self._streaming = False
        self._stats: Stats | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def wait_for_leaving() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        answering = asyncio.create_task(self._answer(scope, receive, send))
        leaving = asyncio.create_task(wait_for_leaving())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            leaving.cancel()
            self._count(self._status, self._stats)
        with suppress(OSError):  # how some servers tell that the client has gone
            if answering.done():
                answering.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with aclosing(self._chunks) as chunks:
                async for chunk in chunks:
                    if self._asked.stream:
                        await self._send_event(send, self._reply.event(chunk))
                        await asyncio.sleep(0)  # or a backlog would be written on to a client that has left
        except OSError:
            raise
        except Exception as error:
            failure = _as_api_error(error)
            self._status = failure.status
            ending = failure.body
        else:
            self._status = 200
            self._stats = chunk.stats
            describe = self._reply.usage_event if self._asked.stream else lambda stats: self._reply.whole(chunk, stats)
            ending = describe(chunk.stats) if chunk.stats else {}
        if not self._streaming:
            await json_response(ending, self._status)(scope, receive, send)
            return
        if self._status != 200 or self._asked.wants_usage:
            await self._send_event(send, ending)
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _send_event(self, send: Send, event: object) -> None:
        if not self._streaming:
            self._streaming = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await send(
            {"type": "http.response.body", "body": b"data: %b\n\n" % msgspec.json.encode(event), "more_body": True}
        )


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, QueueFullError):
        return ApiError(429, "The server's queue is full. Try again shortly.", code="queue_full")
    if isinstance(error, ForedraftError):
        _log.error("A request failed: %s", error)
        return ApiError(500, str(error))
    _log.error("A request failed.", exc_info=error)
    return ApiError(500, "The request failed inside the server, whose log has the cause. Try it again.")
