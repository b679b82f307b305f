"""The same app as a Ray Serve deployment. Placing, routing and replacing replicas are Ray's."""

import os
import signal
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray
from ray import serve

from ...engines.bundle.geometry import BATCH_LANES
from ...engines.bundle.memory_plan import tokens_for_each
from ...engines.bundle.reader import open_bundle
from ...engines.kernels.library import manifest_as_run
from ...engines.registry import find_backend
from ...errors import ForedraftError
from . import App
from .hosting import Host
from .settings import GRACE, ServerSettings

_APPLICATION = "foredraft"
_POLL = 0.2  # seconds


class Replica:
    def __init__(self, settings: ServerSettings, in_cluster: bool) -> None:
        if not in_cluster:
            _listen_on_loopback()
        self._app = Host(settings).app

    def __serve_build_asgi_app__(self) -> App:
        return self._app


def _listen_on_loopback() -> None:
    """Once a replica is made, Ray opens a port for other deployments on all interfaces, and has no setting for that.

    If a later Ray lacks this function, the replica fails to start, and nothing is left open.
    """
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", "127.0.0.1"))


def serve_replicas(settings: ServerSettings, host: str, port: int, count: int, ready: Callable[[], None]) -> None:
    """On the cluster that RAY_ADDRESS names, or else on one of this machine alone. Returns after a signal."""
    manifest = open_bundle(settings.bundle).manifest
    kind = find_backend(settings.backend or manifest.backend)
    if count > 1 and kind.on_host and settings.cache_tokens is None:  # each would count on the same free memory
        share = tokens_for_each(manifest_as_run(manifest), kind.free_memory(), count)
        settings = replace(settings, cache_tokens=max(share, settings.context or manifest.target.geometry.context))
    cluster = os.environ.get("RAY_ADDRESS")
    gpus = int(kind.needs_nvidia)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    cores = os.cpu_count() or 1
    threads = settings.threads or max(cores // (1 if cluster else count), 1)
    cpus = threads if kind.on_host else 1
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name=_APPLICATION,
        num_replicas=count,
        ray_actor_options={"num_cpus": cpus, "num_gpus": gpus},
        # Beyond what a replica takes, so that the app refuses the excess, as it does without Ray.
        max_ongoing_requests=2 * ((settings.max_batch or BATCH_LANES) + settings.max_queue),
        max_constructor_retry_count=1,
        graceful_shutdown_timeout_s=GRACE,
        logging_config={"log_level": "WARNING", "enable_access_log": False},
    )
    alone = {"address": "local", "num_cpus": count * cpus, "include_dashboard": False}
    try:
        ray.init(logging_level="WARNING", **({} if cluster else alone))
    except (ConnectionError, ValueError) as error:
        raise ForedraftError(f"Cannot start or reach Ray ({error}). Check RAY_ADDRESS, or unset it.") from None
    try:
        if (found := ray.cluster_resources()).get("CPU", 0) < count * cpus or found.get("GPU", 0) < count * gpus:
            raise ForedraftError(
                f"{count} replicas need {count * cpus} cores and {count * gpus} GPUs, and Ray has "
                f"{found.get('CPU', 0):g} and {found.get('GPU', 0):g}. Lower `--replicas` or `--threads`."
            )
        settings = replace(settings, bundle=settings.bundle.absolute(), threads=threads)
        _run(deployment.bind(settings, bool(cluster)), host, port, ready)
    finally:
        ray.shutdown()


def _run(application: Any, host: str, port: int, ready: Callable[[], None]) -> None:
    serve.start(http_options={"host": host, "port": port})
    try:
        try:
            serve.run(application, name=_APPLICATION)
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[-1].rpartition("ForedraftError: ")[2]
            raise ForedraftError(f"A replica did not start. {cause} Every node needs the bundle at one path.") from None
        stopping = threading.Event()
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, lambda *_: stopping.set())
        ready()
        while not stopping.wait(_POLL):  # on Windows, Ctrl-C doesn't end a wait
            pass
    finally:
        serve.delete(_APPLICATION)
