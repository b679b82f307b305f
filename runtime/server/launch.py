"""`foredraft serve`: listening, and stopping without cutting answers short."""

import ipaddress
import os
import signal
import socket
import sys
from contextlib import closing

from ...engines.progress import Announce
from ...errors import ForedraftError, importing
from . import NEEDS_PACKAGE
from .hosting import Host
from .settings import ServerSettings


def launch(settings: ServerSettings, replicas: int | None, announce: Announce) -> None:
    """Run the server, in this process or as `replicas` on Ray, until it is told to stop and has shut down."""
    with _bind(settings.host, settings.port) as listener:  # first, since a model takes seconds to load
        host, port = listener.getsockname()[:2]
        if not settings.api_keys and not ipaddress.ip_address(host).is_loopback:
            announce(f"Warning: anyone who can reach {host} may use this server. Set --api-key to prevent that.")
        ready = f"Serving {settings.bundle} at http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        if replicas:
            listener.close()
            if not os.environ.get("RAY_ADDRESS"):  # Ray reads this on import. On Linux too, it keeps Ray to loopback
                os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
            with importing("ray", NEEDS_PACKAGE):
                from .ray_serve import serve_replicas
            serve_replicas(settings, host, port, replicas, lambda: announce(ready))
            return
        with importing("serve", NEEDS_PACKAGE):
            import uvicorn  # noqa: F401  (so that a missing extra shows before the model loads)

            from .shutdown import GracefulServer
        with closing(Host(settings)) as hosted:
            server = GracefulServer(hosted.app, hosted.close)
            for stop in (signal.SIGINT, signal.SIGTERM):  # also before uvicorn takes them, and after
                signal.signal(stop, server.handle_exit)
            # An answer takes the GIL a dozen times, and waits each time for any thread that is preparing a request.
            sys.setswitchinterval(0.001)
            announce(ready)
            server.run([listener])


def _bind(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address[:2], family=family)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ForedraftError(
            f"Cannot listen on {host}, port {port}: {reason}. Choose another `--host` or `--port`."
        ) from None
