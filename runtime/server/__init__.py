"""The server, with OpenAI's and Anthropic's APIs. Importable without the `serve` extra."""

import re
from collections.abc import Sequence
from typing import Any, Protocol

from ...errors import ForedraftError, importing
from ..generator import Generator

NEEDS_PACKAGE = "Serving needs a package that is missing"

_ORIGIN = re.compile(r"\*|null|[a-z][a-z\d+.-]*://[^\s/A-Z*]+")
_HOST = re.compile(r"\*|[\w.-]+(:\d+)?", re.ASCII)


class App(Protocol):
    """An ASGI application."""

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None: ...

    def switch_to(self, generator: Generator) -> None:
        """Send new requests to `generator`.

        Requests under way stay with the earlier generator, which can then be drained.
        """


def create_app(
    generator: Generator,
    *,
    api_key: str | Sequence[str] | None = None,
    name: str | None = None,
    max_body: int | None = None,
    separate_reasoning: bool = True,
    cors_origins: Sequence[str] = (),
    allowed_hosts: Sequence[str] = (),
) -> App:
    """Create the server as an ASGI application, to run or to mount. Closing the generator is left to its owner.

    `api_key` may be a list, with a key for each client. `name` is the model's name in answers, and `max_body` the size
    of the largest request in bytes. Without `separate_reasoning`, a chat's reasoning stays in its content. Web pages
    may call the server only from `cors_origins`, and `allowed_hosts` are further host names that it answers to.
    """
    keys: list[Any] = (
        [] if api_key is None else list(api_key) if isinstance(api_key, list | tuple) and api_key else [api_key]
    )
    if not all(isinstance(key, str) and key.isascii() and key.split() == [key] for key in keys):
        raise ForedraftError("The API key is not valid: expected ASCII text without spaces. Choose another, or none.")
    if name is not None and not (isinstance(name, str) and name and name.isprintable()):
        raise ForedraftError(f"name={name!r} is not valid: expected some printable text.")
    if max_body is not None and (type(max_body) is not int or max_body < 1):
        raise ForedraftError(f"max_body={max_body!r} is not valid: expected a whole number of bytes, 1 or more.")
    if not isinstance(separate_reasoning, bool):
        raise ForedraftError(f"separate_reasoning={separate_reasoning!r} is not valid: expected True or False.")
    check_origins(cors_origins)
    check_hosts(allowed_hosts)
    with importing("serve", NEEDS_PACKAGE):
        from .app import Server
    return Server(generator, keys, name, max_body, separate_reasoning, cors_origins, allowed_hosts)


def check_origins(origins: object) -> None:
    """Raise `ForedraftError` unless `origins` is a list of valid CORS origins.

    A browser's origin has no path, so an entry with a final slash is refused: it would never match.
    """
    if not isinstance(origins, list | tuple) or not all(_ORIGIN.fullmatch(str(origin)) for origin in origins):
        raise ForedraftError(
            f"The CORS origins {origins!r} are not valid: expected a list of origins such as http://localhost:5173, "
            "in lower case and with no path, or * for all."
        )


def check_hosts(hosts: object) -> None:
    if not isinstance(hosts, list | tuple) or not all(_HOST.fullmatch(str(host)) for host in hosts):
        raise ForedraftError(
            f"The allowed hosts {hosts!r} are not valid: expected a list of names such as llm.example.com, with no "
            "scheme or path, or * for all."
        )
