"""Running each step in a process of its own, so that a crash or a hang costs that step alone.

A process can also load only one TensorRT. This side needs nothing but the standard library.
"""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from .report import Report, Step
from .settings import CHECKOUT, Settings

WORKER = [sys.executable, "-m", "gpu_report.worker"]
_LOG_LINES = 60  # kept of a step that crashed or was stopped


class Runner:
    def __init__(self, settings: Settings, report: Report) -> None:
        self.settings = settings
        self.report = report
        self._stopping = threading.Event()
        self._site = tempfile.TemporaryDirectory()
        _make_importable(Path(self._site.name))
        paths = [self._site.name, str(CHECKOUT / "benchmarks"), os.environ.get("PYTHONPATH")]
        self._environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "PYTHONFAULTHANDLER": "1",
            "FOREDRAFT_CACHE": str(settings.scratch / "cache"),
            "HF_HUB_OFFLINE": "1",
            "ORT_DISABLE_TELEMETRY": "1",
        }

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *exception: object) -> None:
        self._site.cleanup()

    def run(self, subject: str, name: str, end: float) -> bool:
        """Run one step until `end` at the latest. Returns whether it was done."""
        self.run_together([(subject, name)], end, 1)
        return self.report.is_done(subject, name)

    def run_together(self, chains: Sequence[Sequence[str]], end: float, at_once: int) -> None:
        """A chain is a subject and then its steps, each of which needs the one before it."""
        with ThreadPoolExecutor(at_once) as pool:
            try:
                for future in [pool.submit(self._run_chain, subject, names, end) for subject, *names in chains]:
                    future.result()
            except BaseException:
                self._stopping.set()
                raise

    def _run_chain(self, subject: str, names: Sequence[str], end: float) -> None:
        for name in names:
            self._run(subject, name, end)
            if not self.report.is_done(subject, name):
                return

    def _run(self, subject: str, name: str, end: float) -> None:
        started = time.monotonic()
        if started >= end or self._stopping.is_set():
            return
        stem = self.settings.scratch / f"{subject}-{name}"
        task, findings, log = (stem.with_suffix(suffix) for suffix in (".task", ".jsonl", ".log"))
        task.write_bytes(pickle.dumps((self.settings, subject, name)))
        findings.write_bytes(b"")
        with log.open("wb") as output:
            status = self._wait([*WORKER, str(task), str(findings)], output, end)

        found = _read_findings(findings)
        state, note = found.pop("ending", (None, ""))
        printed = ""
        if state is None or (state == "done" and status):
            printed = "\n".join(log.read_text("utf-8", errors="replace").splitlines()[-_LOG_LINES:])
            state, note = self._explain(status)
        step = Step(state, note, round(time.monotonic() - started, 1), found, printed)
        self.report.add(subject, name, step)
        sys.stderr.write(f"{subject}, {name}: {state} after {step.seconds:.0f} s. {note}\n")

    def _explain(self, status: int | None) -> tuple[str, str]:
        """The state and the note of a step that did not end as it should."""
        if status is not None:
            return "failed", f"Its process ended with status {status}."
        if self._stopping.is_set():
            return "cut short", "It was interrupted."
        return "cut short", "Its time ran out."

    def _wait(self, command: list[str], output: BinaryIO, end: float) -> int | None:
        """The command's exit status, or None if it had to be stopped. Whatever it started ends with it."""
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=self._environment,
            start_new_session=True,
        )
        while (status := process.poll()) is None and time.monotonic() < end and not self._stopping.wait(0.05):
            pass
        with suppress(subprocess.TimeoutExpired):
            process.terminate()  # the worker then prints where it was
            process.wait(1)
        with suppress(OSError, subprocess.TimeoutExpired):  # a process that is stuck in the driver may never end
            if hasattr(os, "killpg"):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.wait(5)
        return status


def _read_findings(path: Path) -> dict[str, Any]:
    """A step writes a JSON object a line, and later values replace earlier ones. The last line may be cut off."""
    found: dict[str, Any] = {}
    for line in path.read_bytes().splitlines():
        with suppress(ValueError):
            found |= json.loads(line)
    return found


def _make_importable(site: Path) -> None:
    """Let `site` on PYTHONPATH provide this checkout as `foredraft`, whether or not pip has installed it."""
    with suppress(OSError):  # Windows may allow no link, and then the installed package serves
        (site / "foredraft").symlink_to(CHECKOUT, target_is_directory=True)
