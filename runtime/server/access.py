"""Who may call the server: API keys, and the guard against web pages that the user merely visits."""

import hmac
import ipaddress
import socket
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from .errors import ApiError
from .streaming import error_response


def key_of(headers: Headers, api_keys: Sequence[str]) -> str | None:
    """Return the API key that a request's headers carry, or None if the server has no keys.

    Raises `ApiError` (401) if the key is missing or wrong.
    """
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    matching = [key for each in given for key in api_keys if hmac.compare_digest(each.strip().encode(), key.encode())]
    if api_keys and not matching:
        message = "The API key is missing or wrong. Send the header `Authorization: Bearer KEY`, or `x-api-key: KEY`."
        raise ApiError(401, message, code="invalid_api_key")
    return matching[0] if matching else None


class PageGuard:
    """ASGI middleware that refuses requests from web pages that are not allowed, by their `Origin` and `Host`.

    A browser sends any page's POST to any address, with that page's `Origin`. A page can also have its own name resolve
    to this server (DNS rebinding), and then reads the answers too. That shows in `Host`.
    """

    def __init__(self, app: ASGIApp, origins: Sequence[str], hosts: Sequence[str], has_keys: bool) -> None:
        self._app = app
        self._origins = origins
        self._hosts = {"localhost", socket.gethostname().lower(), *map(_name_in, hosts)}
        self._has_keys = has_keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (error_response(scope, refusal) if refusal else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "localhost")
        is_own = self._is_own(_name_in(host), scope)
        if not (is_own or self._has_keys):  # a page has no key, so with keys a proxy may pass on any name
            message = "This server does not answer to the name in the Host header. Add that with `--allowed-host`."
            return ApiError(403, message, code="host_not_allowed")
        origin = headers.get("origin")
        if origin is None or origin in self._origins or "*" in self._origins:
            return None
        if is_own and origin.partition("://")[2] == host.lower():  # a page of the app that mounts this server
            return None
        message = "Web pages of this origin may not call this server. Add the origin with `--cors-origin`."
        return ApiError(403, message, code="origin_not_allowed")

    def _is_own(self, name: str, scope: Scope) -> bool:
        listening = (scope.get("server") or [None])[0]
        if name in self._hosts or "*" in self._hosts or name == listening or name.endswith(".localhost"):
            return True
        try:
            ipaddress.ip_address(name)  # unlike a name, an IP address can't be rebound to another machine
        except ValueError:
            return False
        return True


def _name_in(host: str) -> str:
    """Return the name in a `Host` header, in lower case and without its port. It is empty if `host` is malformed."""
    try:
        return (urlsplit(f"//{host}").hostname or "").removesuffix(".")
    except ValueError:
        return ""
