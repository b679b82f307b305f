"""What /metrics reports. Each app has a registry of its own, so that it can't clash with its host's."""

from collections.abc import Callable, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from ..results import Stats

_COUNTED = {
    "prompt_tokens": "Tokens in prompts",
    "reused_tokens": "Prompt tokens that were found in a cache",
    "new_tokens": "Tokens generated",
    "target_steps": "Passes of the target after the prefill, counted for each request",
    "drafted": "Guesses offered to the target",
    "accepted": "Guesses that are in the output",
    "decode_seconds": "Time from the first new token to the last",
}
_FIRST_TOKEN_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)


class Metrics:
    def __init__(self, counts: Callable[[], tuple[int, int]]) -> None:
        """`counts` gives the requests that are running, and those waiting."""
        self.registry = registry = CollectorRegistry()
        self._requests = Counter("foredraft_requests", "Requests to generate, by status", ["status"], registry=registry)
        self._counters = {
            name: Counter(f"foredraft_{name}", text, registry=registry) for name, text in _COUNTED.items()
        }
        self._first_token = Histogram(
            "foredraft_first_token_seconds", "With the wait", buckets=_FIRST_TOKEN_BUCKETS, registry=registry
        )
        self._drafted = self._accepted = 0
        gauges: dict[str, tuple[str, Callable[[], float]]] = {
            "requests_running": ("Requests that have a place in the batch", lambda: counts()[0]),
            "requests_waiting": ("Requests in the queue", lambda: counts()[1]),
            "acceptance_rate": ("Of all guesses so far", lambda: self._accepted / max(self._drafted, 1)),
        }
        for name, (text, read) in gauges.items():
            Gauge(f"foredraft_{name}", text, registry=registry).set_function(read)

    def count(self, status: int, choices: Sequence[Stats] = ()) -> None:
        self._requests.labels(status).inc()
        for stats in choices:
            for name, counter in self._counters.items():
                counter.inc(getattr(stats, name))
            self._first_token.observe(stats.prefill_seconds)
            self._drafted = self._drafted + stats.drafted
            self._accepted = self._accepted + stats.accepted
