"""One request's answer over ASGI, which ends as soon as its client has gone."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractAsyncContextManager, aclosing, suppress
from typing import NamedTuple

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ...errors import ClosedError, ForedraftError, QueueFullError, SchemaError
from ..results import Chunk, Stats
from ..scheduling.preparation import Preparers
from .protocol import ApiError
from .responses import Json, Reply

GONE = 499  # the status by which metrics know a client that left

_FEW_LOGPROBS = 32  # tokens whose alternatives take a millisecond to describe
_log = logging.getLogger("foredraft.server")
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def json_response(value: object, status: int = 200) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
    return Response(msgspec.json.encode(value), status, headers, "application/json")


class Answer(NamedTuple):
    """A request that is ready to run, and how to send what it makes."""

    chunks: AsyncGenerator[Chunk, None]
    reply: Reply
    streamed: bool
    wants_usage: bool


class Exchange(Response):
    """Nothing is sent before the first chunk, so that a bad request or a full queue gets its own status."""

    def __init__(
        self,
        answer: AbstractAsyncContextManager[Answer],
        preparers: Preparers,
        count: Callable[[int, Stats | None], None],
    ) -> None:
        """Entering `answer` prepares the request."""
        super().__init__()
        self._preparing = answer
        self._preparers = preparers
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
        ending: object = None
        try:
            async with self._preparing as answer, aclosing(answer.chunks) as chunks:
                async for chunk in chunks:
                    if answer.streamed:
                        await self._send_event(send, answer.reply.event(chunk))
                        await asyncio.sleep(0)  # or a backlog would be written on to a client that has left
                ending = await self._ending(answer, chunk)
        except OSError:
            raise
        except Exception as error:
            failure = as_api_error(error)
            self._status = failure.status
            ending = failure.body
        else:
            self._status = 200
            self._stats = chunk.stats
        if not self._streaming:
            await json_response(ending, self._status)(scope, receive, send)
            return
        if ending:
            await self._send_event(send, ending)
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _ending(self, answer: Answer, last: Chunk) -> Json | None:
        """The whole answer, or a stream's usage if that was asked for."""
        stats = last.stats
        assert stats
        if answer.streamed:
            return answer.reply.usage_event(stats) if answer.wants_usage else None
        if len(last.logprobs or ()) > _FEW_LOGPROBS:
            return await self._preparers.run("long", lambda check: answer.reply.whole(last, stats))
        return answer.reply.whole(last, stats)

    async def _send_event(self, send: Send, event: object) -> None:
        if not self._streaming:
            self._streaming = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await send(
            {"type": "http.response.body", "body": b"data: %b\n\n" % msgspec.json.encode(event), "more_body": True}
        )


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, SchemaError):
        return ApiError(400, str(error))
    if isinstance(error, ClosedError):
        return ApiError(503, "The server is shutting down. Try again once it is back.")
    if isinstance(error, QueueFullError):
        return ApiError(429, "The server's queue is full. Try again shortly.", code="queue_full")
    if isinstance(error, ForedraftError):
        _log.error("A request failed: %s", error)
        return ApiError(500, str(error))
    _log.error("A request failed.", exc_info=error)
    return ApiError(500, "The request failed inside the server, whose log has the cause. Try it again.")
