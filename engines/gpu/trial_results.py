"""What a trial found on one device, and where that is kept."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal

import msgspec

from ..files import try_lock, write_atomically
from ..user_cache import NO_CACHE, cache_folder
from .engine import Widths

_WORTH_A_BUCKET = 0.97  # a narrower bucket is kept only if it takes less than this share of the next one's time

_unsaved: dict[str, "Trial"] = {}  # by file name, where the cache folder can't be written


class Timing(msgspec.Struct, frozen=True):
    sequences: int
    rows: int  # of each sequence
    cached: int
    seconds: float


class Trial(msgspec.Struct, frozen=True):
    # "failed" is for what may not be the engine's fault, such as a GPU whose memory was taken at the time.
    outcome: Literal["passed", "wrong", "crashed", "failed"]
    detail: str
    timings: tuple[Timing, ...] = ()

    @property
    def passed(self) -> bool:
        return self.outcome == "passed"

    @property
    def widths(self) -> Widths:
        """The widths that are worth padding to, by number of sequences.

        A width is left out unless it is faster than every wider one, so a pass runs in the fastest that holds it.
        """
        widths = {}
        for sequences, by_rows in self._totals().items():
            kept: list[int] = []
            for rows in sorted(by_rows, reverse=True):
                if not kept or by_rows[rows] < _WORTH_A_BUCKET * by_rows[kept[0]]:
                    kept.insert(0, rows)
            widths[sequences] = kept
        return widths

    @property
    def seconds(self) -> float:
        """The time by which forms are compared: a lone request's plain step plus its widest, summed over lengths."""
        by_rows = self._totals()[1]
        return min(by_rows.values()) + by_rows[max(by_rows)]

    def _totals(self) -> dict[int, dict[int, float]]:
        """Seconds by sequences and rows, summed over the lengths."""
        totals: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        for timing in self.timings:
            totals[timing.sequences][timing.rows] += timing.seconds
        return totals


UNFINISHED = Trial("failed", "The application ended while it was being tried.")


def trials_folder() -> Path:
    return cache_folder() / "trials"


def read_result(name: str) -> Trial | None:
    """Returns the trial that was saved under `name`, or None if there is none or its file is damaged."""
    if name in _unsaved:
        return _unsaved[name]
    try:
        return msgspec.json.decode((trials_folder() / name).read_bytes(), type=Trial)
    except (*NO_CACHE, ValueError, msgspec.DecodeError):
        return None


def save_result(name: str, trial: Trial, subject: object = None) -> None:
    """Saves a trial under `name` in the cache folder, or in memory if that can't be written.

    In that case, if a `subject` is given, a warning says that every start will try it again.
    """
    try:
        trials_folder().mkdir(parents=True, exist_ok=True)
        write_atomically(trials_folder() / name, msgspec.json.format(msgspec.json.encode(trial)))
        _unsaved.pop(name, None)
    except NO_CACHE:
        _unsaved[name] = trial
        if subject:
            logging.getLogger("foredraft").warning(
                "The cache folder can't be written, so every start will try %s again. Set FOREDRAFT_CACHE to a "
                "folder that can be.",
                subject,
            )


def forget_result(name: str) -> None:
    _unsaved.pop(name, None)
    with suppress(*NO_CACHE):
        (trials_folder() / name).unlink()


@contextmanager
def one_at_a_time() -> Iterator[None]:
    """Holds a lock that lets one process at a time run trials.

    Processes that start together would spoil each other's timings. With the lock, all but the first find the results.
    """
    with ExitStack() as held:
        with suppress(*NO_CACHE):
            trials_folder().mkdir(parents=True, exist_ok=True)
            lock = held.enter_context((trials_folder() / "lock").open("ab"))
            while not try_lock(lock):
                time.sleep(0.2)
        yield
