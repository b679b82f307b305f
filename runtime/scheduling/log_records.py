"""Log records of loads and requests, for an application's own handlers. They hold counts, and never any text."""

import logging

from ..decoding.request import Request

LOADS = logging.getLogger("foredraft.loads")
REQUESTS = logging.getLogger("foredraft.requests")


def log_load(model: str, backend: str, precision: str, context: int, seconds: float) -> None:
    fields = {"model": model, "backend": backend, "precision": precision, "context": context, "seconds": seconds}
    line = "Loaded %(model)s on %(backend)s in %(precision)s, with a context of %(context)d, in %(seconds).2f s"
    LOADS.info(line, fields, extra=fields)


def log_request(request: Request, failure: type[Exception] | None) -> None:
    """Log how a request ended, and its stats. Only a failure's type is logged: its message may quote a schema."""
    if not REQUESTS.isEnabledFor(logging.INFO):
        return
    stats = request.stats()
    outcome = failure.__name__ if failure else request.finish_reason or "abandoned"
    REQUESTS.info(
        "Request ended (%s): %d prompt tokens (%d reused) in %.3f s, %d new in %.3f s",
        outcome,
        stats.prompt_tokens,
        stats.reused_tokens,
        stats.prefill_seconds,
        stats.new_tokens,
        stats.decode_seconds,
        extra={"outcome": outcome, "stats": stats},
    )
