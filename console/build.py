"""What `foredraft build` prints of its engines and their trials."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from ..engines.bundle.reader import open_bundle
from ..engines.trt.build import Outcome
from ..runtime.diagnostics.bundle_report import report_trials
from . import terminal
from .inspect import describe_engine, describe_trial


def print_outcomes(outcomes: Sequence[Outcome], folder: Path, as_json: bool) -> None:
    """Prints whether each engine was built, and its trial. `folder` is the bundle that holds the engines."""
    result = open_bundle(folder)
    trials = report_trials(result)
    for outcome in outcomes:
        record = outcome.record
        state = "built" if outcome.built else "up to date"
        terminal.note(f"The {record.role} engine is {state}: {describe_engine(record)}.")
        for line in describe_trial(trials[record.engine]) if record.engine in trials else ():
            terminal.note(f"  {line}")
    if as_json:
        engines = [msgspec.structs.asdict(outcome.record) | {"built": outcome.built} for outcome in outcomes]
        terminal.print_json({"path": str(result.folder), "engines": engines, "trials": trials})
