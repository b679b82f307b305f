"""Which step runs when, and for how long at most. Time that one leaves unused goes to those after it."""

import os
import shutil
import time
from dataclasses import replace
from typing import Any

from .settings import PEER
from .steps import Runner

# Shares of the time that is left when each begins.
_CLEANING_UP = 0.04
_PROBING = 0.15
_WEIGHTS = 0.3
_PREPARING = 0.45
_PEER_TRIAL = 0.2
_BACKEND = 0.6  # more than an even share: one whole result is worth more than several that were cut short
_BUILD = 0.65  # this and those below: of one backend's time
_TRIAL = 0.6
_VERIFY = 0.4
_TIMING = 0.65

_BYTES_A_STEP = 5e9  # for steps that run side by side


def run_all(runner: Runner, seconds: float) -> None:
    end = time.monotonic() + seconds * (1 - _CLEANING_UP)
    backends, has_peer = _probe(runner, _share(end, _PROBING))
    if backends and runner.run("models", "weights", _share(end, _WEIGHTS)):
        _prepare(runner, backends, has_peer, _share(end, _PREPARING))
        if runner.report.is_done(PEER, "export"):
            runner.run(PEER, "trial", _share(end, _PEER_TRIAL))
        exported = [name for name in backends if runner.report.is_done(name, "export")]
        for backend in exported:
            _measure(runner, backend, end if backend == exported[-1] else _share(end, _BACKEND))
    runner.report.finish()


def _probe(runner: Runner, end: float) -> tuple[list[str], bool]:
    """Returns the backends that work here, and whether the peer does."""
    settings, report = runner.settings, runner.report
    subjects = [*settings.backends, PEER]
    runner.run_together([(subject, "probe") for subject in subjects], end, len(subjects))
    backends = [name for name in settings.backends if report.is_done(name, "probe")]
    if not settings.checkpoint and not settings.shape:
        runner.settings = replace(settings, shape=_default_shape([report.found(name, "probe") for name in backends]))
    return backends, report.is_done(PEER, "probe")


def _default_shape(probes: list[dict[str, Any]]) -> str:
    real = [probe for probe in probes if not probe["simulated"]]
    if not real:
        return "tiny"
    return "160m" if any(probe.get("small") for probe in real) else "1b"


def _prepare(runner: Runner, backends: list[str], has_peer: bool, end: float) -> None:
    """Exports, suites and TensorRT-RTX's builds time nothing, so they run side by side."""
    chains: list[tuple[str, ...]] = []
    for backend in backends:
        if runner.report.found(backend, "probe").get("is_rtx"):
            chains.append((backend, "export", "build"))
        else:
            chains.append((backend, "export"))
        chains.append((backend, "suite"))
    if has_peer:
        chains.insert(1, (PEER, "export"))
    runner.run_together(chains, end, _steps_at_once())


def _measure(runner: Runner, backend: str, end: float) -> None:
    """One step at a time, with the GPU to itself: classic TensorRT also times kernels as it builds."""
    report = runner.report
    compiled = report.found(backend, "probe")["compiled"]
    if compiled and report.state(backend, "build") in (None, "cut short"):
        runner.run(backend, "build", _share(end, _BUILD))
    if (not compiled or report.is_done(backend, "build")) and runner.run(backend, "trial", _share(end, _TRIAL)):
        runner.run(backend, "verify", _share(end, _VERIFY))
        runner.run(backend, "timing", _share(end, _TIMING))
        runner.run(backend, "clients", end)
    shutil.rmtree(runner.settings.folder_of(backend), ignore_errors=True)


def _share(end: float, share: float) -> float:
    """The moment at which this share of the time until `end` has passed."""
    now = time.monotonic()
    return now + share * (end - now)


def _steps_at_once() -> int:
    most = os.cpu_count() or 1
    if hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        most = min(most, int(memory / _BYTES_A_STEP))
    return max(most, 2)  # so that one that hangs doesn't hold up the rest
