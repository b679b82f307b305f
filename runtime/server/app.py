"""The server's routes."""

import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from datetime import datetime, timezone
from functools import partial
from typing import TypeVar

import llguidance  # noqa: F401  (so that a missing extra shows at the start, and not in the first schema)
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from ...errors import ClosedError, ForedraftError, QueueFullError
from ..generator import Generator, pipeline_of
from ..request_builder import Call
from ..scheduling.dispatcher import Reservation
from ..text.prompt_limits import Check
from ..text.prompts import LONG_PROMPT
from .access import PageGuard, key_of
from .api.anthropic.request import read_messages
from .api.chat import read_chat
from .api.completions import read_completion
from .api.framing import Framer
from .api.reply import Json
from .api.responses.listing import list_input
from .api.responses.request import NO_CONVERSATIONS, read_response
from .api.responses.store import Owner, ResponseStore
from .api.service import Job, Service
from .api.tokenizing import count_tokens, detokenize, tokenize
from .choices import Choices
from .errors import GONE, ApiError, as_api_error, refusal
from .metrics import Metrics
from .request_log import RequestLog
from .streaming import Answer, Exchange, error_response, is_anthropics, json_response

_DEFAULT_BODY = 1_000_000
_DEFAULT_BODY_WITH_IMAGES = 32_000_000  # a few photos, in base64
_ROUTES = "POST to /v1/chat/completions, /v1/responses, /v1/messages, /v1/completions, /tokenize or /detokenize"

_Result = TypeVar("_Result")
_Read = Callable[[bytes, Service], Job]
_Convert = Callable[[bytes, Service, Check], Json]


class Server:
    """The ASGI application, with all the routes.

    It has no lifespan events, since a mounted app gets none. `create_app` checks every argument but the generator.
    """

    def __init__(
        self,
        generator: Generator,
        api_keys: Sequence[str],
        name: str | None,
        max_body: int | None,
        separate_reasoning: bool,
        cors_origins: Sequence[str],
        allowed_hosts: Sequence[str],
    ) -> None:
        self._api_keys = api_keys
        self._name = name
        self._max_body = max_body
        self._separate_reasoning = separate_reasoning
        self.switch_to(generator)
        self._store = ResponseStore()
        self._metrics = Metrics(lambda: self._service.pipeline.dispatcher.counts())
        read_responses = partial(read_response, self._store)
        generating: dict[str, _Read] = {
            "/v1/chat/completions": read_chat,
            "/v1/completions": read_completion,
            "/v1/messages": read_messages,
            "/v1/responses": read_responses,
        }
        converting: dict[str, _Convert] = {
            "/tokenize": tokenize,
            "/detokenize": detokenize,
            "/v1/messages/count_tokens": partial(count_tokens, read_messages, {}),
            "/v1/responses/input_tokens": partial(count_tokens, read_responses, {"object": "response.input_tokens"}),
        }
        routes = [
            *(Route(path, partial(self._generate, read), methods=["POST"]) for path, read in generating.items()),
            *(Route(path, partial(self._convert, how), methods=["POST"]) for path, how in converting.items()),
            Route("/v1/responses/{id}", self._stored, methods=["GET", "DELETE"]),
            Route("/v1/responses/{id}/input_items", self._stored_input),
            Route("/v1/conversations{rest:path}", self._conversations, methods=["GET", "POST", "DELETE"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._one_model),
            Route("/health", self._health),
            Route("/metrics", self._report),
        ]
        middleware = [Middleware(RequestLog), Middleware(PageGuard, cors_origins, allowed_hosts, bool(api_keys))]
        if cors_origins:
            methods = ["GET", "POST", "DELETE"]
            middleware.append(Middleware(CORSMiddleware, cors_origins, allow_methods=methods, allow_headers=["*"]))
        handlers = dict.fromkeys((ApiError, HTTPException, ClientDisconnect, ClosedError, QueueFullError), _refused)
        self._app = Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    def switch_to(self, generator: Generator) -> None:
        if not isinstance(generator, Generator):
            raise ForedraftError(f"The app was given {generator!r}: expected a Generator, as in Generator('bundle').")
        pipeline = pipeline_of(generator)
        framer = Framer(pipeline.builder.template, pipeline.tokenizer)
        service = Service(self._name or pipeline.name, pipeline, framer, self._separate_reasoning)
        with suppress(ForedraftError):
            service.bytes_of(0)  # builds llguidance's table now, since that holds the GIL for tenths of a second
        self._loaded_at = int(time.time())
        self._service = service

    async def _models(self, request: Request) -> Response:
        self._authorize(request)
        model = self._model(request)
        if is_anthropics(request.scope):
            return json_response({"data": [model], "has_more": False, "first_id": model["id"], "last_id": model["id"]})
        return json_response({"object": "list", "data": [model]})

    async def _one_model(self, request: Request) -> Response:
        self._authorize(request)
        model = self._model(request)
        if request.path_params["name"] != model["id"]:
            raise ApiError(404, f"This server's one model is {model['id']}.", "model", "model_not_found")
        return json_response(model)

    def _model(self, request: Request) -> Json:
        name, context = self._service.name, self._service.pipeline.limits.context
        if is_anthropics(request.scope):
            loaded = datetime.fromtimestamp(self._loaded_at, timezone.utc)
            about = {"type": "model", "display_name": name, "created_at": loaded, "lifecycle": "active"}
            return {"id": name, **about, "max_input_tokens": context - 1}
        about = {"object": "model", "created": self._loaded_at, "owned_by": "foredraft"}
        return {"id": name, **about, "max_model_len": context}

    async def _stored(self, request: Request) -> Response:
        owner, response_id = self._owner(request), request.path_params["id"]
        if request.method == "DELETE":
            return json_response(self._store.delete(owner, response_id))
        if request.query_params.get("stream") == "true":
            raise ApiError(400, "A stored response is not streamed again. Ask for it whole.", "stream")
        return Response(self._store.get(owner, response_id).response, media_type="application/json")

    async def _stored_input(self, request: Request) -> Response:
        stored = self._store.get(self._owner(request), request.path_params["id"])
        return await self._prepared(None, True, lambda service, check: list_input(stored, request.query_params))

    def _owner(self, request: Request) -> Owner:
        return Owner(self._authorize(request), request.query_params.get("cache_salt"))

    async def _conversations(self, request: Request) -> Response:
        self._authorize(request)
        raise ApiError(404, f"Conversations are not supported. {NO_CONVERSATIONS}")

    async def _health(self, request: Request) -> Response:
        self._require_open()
        return json_response({"status": "ok"})

    async def _report(self, request: Request) -> Response:
        self._authorize(request)
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _convert(self, convert: _Convert, request: Request) -> Response:
        api_key = self._authorize(request)
        data = await self._read(request)
        return await self._prepared(api_key, _is_long(data), partial(convert, data))

    async def _prepared(self, api_key: str | None, is_long: bool, work: Callable[[Service, Check], Json]) -> Response:
        """Run `work` on another thread, and return its result as a JSON response.

        It holds a place in the queue meanwhile, which bounds the work that can pile up.
        """
        with self._reserving(api_key) as (service, _), _refusing():
            return await service.pipeline.preparers.run(
                "long" if is_long else "quick", lambda check: json_response(work(service, check))
            )

    async def _generate(self, read: _Read, request: Request) -> Response:
        try:
            api_key = self._authorize(request)
            data = await self._read(request)
        except (ApiError, ClientDisconnect, ClosedError) as error:
            self._metrics.count(_failure(error).status)
            raise
        return Exchange(self._answer(data, read, api_key), self._metrics.count)

    @asynccontextmanager
    async def _answer(self, data: bytes, read: _Read, api_key: str | None) -> AsyncIterator[Answer]:
        """Parse and prepare a generating request, and yield it ready to run.

        The request takes its place in the queue before its body is even parsed, and keeps it until the block ends.
        """
        jobs: list[Job] = []

        def read_call() -> Call:
            jobs.append(read(data, service))
            if jobs[0].call.options.get("logprobs") is not None:
                service.bytes_of(0)  # refuses now, if llguidance can't read the tokenizer
            return jobs[0].scoped_call(service)

        with self._reserving(api_key) as (service, reservation):
            pipeline = service.pipeline
            with _refusing():
                first, compiled = await pipeline.arequest(read_call, _is_long(data))
            (job,) = jobs
            choices = Choices(pipeline, first, compiled, job.n, reservation)
            yield Answer(choices, job.reply(compiled.calls), job.body.stream, pipeline.preparers)

    @contextmanager
    def _reserving(self, api_key: str | None) -> Iterator[tuple[Service, Reservation]]:
        """Reserve a place in the current generator's queue, and yield that generator's service and the reservation.

        The reservation keeps the generator open until the block ends.
        """
        with ExitStack() as held:
            yield self._on_current(
                lambda service: (
                    service._replace(api_key=api_key),
                    held.enter_context(service.pipeline.dispatcher.reserve()),
                )
            )

    def _require_open(self) -> None:
        self._on_current(lambda service: service.pipeline.dispatcher.require_taking_calls())

    def _on_current(self, act: Callable[[Service], _Result]) -> _Result:
        """Call `act` with the current generator's service, and try again if that was replaced and closed meanwhile.

        Another thread may switch generators, and close the earlier one, at any moment.
        """
        while True:
            service = self._service
            try:
                return act(service)
            except ClosedError:
                if service is self._service:
                    raise

    async def _read(self, request: Request) -> bytes:
        self._require_open()
        most = self._max_body or (_DEFAULT_BODY_WITH_IMAGES if self._service.pipeline.encoder else _DEFAULT_BODY)
        data = bytearray()
        async for part in request.stream():
            data += part
            if len(data) > most:
                raise ApiError(413, f"The request is larger than this server's {most} bytes. Shorten it.")
        return bytes(data)

    def _authorize(self, request: Request) -> str | None:
        return key_of(request.headers, self._api_keys)


def _is_long(body: bytes) -> bool:
    """Whether a request may take long to prepare. A short body may stand for a long stored conversation."""
    return len(body) > LONG_PROMPT or b'"previous_response_id"' in body or b'"item_reference"' in body


@contextmanager
def _refusing() -> Iterator[None]:
    """Convert errors from preparing a request to an `ApiError`. At that stage, an error is the client's fault."""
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
        remedy = f"{_ROUTES}, or GET /v1/models, /health or /metrics."
        return ApiError(error.status_code, f"{error.detail}. {remedy}", cause=f"{error.detail}.")
    return as_api_error(error)


async def _refused(request: Request, error: Exception) -> Response:
    return error_response(request.scope, _failure(error))
