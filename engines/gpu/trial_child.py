"""Running a trial in a child process, where a crash in a library or the driver harms nothing."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable

import msgspec

from ...errors import ForedraftError
from ..own_python import own_python
from .trial_results import Trial

_PATIENCE = 1200  # seconds. A large model on a slow GPU compiles kernels for minutes
_STARTED = b"\nforedraft-trial:"  # on the child's standard output, before the result
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[1:]; from {} import main; main()"
_CRASH_SIGNALS = ("SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV")
_WINDOWS_CRASHES = 0xC0000000  # exit statuses from this one on are exceptions that nothing caught


def run(module: str, task: bytes) -> Trial | None:
    """Runs a trial in a child process, through the `main` of `module`, which must call `answer`.

    Returns None if this program can start no Python that has Foredraft, as in a frozen application.
    """
    if not (python := own_python()):
        return None
    command = [python, "-c", _BOOTSTRAP.format(module), *(entry for entry in sys.path if isinstance(entry, str))]
    try:
        done = subprocess.run(command, input=task, capture_output=True, timeout=_PATIENCE)
    except subprocess.TimeoutExpired:
        return Trial("failed", f"It had not ended after {_PATIENCE // 60} minutes. Check that the GPU is free.")
    except OSError:
        return None
    _, started, result = done.stdout.partition(_STARTED)
    if not started:
        return None
    if crash := _crash(done.returncode):  # even after a result: the application would crash as it closes the engine
        return Trial("crashed", f"it ended its process with {crash}")
    try:
        return msgspec.json.decode(result, type=Trial)
    except msgspec.DecodeError:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return Trial("failed", f"Its process ended with status {done.returncode}. {said or 'Check the free memory.'}")


def answer(work: Callable[[bytes], Trial]) -> None:
    """Runs `work` in the child process.

    It reads the task from standard input, and writes the trial to standard output.
    """
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would hold the whole engine
    task = sys.stdin.buffer.read()
    with os.fdopen(os.dup(1), "wb") as results:
        os.dup2(2, 1)  # so that whatever a library prints goes to standard error
        results.write(_STARTED)
        results.flush()
        try:
            trial = work(task)
        except ForedraftError as error:
            trial = Trial("failed", str(error))
        results.write(msgspec.json.encode(trial))


def _crash(status: int) -> str | None:
    """Names the crash that an exit status stands for, or returns None. Being killed from outside is not a crash."""
    if status >= _WINDOWS_CRASHES:
        return f"exception {status:#x}"
    return next((name for name in _CRASH_SIGNALS if -status == getattr(signal, name, None)), None)
