"""What the steps found, kept in one file that is whole at any moment and says nothing private."""

import getpass
import os
import platform
import re
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from .page import render
from .settings import CHECKOUT, PEER, Settings

_PACKAGES = (
    "cuda-bindings",
    "numpy",
    "onnxruntime",
    "onnxruntime-ep-webgpu",
    "onnxruntime-gpu",
    "tensorrt",
    "tensorrt-rtx",
    "torch",
    "transformers",
)
_FREE_TEXT = ("note", "message", "detail", "printed", "fallback")  # keys whose values may quote a path
_LONGEST_LINE = 600
_FOLDERS = re.compile(r"(?<![\w.:/\\>])(?:[A-Za-z]:)?(?:[/\\][^\s/\\'\"`]+)+[/\\]")
_CONTROL = re.compile(r"\x1b\[[\d;]*\w|[\x00-\x09\x0b-\x1f\x7f-\x9f]")  # onnxruntime colours its log


@dataclass(frozen=True)
class Step:
    state: str  # done, failed, cut short or left out
    note: str = ""  # why it was not done
    seconds: float = 0.0
    found: dict[str, Any] = field(default_factory=dict)
    printed: str = ""  # the end of its output, if it crashed or was stopped


class Report:
    def __init__(self, path: Path, settings: Settings, minutes: float) -> None:
        self._path = path
        self._settings = settings
        self._started = time.monotonic()
        self._lock = threading.Lock()
        self._steps: dict[str, dict[str, Step]] = {name: {} for name in ("models", *settings.backends, PEER)}
        self._finished = False
        self._private = _private_words(settings)
        self._about = {
            "machine": _describe_machine(),
            "minutes": minutes,
            "precision": settings.precision,
            "tokens": settings.tokens,
            "rounds": settings.rounds,
            "suite_filter": settings.suite_filter,
            "random_weights": settings.checkpoint is None,
        }
        self._save()

    def add(self, subject: str, name: str, step: Step) -> None:
        with self._lock:
            self._steps[subject][name] = step
            self._save()

    def finish(self) -> None:
        self._finished = True
        self._save()

    def is_done(self, subject: str, name: str) -> bool:
        return self.state(subject, name) == "done"

    def state(self, subject: str, name: str) -> str | None:
        """None if the step has not run."""
        step = self._steps[subject].get(name)
        return step and step.state

    def found(self, subject: str, name: str) -> dict[str, Any]:
        return self._steps[subject][name].found

    def fault(self) -> str | None:
        """Why the command should end with status 1."""
        ours = {subject: steps for subject, steps in self._steps.items() if subject != PEER}
        for subject, steps in ours.items():
            for name, step in steps.items():
                if step.state == "failed":
                    return f"A step failed: {subject}, {name}. The report is worth sending all the more."
        if not any("timing" in steps and steps["timing"].found.get("passes") for steps in ours.values()):
            return "No backend could be timed. The report says why."
        return None

    def _save(self) -> None:
        steps = {subject: self._with_left_out(subject) for subject in self._steps}
        seconds = round(time.monotonic() - self._started)
        content = self._about | {"finished": self._finished, "seconds": seconds, "steps": steps}
        partial = self._settings.scratch / "report.partial"
        partial.write_text(render(self._scrubbed(content)), "utf-8")
        partial.replace(self._path)

    def _with_left_out(self, subject: str) -> dict[str, Any]:
        """The subject's steps, and an entry for each that was planned and has not run."""
        steps = self._steps[subject]
        if subject == "models":
            planned = ["weights"]
        elif not self.is_done(subject, "probe"):
            planned = ["probe"]
        elif subject == PEER:
            planned = ["probe", "export", "trial"]
        else:
            built = ["build"] * self.found(subject, "probe")["compiled"]
            planned = ["probe", "suite", "export", *built, "trial", "verify", "timing", "clients"]
        missing = Step("left out", "It needs a step that was not done, or the time ran out before it.")
        return {name: asdict(steps.get(name, missing)) for name in planned}

    def _scrubbed(self, value: Any, key: object = None) -> Any:
        if isinstance(value, dict):
            return {name: self._scrubbed(each, name) for name, each in value.items()}
        if isinstance(value, list):
            return [self._scrubbed(each) for each in value]
        if isinstance(value, float):
            return float(f"{value:.4g}")
        if isinstance(value, str) and key in _FREE_TEXT:
            value = _CONTROL.sub(" ", value)
            for word, replacement in self._private:
                value = re.sub(rf"(?<!\w){re.escape(word)}(?!\w)", replacement, value)
            return "\n".join(line[:_LONGEST_LINE] for line in _FOLDERS.sub(".../", value).splitlines())
        return value


def _private_words(settings: Settings) -> list[tuple[str, str]]:
    """Each with what replaces it, the longest first. Any other path loses its folders."""
    words = {
        settings.scratch: "<scratch>",
        settings.checkpoint: "<checkpoint>",
        settings.draft: "<draft>",
        CHECKOUT: "<checkout>",
        sys.prefix: "<python>",
        sys.base_prefix: "<python>",
        platform.node(): "<host>",
        platform.node().partition(".")[0]: "<host>",
    }
    words |= dict.fromkeys(os.environ.get("PYTHONPATH", "").split(os.pathsep), "<packages>")
    with suppress(KeyError, OSError, RuntimeError):  # a container's user may have neither
        words[Path.home()] = "<home>"
        words[getpass.getuser()] = "<user>"
    spelled = [(str(word), replacement) for word, replacement in words.items() if word and len(str(word)) > 1]
    return sorted(spelled, key=lambda pair: -len(pair[0]))


def _describe_machine() -> dict[str, str]:
    facts = {
        "system": f"{platform.system()} {platform.machine()}, {os.cpu_count()} logical cores",
        "python": platform.python_version(),
        "commit": _output_of("git", "-C", str(CHECKOUT), "describe", "--always", "--dirty"),
        "nvidia-smi": _output_of("nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"),
    }
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            facts[package] = version(package)
    return {name: fact for name, fact in facts.items() if fact}


def _output_of(*command: str) -> str:
    """Empty if it fails."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=5, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return "; ".join(done.stdout.splitlines())
