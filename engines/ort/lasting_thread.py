"""Threads that last, for work that a GPU library ties to the thread that first did it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class _GpuThread(threading.Thread):
    """A thread that runs queued jobs for the life of the process.

    It is a daemon, since an executor's worker would refuse work once the main thread has ended.
    """

    def __init__(self) -> None:
        super().__init__(name="foredraft-gpu", daemon=True)
        self.jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self.start()

    def run(self) -> None:
        while True:
            # `_do` is a separate function so that nothing of a job stays alive while the next is awaited.
            _do(*self.jobs.get())


def _do(job: Callable[[], _Result], outcome: "Future[_Result]") -> None:
    try:
        outcome.set_result(job())
    except BaseException as error:
        outcome.set_exception(error)


_starting = threading.Lock()
_thread: _GpuThread | None = None


def on_lasting_thread(job: Callable[[], _Result]) -> _Result:
    """Runs `job` on a long-lived thread, and returns or raises as it does.

    The main thread runs its own jobs, and one shared thread runs those of all others.
    """
    return job() if threading.current_thread() is threading.main_thread() else on_gpu_thread(job)


def on_gpu_thread(job: Callable[[], _Result]) -> _Result:
    """Runs `job` on the shared GPU thread, even when the main thread calls, and returns or raises as it does."""
    global _thread
    with _starting:
        if _thread is None or not _thread.is_alive():  # a fork leaves threads behind
            _thread = _GpuThread()
    outcome: Future[_Result] = Future()
    _thread.jobs.put((job, outcome))
    return outcome.result()
