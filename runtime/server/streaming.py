"""One request's answer over ASGI, which ends as soon as its client has gone."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, suppress
from typing import NamedTuple, TypeVar

import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..results import Chunk, Stats
from ..scheduling.preparation import Preparers
from .api.reply import Json, Reply
from .choices import Choices
from .errors import GONE, ApiError, as_api_error
from .request_log import outcome_of

_FEW_LOGPROBS = 32  # tokens whose alternatives take a millisecond to describe
_FEW_CHARACTERS = 2000  # characters that take a millisecond to search for tool calls
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]

_Described = TypeVar("_Described")


def json_response(value: object, status: int = 200) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
    return Response(msgspec.json.encode(value), status, headers, "application/json")


def error_response(scope: Scope, failure: ApiError) -> Response:
    outcome_of(scope).fail(failure)
    return json_response(failure.anthropic_body if is_anthropics(scope) else failure.body, failure.status)


def is_anthropics(scope: Scope) -> bool:
    """Whether the client speaks Anthropic's API, whose clients name its version on every route."""
    return "/v1/messages" in scope["path"] or "anthropic-version" in Headers(scope=scope)


class Answer(NamedTuple):
    """A request that is ready to run, and how to send what it makes."""

    choices: Choices
    reply: Reply
    streamed: bool
    preparers: Preparers


class Exchange(Response):
    """The ASGI response that prepares a request, runs it and sends its answer, and cancels it if the client leaves.

    Nothing is sent before the first chunk, so that a bad request or a full queue gets its own HTTP status.
    """

    def __init__(
        self,
        answer: AbstractAsyncContextManager[Answer],
        count: Callable[[int, Sequence[Stats]], None],
    ) -> None:
        """Entering `answer` prepares the request. `count` is called at the end, with the status and the stats."""
        super().__init__()
        self._preparing = answer
        self._count = count
        self._status = GONE
        self._streaming = False
        self._stats: dict[int, Stats] = {}  # by choice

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
            stats = outcome_of(scope).stats = list(self._stats.values())
            self._count(self._status, stats)
        with suppress(OSError):  # how some servers tell that the client has gone
            if answering.done():
                answering.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with self._preparing as answer:
                ending = await (self._stream(answer, send) if answer.streamed else self._whole(answer))
        except OSError:
            raise
        except Exception as error:
            failure = as_api_error(error)
            self._status = failure.status
            if not self._streaming:
                await error_response(scope, failure)(scope, receive, send)
                return
            outcome_of(scope).fail(failure)
            ending = answer.reply.failure_events(failure)
        else:
            self._status = 200
        if self._streaming:
            await self._send_events(send, answer.reply, ending)
            await send({"type": "http.response.body", "body": answer.reply.end_of_stream})
        else:
            await json_response(ending[0], self._status)(scope, receive, send)

    async def _whole(self, answer: Answer) -> list[Json]:
        chunks = await answer.choices.whole()
        self._stats = {index: chunk.stats for index, chunk in enumerate(chunks) if chunk.stats}
        return [await _describe(answer, chunks, answer.reply.whole, chunks)]

    async def _stream(self, answer: Answer, send: Send) -> list[Json]:
        """Send the events of each chunk as it comes, and return the events that end the stream, still unsent."""
        reply = answer.reply
        async with aclosing(answer.choices.stream()) as chunks:
            async for index, chunk in chunks:
                if chunk.stats:
                    self._stats[index] = chunk.stats
                await self._send_events(send, reply, await _describe(answer, [chunk], reply.events, index, chunk))
                await asyncio.sleep(0)  # or a backlog would be written on to a client that has left
        return reply.last_events([self._stats[index] for index in sorted(self._stats)])

    async def _send_events(self, send: Send, reply: Reply, events: Iterable[Json]) -> None:
        if not self._streaming:
            self._streaming = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        if body := b"".join(map(reply.encode_event, events)):
            await send({"type": "http.response.body", "body": body, "more_body": True})


async def _describe(
    answer: Answer, chunks: Sequence[Chunk], how: Callable[..., _Described], *what: object
) -> _Described:
    """Return `how(*what)`, which formats `chunks`, from another thread if they have much text or many logprobs."""
    logprobs = sum(len(chunk.logprobs or ()) + len(chunk.prompt_logprobs or ()) for chunk in chunks)
    if logprobs > _FEW_LOGPROBS or sum(len(chunk.text) for chunk in chunks) > _FEW_CHARACTERS:
        return await answer.preparers.run("long", lambda check: how(*what))
    return how(*what)
