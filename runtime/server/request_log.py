"""A line of log for each request. It has counts and causes, and never a word of the request or of its answer."""

import logging
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...errors import visible
from ..results import Stats
from .errors import GONE, ApiError, as_api_error

_OUTCOME = "foredraft.outcome"  # its key in the ASGI scope
_POLLED = ("/health", "/metrics")
_LONGEST_PATH = 100
_RESPONSE_ID = re.compile(r"(?<=resp_)\w+")  # without an API key, knowing it is enough to read the response

_log = logging.getLogger("foredraft.server")


@dataclass
class Outcome:
    status: int = GONE
    failure: ApiError | None = None
    stats: Sequence[Stats] = ()  # of each choice

    def fail(self, failure: ApiError) -> None:
        self.status = failure.status
        self.failure = failure


def outcome_of(scope: Scope) -> Outcome:
    """Return the request's `Outcome`, which a route fills in for the log."""
    outcome: Outcome = scope[_OUTCOME]
    return outcome


class RequestLog:
    """ASGI middleware that logs a line for each HTTP request when it ends."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        outcome = scope[_OUTCOME] = Outcome()
        started = time.perf_counter()
        status = GONE

        async def watched_send(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            is_last = message["type"] == "http.response.body" and not message.get("more_body")
            if is_last and outcome.failure is None:  # a stream's status is sent before it can fail
                outcome.status = status
            await send(message)

        try:
            await self._app(scope, receive, watched_send)
        except Exception as error:
            outcome.fail(as_api_error(error))
            raise
        finally:
            _write(scope, outcome, time.perf_counter() - started)


def _write(scope: Scope, outcome: Outcome, seconds: float) -> None:
    path = visible(_RESPONSE_ID.sub("...", scope["path"][:_LONGEST_PATH])).replace("\n", "\\n")
    line = f"{scope['method']} {path} {outcome.status} in {seconds:.3f} s"
    if stats := outcome.stats:
        line += (
            f", {sum(each.prompt_tokens for each in stats)} prompt tokens "
            f"({sum(each.reused_tokens for each in stats)} cached), {sum(each.new_tokens for each in stats)} new"
        )
    failure = outcome.failure
    if failure and failure.status != GONE:
        level = logging.ERROR if failure.status == 500 else logging.WARNING
        _log.log(level, "%s: %s", line, failure.cause, exc_info=failure.unexpected)
    elif outcome.status == GONE:
        _log.info("%s: The client left.", line)
    else:
        _log.log(logging.DEBUG if path.endswith(_POLLED) else logging.INFO, "%s", line)
