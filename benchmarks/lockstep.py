"""Running several generators in turn, a step at a time, so that a machine whose speed wanders treats them alike."""

import threading
import time
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from foredraft import Generator
from foredraft.runtime.generator import pipeline_of


class Lockstep:
    """All have the same tokens to generate. The one that has generated the fewest takes the next step."""

    def __init__(self, generators: Mapping[Hashable, Generator]) -> None:
        self.seconds = dict.fromkeys(generators, 0.0)  # in each one's steps, with their scheduling and drafting
        self._generators = generators
        self._tokens = dict.fromkeys(generators, 0)  # of those that still run
        self._changed = threading.Condition()

    def run(self, work: Callable[[Hashable, Generator], object]) -> dict[Hashable, object]:
        """What `work` returns for each key and its generator."""
        with ThreadPoolExecutor(len(self._generators)) as pool:
            return dict(zip(self._generators, pool.map(partial(self._run_one, work), self._generators), strict=True))

    def _run_one(self, work: Callable[[Hashable, Generator], object], key: Hashable) -> object:
        dispatcher = pipeline_of(self._generators[key]).dispatcher
        dispatcher._step = partial(self._step, key, dispatcher._step)
        try:
            return work(key, self._generators[key])
        finally:
            del dispatcher._step
            with self._changed:
                del self._tokens[key]
                self._changed.notify_all()

    def _step(self, key: Hashable, step: Callable[[list], None], tickets: list) -> None:
        with self._changed:
            self._changed.wait_for(lambda: min(self._tokens, key=self._tokens.get) == key)
            before, started = sum(ticket.request.new_tokens for ticket in tickets), time.perf_counter()
            step(tickets)
            self.seconds[key] += time.perf_counter() - started
            self._tokens[key] += sum(ticket.request.new_tokens for ticket in tickets) - before
            self._changed.notify_all()
