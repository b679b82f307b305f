"""What the trial of one engine found on one device, and where that is kept."""

import hashlib
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from ...files import write_atomically
from ...user_cache import NO_CACHE, cache_folder
from ..buckets import Widths
from ..store import EngineRecord, Site

_METHOD = 1  # raise it when a change makes the results of earlier trials worthless
_WORTH_A_BUCKET = 0.97  # a narrower one must take less than this share of the next one's time

_unsaved: dict[str, "Trial"] = {}  # by file name, where the cache folder can't be written


class Timing(msgspec.Struct, frozen=True):
    sequences: int
    rows: int  # of each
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
        """A width is left out unless it is faster than every wider one, so a pass runs in the fastest that holds it."""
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
        """What forms are compared by: a lone request's plain step and its widest one, at each length."""
        by_rows = self._totals()[1]
        return min(by_rows.values()) + by_rows[max(by_rows)]

    def _totals(self) -> dict[int, dict[int, float]]:
        """Seconds by sequences and rows, summed over the lengths."""
        totals: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        for timing in self.timings:
            totals[timing.sequences][timing.rows] += timing.seconds
        return totals


def trials_folder() -> Path:
    return cache_folder() / "trials"


def read_trial(site: Site, record: EngineRecord) -> Trial | None:
    """None if there has been none, or its file is damaged."""
    name = _file_name(site, record)
    if name in _unsaved:
        return _unsaved[name]
    try:
        trial = msgspec.json.decode((trials_folder() / name).read_bytes(), type=Trial)
    except (*NO_CACHE, ValueError, msgspec.DecodeError):
        return None
    return trial if not trial.passed or 1 in trial.widths else None


def save_trial(site: Site, record: EngineRecord, trial: Trial) -> bool:
    """False if it could be kept only until this process ends."""
    name = _file_name(site, record)
    try:
        trials_folder().mkdir(parents=True, exist_ok=True)
        write_atomically(trials_folder() / name, msgspec.json.format(msgspec.json.encode(trial)))
    except NO_CACHE:
        _unsaved[name] = trial
        return False
    _unsaved.pop(name, None)
    return True


def forget_trial(site: Site, record: EngineRecord) -> None:
    name = _file_name(site, record)
    _unsaved.pop(name, None)
    with suppress(*NO_CACHE):
        (trials_folder() / name).unlink()


def _file_name(site: Site, record: EngineRecord) -> str:
    """Another engine, GPU, TensorRT or generation of driver gets a trial of its own."""
    subject = msgspec.json.encode([_METHOD, record.file.sha256, str(site.library), site.gpu])
    return f"{record.role}-{hashlib.sha256(subject).hexdigest()[:24]}.json"
