"""Choosing each model's engine: the fastest of those that have passed their trial on this device."""

import logging
from collections.abc import Mapping

from ....errors import ForedraftError
from ...gpu.trial_results import UNFINISHED, Trial, one_at_a_time
from ...progress import PROGRESS
from ..models import Chosen
from ..store import EngineRecord, Site
from .child import try_in_child
from .passes import try_engine
from .results import forget_trial, read_trial, save_trial

Trials = dict[EngineRecord, Trial]

_UNSAFE = Trial(
    "failed",
    "It may crash, and this application has no Python in which to try it safely. Run `foredraft verify --quick` on "
    "the bundle once, as the same user.",
)


def choose_engines(site: Site) -> dict[str, Chosen]:
    """Returns each role's fastest engine that passed its trial, after running the trials that are due.

    Raises ForedraftError if a model has no engine that passed.
    """
    chosen = {}
    for role, trials in run_trials(site).items():
        if not (record := fastest(trials)):
            raise refusal(site, trials)
        chosen[role] = Chosen(record, trials[record].widths)
    return chosen


def likely_engines(site: Site) -> dict[str, EngineRecord]:
    """Returns each role's engine without running a trial: the chosen one, or else the smallest that may yet pass."""
    likely = {}
    for role in site.store.bundle.manifest.graphs:
        candidates = site.candidates(role)
        trials = known_trials(site, role)
        exploring = [record for record in candidates if record not in trials or trials[record].outcome == "failed"]
        record = fastest(trials) or min(exploring, key=lambda record: record.memory.total, default=None)
        if record is None:
            raise refusal(site, trials)
        likely[role] = record
    return likely


def run_trials(site: Site, again: bool = False) -> dict[str, Trials]:
    """Runs the trials that are due, and returns all known results by role.

    It stops after the first role that has no engine that passed. With `again`, trials that did not pass are repeated.
    """
    found: dict[str, Trials] = {}
    beside: dict[str, EngineRecord] = {}
    for role, graph in site.store.bundle.manifest.graphs.items():
        if again or _next_due(site, role, set()):
            with one_at_a_time():
                _try_all(site, role, beside if graph.head else {}, again)
        found[role] = known_trials(site, role)
        if not (record := fastest(found[role])):
            break
        beside[role] = record
    return found


def known_trials(site: Site, role: str) -> Trials:
    return {record: trial for record in site.candidates(role) if (trial := read_trial(site, record))}


def fastest(trials: Trials) -> EngineRecord | None:
    passed = [record for record, trial in trials.items() if trial.passed]
    return min(passed, key=lambda record: trials[record].seconds, default=None)


def refusal(site: Site, trials: Trials) -> ForedraftError:
    """Returns the error for a model none of whose engines passed, with each one's cause and the remedies."""
    verbs = {"wrong": "is wrong", "crashed": "crashes", "failed": "could not be tried"}
    causes = [f"{record} {verbs[trial.outcome]}: {trial.detail.rstrip('.')}" for record, trial in trials.items()]
    outcomes = {trial.outcome for trial in trials.values()}
    remedies = []
    if any(record.form is None for record in trials):
        remedies.append(
            f"That release set a builder flag that crashes TensorRT-RTX. To mend it, {site.store.how_to_build}."
        )
    elif outcomes != {"failed"}:
        finer = "export in a finer `--precision`, " if "wrong" in outcomes else ""
        remedies.append(f"Update the driver or TensorRT, {finer}or export for `--backend cuda`.")
        remedies.append("`foredraft build` on the bundle repeats the trial.")
    return ForedraftError(" ".join([f"On {site.gpu.name} with {site.library}, {'; and '.join(causes)}.", *remedies]))


def _try_all(site: Site, role: str, beside: Mapping[str, EngineRecord], again: bool) -> None:
    if again:
        for known, trial in known_trials(site, role).items():
            if not trial.passed:
                forget_trial(site, known)
    tried: set[EngineRecord] = set()
    while record := _next_due(site, role, tried):
        tried.add(record)
        site.store.check(record)  # damage is the bundle's fault, and no result of a trial
        PROGRESS.info("Trying %s on %s. That is done once, and can take a minute or two.", record, site.gpu.name)
        records = {**beside, role: record}
        trial = try_in_child(site.store.bundle.folder, role, records) or _try_here(site, role, records)
        save_trial(site, record, trial, warns=True)
    trials = known_trials(site, role)
    if chosen := fastest(trials):
        for record in [record for record in tried if not trials[record].passed]:
            logging.getLogger("foredraft").warning(
                "Using %s, since %s did not pass: %s", chosen, record, trials[record].detail
            )


def _next_due(site: Site, role: str, tried: set[EngineRecord]) -> EngineRecord | None:
    """Returns the next engine to try that is not among `tried`, or None.

    Those that have had no trial come first. If none has passed, those whose trial failed follow, since that may not
    have been their fault.
    """
    trials = known_trials(site, role)
    due = [record for record in site.candidates(role) if record not in trials]
    if not fastest(trials):
        due += [record for record, trial in trials.items() if trial.outcome == "failed"]
    return next((record for record in due if record not in tried), None)


def _try_here(site: Site, role: str, records: dict[str, EngineRecord]) -> Trial:
    """Runs an engine's trial in this process.

    If that dies, the next start finds the trial unfinished, and prefers another form.
    """
    record = records[role]
    if record.form is None:
        return _UNSAFE
    save_trial(site, record, UNFINISHED)
    try:
        return try_engine(site, role, records)
    finally:
        forget_trial(site, record)
