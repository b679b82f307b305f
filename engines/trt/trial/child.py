"""The trial of an engine, in a child process."""

import os
from pathlib import Path

import msgspec

from ...bundle.reader import open_bundle
from ...gpu import trial_child
from ...gpu.trial_results import Trial
from ..store import EngineRecord, find_site
from .passes import try_engine


class _Task(msgspec.Struct):
    folder: bytes
    role: str
    records: dict[str, EngineRecord]


def try_in_child(folder: Path, role: str, records: dict[str, EngineRecord]) -> Trial | None:
    """Runs `try_engine` in a child process, and returns its trial. None if no child can be started."""
    return trial_child.run(__name__, msgspec.json.encode(_Task(os.fsencode(folder), role, records)))


def main() -> None:
    """Runs the trial in the child process that `try_in_child` starts."""

    def work(encoded: bytes) -> Trial:
        task = msgspec.json.decode(encoded, type=_Task)
        return try_engine(find_site(open_bundle(Path(os.fsdecode(task.folder)))), task.role, task.records)

    trial_child.answer(work)
