"""The server's routes."""

import asyncio
import hmac
import time
from collections.abc import Callable

import llguidance  # noqa: F401  (so that a missing extra shows at the start, and not in the first schema)
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from ...errors import ForedraftError
from ..pipeline import Pipeline
from ..text.prompts import Prompt
from .metrics import Metrics
from .protocol import ApiError, Body, ChatBody, TextBody, read_body
from .responses import ChatReply, Reply, TextReply
from .streaming import GONE, Exchange, json_response
from .tool_calls import CallFinder, frame, offered


class Server:
    """It has no lifespan events, since a mounted app gets none."""

    def __init__(self, pipeline: Pipeline, api_key: str | None, name: str | None, max_body: int) -> None:
        self._pipeline = pipeline
        self._dispatcher = pipeline.dispatcher
        self._bytes_of = pipeline.grammars.bytes_of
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
        return await self._generate(request, self._begin_chat)

    async def _completion(self, request: Request) -> Response:
        return await self._generate(request, self._begin_completion)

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

    async def _generate(self, request: Request, begin: Callable[[bytes], Exchange]) -> Response:
        try:
            self._authorize(request)
            self._require_open()
            # Templates, tokenizers and schemas take long enough to hold up other clients' streams.
            return await asyncio.to_thread(begin, await self._read(request))
        except ClientDisconnect:
            failure = ApiError(GONE, "The client left before its request was whole.")
        except ForedraftError as error:
            failure = ApiError(400, str(error))
        except RecursionError:
            failure = ApiError(400, "The request is nested too deeply. Flatten it.")
        except ApiError as error:
            failure = error
        self._metrics.count(failure.status)
        return json_response(failure.body, failure.status)

    def _begin_chat(self, data: bytes) -> Exchange:
        body = read_body(data, ChatBody)
        messages, options = frame(body, self._pipeline.template.reads_tools)
        most_calls = 1 if body.parallel_tool_calls is False else None
        reply = ChatReply(self._name, self._bytes_of, CallFinder(offered(body)), most_calls)
        return self._begin(body, messages, body.options() | options, reply)

    def _begin_completion(self, data: bytes) -> Exchange:
        body = read_body(data, TextBody)
        return self._begin(body, body.one_prompt(), body.options(), TextReply(self._name, self._bytes_of))

    def _begin(self, body: Body, prompt: Prompt, options: dict[str, object], reply: Reply) -> Exchange:
        request = self._pipeline.request(prompt, options)
        if request.options.logprobs is not None:
            self._bytes_of(0)  # its table is built on first use
        return Exchange(self._dispatcher.achunks(request, bool(body.stream)), reply, body, self._metrics.count)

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
        except ForedraftError:
            raise ApiError(503, "The server is shutting down. Try again once it is back.") from None


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        remedy = "POST to /v1/chat/completions or /v1/completions, or GET /v1/models, /health or /metrics."
        error = ApiError(error.status_code, f"{error.detail}. {remedy}")
    if not isinstance(error, ApiError):
        raise error
    return json_response(error.body, error.status)
