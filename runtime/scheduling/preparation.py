"""Threads that prepare the requests of async callers: templates, tokenizing and schemas, off the event loop."""

import asyncio
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Literal, TypeVar, get_args

from ..text.prompt_limits import Check

# One thread for each kind of work, so that heavy work waits only for its like, and never crowds out the event loop.
Work = Literal["quick", "long", "schema"]

_Result = TypeVar("_Result")


class Preparers:
    """A thread starts when it is first needed."""

    def __init__(self, require_open: Check) -> None:
        self._require_open = require_open
        self._threads = {work: ThreadPoolExecutor(1, f"foredraft-{work}") for work in get_args(Work)}

    async def run(self, work: Work, job: Callable[[Check], _Result]) -> _Result:
        """If this is cancelled, a job that waits never starts, and one that runs ends at its next check."""
        cancelled = threading.Event()

        def check() -> None:
            self._require_open()
            if cancelled.is_set():
                raise CancelledError

        def checked_job() -> _Result:
            check()
            try:
                return job(check)
            except Exception as error:  # or a refused request's data would live on, and slow every garbage collection
                traceback.clear_frames(error.__traceback__)
                raise

        try:
            future = self._threads[work].submit(checked_job)
        except RuntimeError:
            self._require_open()
            raise
        try:
            return await asyncio.wrap_future(future)
        finally:
            cancelled.set()

    def close(self) -> None:
        for thread in self._threads.values():
            thread.shutdown(wait=False)
