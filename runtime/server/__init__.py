"""The OpenAI-compatible server. Importable without the `serve` extra."""

from collections.abc import Awaitable, Callable
from typing import Any

from ...errors import ForedraftError, importing
from ..generator import Generator, pipeline_of

DEFAULT_BODY = 1_000_000
NEEDS_PACKAGE = "Serving needs a package that is missing"

App = Callable[[Any, Any, Any], Awaitable[None]]


def create_app(
    generator: Generator, *, api_key: str | None = None, name: str | None = None, max_body: int = DEFAULT_BODY
) -> App:
    """The server as an ASGI application, to run or to mount. Closing the generator is left to its owner.

    `name` is the model's in answers, and `max_body` the bytes of the largest request.
    """
    if not isinstance(generator, Generator):
        raise ForedraftError(f"create_app was given {generator!r}: expected a Generator, as in Generator('bundle').")
    if api_key is not None and not (isinstance(api_key, str) and api_key.isascii() and api_key.split() == [api_key]):
        raise ForedraftError("The API key is not valid: expected ASCII text without spaces. Choose another, or none.")
    if name is not None and not (isinstance(name, str) and name and name.isprintable()):
        raise ForedraftError(f"name={name!r} is not valid: expected some printable text.")
    if type(max_body) is not int or max_body < 1:
        raise ForedraftError(f"max_body={max_body!r} is not valid: expected a whole number of bytes, 1 or more.")
    with importing("serve", NEEDS_PACKAGE):
        from .app import Server
    return Server(pipeline_of(generator), api_key, name, max_body).app
