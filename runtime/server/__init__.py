"""The OpenAI-compatible server. Importable without the `serve` extra."""

import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from ...errors import ForedraftError, importing
from ..generator import Generator, pipeline_of

DEFAULT_BODY = 1_000_000
NEEDS_PACKAGE = "Serving needs a package that is missing"

_ORIGIN = re.compile(r"\*|null|[a-z][a-z\d+.-]*://[^\s/A-Z*]+")

App = Callable[[Any, Any, Any], Awaitable[None]]


def create_app(
    generator: Generator,
    *,
    api_key: str | None = None,
    name: str | None = None,
    max_body: int = DEFAULT_BODY,
    separate_reasoning: bool = False,
    cors_origins: Sequence[str] = (),
) -> App:
    """The server as an ASGI application, to run or to mount. Closing the generator is left to its owner.

    `name` is the model's in answers, and `max_body` the bytes of the largest request. With `separate_reasoning`,
    every chat gets its reasoning apart. Browsers let pages from `cors_origins` call it.
    """
    if not isinstance(generator, Generator):
        raise ForedraftError(f"create_app was given {generator!r}: expected a Generator, as in Generator('bundle').")
    if api_key is not None and not (isinstance(api_key, str) and api_key.isascii() and api_key.split() == [api_key]):
        raise ForedraftError("The API key is not valid: expected ASCII text without spaces. Choose another, or none.")
    if name is not None and not (isinstance(name, str) and name and name.isprintable()):
        raise ForedraftError(f"name={name!r} is not valid: expected some printable text.")
    if type(max_body) is not int or max_body < 1:
        raise ForedraftError(f"max_body={max_body!r} is not valid: expected a whole number of bytes, 1 or more.")
    if not isinstance(separate_reasoning, bool):
        raise ForedraftError(f"separate_reasoning={separate_reasoning!r} is not valid: expected True or False.")
    check_origins(cors_origins)
    with importing("serve", NEEDS_PACKAGE):
        from .app import Server
    return Server(pipeline_of(generator), api_key, name, max_body, separate_reasoning, cors_origins).app


def check_origins(origins: object) -> None:
    """A browser's origin has no path, so one with a final slash would never match."""
    if not isinstance(origins, list | tuple) or not all(_ORIGIN.fullmatch(str(origin)) for origin in origins):
        raise ForedraftError(
            f"The CORS origins {origins!r} are not valid: expected a list of origins such as http://localhost:5173, "
            "in lower case and with no path, or * for all."
        )
