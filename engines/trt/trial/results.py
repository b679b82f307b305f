"""The kept result of one engine's trial on one device."""

import hashlib

import msgspec

from ...gpu.trial_results import Trial, forget_result, read_result, save_result
from ..store import EngineRecord, Site

_METHOD = 1  # raise it when a change makes the results of earlier trials worthless


def read_trial(site: Site, record: EngineRecord) -> Trial | None:
    """Returns the engine's saved trial on this device, or None if there has been none or its file is damaged."""
    trial = read_result(_file_name(site, record))
    return trial if trial and (not trial.passed or 1 in trial.widths) else None


def save_trial(site: Site, record: EngineRecord, trial: Trial, warns: bool = False) -> None:
    save_result(_file_name(site, record), trial, record if warns else None)


def forget_trial(site: Site, record: EngineRecord) -> None:
    forget_result(_file_name(site, record))


def _file_name(site: Site, record: EngineRecord) -> str:
    """Returns the name under which the trial is saved.

    Another engine, GPU, TensorRT or generation of driver gets another name, and so a trial of its own.
    """
    subject = msgspec.json.encode([_METHOD, record.file.sha256, str(site.library), site.gpu])
    return f"{record.role}-{hashlib.sha256(subject).hexdigest()[:24]}.json"
