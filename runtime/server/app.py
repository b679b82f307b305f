"""The server's routes."""

import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial

import llguidance  # noqa: F401  (so that a missing extra shows at the start, and not in the first schema)
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from ...errors import ClosedError, ForedraftError, QueueFullError
from ..pipeline import Pipeline
from ..request_builder import Call
from ..text.prompt_limits import Check
from ..text.prompts import LONG_PROMPT
from .access import PageGuard, key_of
from .api.chat import read_chat
from .api.completions import read_completion
from .api.framing import Framer
from .api.reply import Json
from .api.responses import STATELESS, read_response
from .api.service import Job, Service
from .api.tokenizing import detokenize, tokenize
from .choices import Choices
from .errors import GONE, ApiError, as_api_error, refusal
from .metrics import Metrics
from .request_log import RequestLog
from .streaming import Answer, Exchange, error_response, json_response

_Read = Callable[[bytes, Service], Job]
_Convert = Callable[[bytes, Service, Pipeline, Check], Json]

_GENERATING: dict[str, _Read] = {
    "/v1/chat/completions": read_chat,
    "/v1/responses": read_response,
    "/v1/completions": read_completion,
}
_CONVERTING: dict[str, _Convert] = {"/tokenize": tokenize, "/detokenize": detokenize}


class Server:
    """It has no lifespan events, since a mounted app gets none. `create_app` checks its arguments."""

    def __init__(
        self,
        pipeline: Pipeline,
        api_keys: Sequence[str],
        name: str | None,
        max_body: int,
        separate_reasoning: bool,
        cors_origins: Sequence[str],
        allowed_hosts: Sequence[str],
    ) -> None:
        self._pipeline = pipeline
        self._dispatcher = pipeline.dispatcher
        self._service = Service(
            name=name or pipeline.name,
            framer=Framer(pipeline.builder.template, pipeline.tokenizer),
            bytes_of=pipeline.builder.grammars.bytes_of,
            spell=pipeline.tokenizer.spell,
            separates_reasoning=separate_reasoning,
        )
        with suppress(ForedraftError):
            self._service.bytes_of(0)  # builds llguidance's table now, since that holds the GIL for tenths of a second
        self._api_keys = api_keys
        self._max_body = max_body
        self._model = {
            "id": self._service.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "foredraft",
            "max_model_len": pipeline.limits.context,
        }
        self._metrics = Metrics(self._dispatcher.counts)
        routes = [
            *(Route(path, partial(self._generate, read), methods=["POST"]) for path, read in _GENERATING.items()),
            *(Route(path, partial(self._convert, how), methods=["POST"]) for path, how in _CONVERTING.items()),
            Route("/v1/responses/{rest:path}", self._stored, methods=["GET", "POST", "DELETE"]),
            Route("/v1/conversations{rest:path}", self._stored, methods=["GET", "POST", "DELETE"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._one_model),
            Route("/health", self._health),
            Route("/metrics", self._report),
        ]
        middleware = [Middleware(RequestLog), Middleware(PageGuard, cors_origins, allowed_hosts, bool(api_keys))]
        if cors_origins:
            cors = Middleware(CORSMiddleware, cors_origins, allow_methods=["GET", "POST"], allow_headers=["*"])
            middleware.append(cors)
        handlers = dict.fromkeys((ApiError, HTTPException, ClientDisconnect, ClosedError, QueueFullError), _refused)
        self.app = Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)

    async def _models(self, request: Request) -> Response:
        self._authorize(request)
        return json_response({"object": "list", "data": [self._model]})

    async def _one_model(self, request: Request) -> Response:
        self._authorize(request)
        if request.path_params["name"] != self._service.name:
            raise ApiError(404, f"This server's one model is {self._service.name}.", "model", "model_not_found")
        return json_response(self._model)

    async def _stored(self, request: Request) -> Response:
        self._authorize(request)
        raise ApiError(404, f"Stored responses and conversations are not supported. {STATELESS}")

    async def _health(self, request: Request) -> Response:
        self._dispatcher.require_open()
        return json_response({"status": "ok"})

    async def _report(self, request: Request) -> Response:
        self._authorize(request)
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _convert(self, convert: _Convert, request: Request) -> Response:
        """It holds a place in the queue, which bounds the work that can pile up."""
        self._authorize(request)
        data = await self._read(request)
        with self._dispatcher.reserve(), _refusing():
            return await self._pipeline.preparers.run(
                "long" if len(data) > LONG_PROMPT else "quick",
                lambda check: json_response(convert(data, self._service, self._pipeline, check)),
            )

    async def _generate(self, read: _Read, request: Request) -> Response:
        try:
            api_key = self._authorize(request)
            data = await self._read(request)
        except (ApiError, ClientDisconnect, ClosedError) as error:
            self._metrics.count(_failure(error).status)
            raise
        return Exchange(self._answer(data, read, api_key), self._pipeline.preparers, self._metrics.count)

    @asynccontextmanager
    async def _answer(self, data: bytes, read: _Read, api_key: str | None) -> AsyncIterator[Answer]:
        """The request has its place in the queue before its body is even parsed."""
        jobs: list[Job] = []

        def read_call() -> Call:
            jobs.append(read(data, self._service))
            if jobs[0].call.options.get("logprobs") is not None:
                self._service.bytes_of(0)  # refuses now, if llguidance can't read the tokenizer
            return jobs[0].call_by(api_key)

        with self._dispatcher.reserve() as reservation:
            with _refusing():
                first, compiled = await self._pipeline.arequest(read_call, len(data) > LONG_PROMPT)
            (job,) = jobs
            choices = Choices(self._pipeline, first, compiled, job.n, reservation)
            yield Answer(choices, job.reply(compiled.calls), job.body.stream)

    async def _read(self, request: Request) -> bytes:
        self._dispatcher.require_open()
        data = bytearray()
        async for part in request.stream():
            data += part
            if len(data) > self._max_body:
                raise ApiError(413, f"The request is larger than this server's {self._max_body} bytes. Shorten it.")
        return bytes(data)

    def _authorize(self, request: Request) -> str | None:
        return key_of(request.headers, self._api_keys)


@contextmanager
def _refusing() -> Iterator[None]:
    """Around the preparing of a request, where an error is the client's."""
    try:
        yield
    except ForedraftError as error:
        raise refusal(error) from None
    except RecursionError:
        raise ApiError(400, "The request is nested too deeply. Flatten it.") from None


def _failure(error: Exception) -> ApiError:
    if isinstance(error, ClientDisconnect):
        return ApiError(GONE, "The client left before its request was whole.")
    if isinstance(error, HTTPException):
        remedy = f"POST to {', '.join([*_GENERATING, *_CONVERTING])}, or GET /v1/models, /health or /metrics."
        return ApiError(error.status_code, f"{error.detail}. {remedy}", cause=f"{error.detail}.")
    return as_api_error(error)


async def _refused(request: Request, error: Exception) -> Response:
    return error_response(request.scope, _failure(error))
