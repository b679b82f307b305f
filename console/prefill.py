"""Showing how far a long prompt has been read. A thread looks on, so the passes themselves do no more work."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import TypeVar

from rich import progress as bars
from rich.console import Console

from ..runtime.pipeline import Pipeline
from ..runtime.scheduling.scheduler import Scheduler

_Step = TypeVar("_Step")

_QUIET_SECONDS = 1.0  # a shorter wait shows nothing
_REFRESH_SECONDS = 0.2


@contextmanager
def showing_prefill(pipeline: Pipeline) -> Iterator[None]:
    """Shows a progress bar on a terminal while the body's prompt is being read.

    The body must make the pipeline's only call. The bar and its thread are gone once the prompt is read.
    """
    if not sys.stderr.isatty():
        yield
        return
    over = threading.Event()
    watcher = threading.Thread(target=_watch, args=(pipeline.dispatcher.scheduler, over), daemon=True)
    try:
        watcher.start()
        yield
    finally:
        over.set()
        if watcher.is_alive():  # Ctrl-C may have come before it started
            watcher.join()


def with_prefill_progress(pipeline: Pipeline, steps: Iterator[_Step]) -> Iterator[_Step]:
    """Yields `steps` unchanged, and shows the prefill's progress bar while waiting for the first."""
    with showing_prefill(pipeline):
        first = list(islice(steps, 1))
    yield from first
    yield from steps


def _watch(scheduler: Scheduler, over: threading.Event) -> None:
    if over.wait(_QUIET_SECONDS):
        return
    while (read := scheduler.prefill_progress()) is None:  # the request is still being prepared
        if over.wait(_REFRESH_SECONDS):
            return
    if read.cached == read.total:
        return
    columns = ("Reading the prompt", bars.BarColumn(20), bars.MofNCompleteColumn(), "tokens")
    bar = bars.Progress(
        *columns,
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task("", total=read.total, completed=read.cached)
    with bar:
        while not over.wait(_REFRESH_SECONDS) and (read := scheduler.prefill_progress()) and read.cached < read.total:
            bar.update(task, completed=read.cached, refresh=True)
