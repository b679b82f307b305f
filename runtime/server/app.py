"""The server's routes."""

import hmac
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import llguidance  # noqa: F401  (so that a missing extra shows at the start, and not in the first schema)
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from ...errors import ClosedError, ForedraftError
from ..pipeline import Call, Pipeline
from ..text.prompts import LONG_PROMPT, Prompt
from .metrics import Metrics
from .protocol import ApiError, Body, ChatBody, TextBody, read_body
from .responses import ChatReply, Reply, TextReply
from .streaming import GONE, Answer, Exchange, as_api_error, json_response
from .tool_calls import CallFinder, frame, offered

_Read = Callable[[bytes], tuple[Call, Body, Reply]]


class Server:
    """It has no lifespan events, since a mounted app gets none."""

    def __init__(self, pipeline: Pipeline, api_key: str | None, name: str | None, max_body: int) -> None:
        self._pipeline = pipeline
        self._dispatcher = pipeline.dispatcher
        self._bytes_of = pipeline.grammars.bytes_of
        with suppress(ForedraftError):
            self._bytes_of(0)  # builds llguidance's table now, since that holds the GIL for tenths of a second
        self._api_key = api_key
        self._max_body = max_body
        self._name = name or pipeline.bundle.manifest.target.source
        self._model = {"id": self._name, "object": "model", "created": int(time.time()), "owned_by": "foredraft"}
        self._metrics = Metrics(self._dispatcher.counts)
        routes = [
            Route("/v1/chat/completions", self._chat, methods=["POST"]),
            Route("/v1/completions", self._completion, methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._one_model),
            Route("/health", self._health),
            Route("/metrics", self._report),
        ]
        self.app = Starlette(routes=routes, exception_handlers={ApiError: _refusal, HTTPException: _refusal})

    async def _chat(self, request: Request) -> Response:
        return await self._generate(request, self._read_chat)

    async def _completion(self, request: Request) -> Response:
        return await self._generate(request, self._read_completion)

    async def _models(self, request: Request) -> Response:
        self._authorize(request)
        return json_response({"object": "list", "data": [self._model]})

    async def _one_model(self, request: Request) -> Response:
        self._authorize(request)
        if request.path_params["name"] != self._name:
            raise ApiError(404, f"This server's one model is {self._name}.", "model", "model_not_found")
        return json_response(self._model)

    async def _health(self, request: Request) -> Response:
        self._require_open()
        return json_response({"status": "ok"})

    async def _report(self, request: Request) -> Response:
        self._authorize(request)
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _generate(self, request: Request, read: _Read) -> Response:
        try:
            self._authorize(request)
            self._require_open()
            answer = self._answer(await self._read(request), read)
            return Exchange(answer, self._pipeline.preparers, self._metrics.count)
        except ClientDisconnect:
            failure = ApiError(GONE, "The client left before its request was whole.")
        except ApiError as error:
            failure = error
        self._metrics.count(failure.status)
        return json_response(failure.body, failure.status)

    @asynccontextmanager
    async def _answer(self, data: bytes, read: _Read) -> AsyncIterator[Answer]:
        """The request has its place in the queue before its body is even parsed."""
        manner: list[tuple[Reply, bool, bool]] = []

        def read_call() -> Call:
            call, body, reply = read(data)
            manner.append((reply, bool(body.stream), body.wants_usage))
            return call

        with self._dispatcher.reserve() as place:
            try:
                request = await self._pipeline.arequest(read_call, len(data) > LONG_PROMPT)
            except ClosedError:
                raise
            except ForedraftError as error:
                raise ApiError(400, str(error)) from None
            except RecursionError:
                raise ApiError(400, "The request is nested too deeply. Flatten it.") from None
            reply, streamed, wants_usage = manner[0]
            yield Answer(self._dispatcher.achunks(request, streamed, place), reply, streamed, wants_usage)

    def _read_chat(self, data: bytes) -> tuple[Call, Body, Reply]:
        body = read_body(data, ChatBody)
        messages, options = frame(body, self._pipeline.template.reads_tools)
        most_calls = 1 if body.parallel_tool_calls is False else None
        reply = ChatReply(self._name, self._bytes_of, CallFinder(offered(body)), most_calls)
        return self._call(messages, body.options() | options), body, reply

    def _read_completion(self, data: bytes) -> tuple[Call, Body, Reply]:
        body = read_body(data, TextBody)
        return self._call(body.one_prompt(), body.options()), body, TextReply(self._name, self._bytes_of)

    def _call(self, prompt: Prompt, options: dict[str, object]) -> Call:
        if options["logprobs"] is not None:
            self._bytes_of(0)  # refuses now, if llguidance can't read the tokenizer
        return prompt, options

    async def _read(self, request: Request) -> bytes:
        data = bytearray()
        async for part in request.stream():
            data += part
            if len(data) > self._max_body:
                raise ApiError(413, f"The request is larger than this server's {self._max_body} bytes. Shorten it.")
        return bytes(data)

    def _authorize(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if self._api_key and not (
            scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode(), self._api_key.encode())
        ):
            message = "The API key is missing or wrong. Send the header `Authorization: Bearer KEY`."
            raise ApiError(401, message, code="invalid_api_key")

    def _require_open(self) -> None:
        try:
            self._dispatcher.require_open()
        except ClosedError as error:
            raise as_api_error(error) from None


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        remedy = "POST to /v1/chat/completions or /v1/completions, or GET /v1/models, /health or /metrics."
        error = ApiError(error.status_code, f"{error.detail}. {remedy}")
    if not isinstance(error, ApiError):
        raise error
    return json_response(error.body, error.status)
