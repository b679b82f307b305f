"""Running one backend's share of tests/engines/test_backends.py."""

import os
from importlib.util import find_spec
from typing import Any

from .findings import FailedError, Findings, LeftOutError
from .settings import CHECKOUT, Settings


class _Watcher:
    """A pytest plugin that keeps one backend's tests, and passes on each outcome as it comes."""

    def __init__(self, backend: str, simulated: bool, findings: Findings) -> None:
        self._platform = (backend, simulated)
        self._findings = findings
        self.tests: dict[str, dict[str, str]] = {}

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = [item for item in items if _platform_of(item) == self._platform]

    def pytest_collection_finish(self, session: Any) -> None:
        for item in session.items:
            self._record(item.name, "not reached")

    def pytest_runtest_logreport(self, report: Any) -> None:
        name = report.nodeid.partition("::")[2]
        if report.skipped:
            self._record(name, "skipped", report.longrepr[2])
        elif report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            message = crash.message if crash else report.longreprtext
            # A fixture fails where the CPU backend, which some tests compare with, is not installed.
            self._record(name, "skipped" if "The cpu backend needs" in message else "failed", message)
        elif report.when == "call":
            self._record(name, "passed")

    def _record(self, name: str, status: str, message: str = "") -> None:
        self.tests[name] = {"name": name, "status": status, "message": " ".join(message.split())}
        self._findings.add(checks=list(self.tests.values()))


def _platform_of(item: Any) -> tuple[str, bool] | None:
    """The backend that a test runs on, and whether that is simulated."""
    if not hasattr(item, "callspec") or "platform" not in item.callspec.params:
        return None
    platform = item.callspec.params["platform"]
    return platform.runs_on, platform.simulated is not None


def run_suite(settings: Settings, backend: str, simulated: bool, findings: Findings) -> None:
    if missing := [name for name in ("pytest", "torch", "transformers") if not find_spec(name)]:
        raise LeftOutError(f"The suite needs {', '.join(missing)}, which this Python lacks.")
    import pytest

    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    for name in ("PYTEST_ADDOPTS", "FOREDRAFT_SKIPS_FAIL"):
        os.environ.pop(name, None)
    os.chdir(CHECKOUT)
    watcher = _Watcher(backend, simulated, findings)
    options = ["-q", "-p", "no:cacheprovider", "-k", settings.suite_filter]
    status = pytest.main(
        ["tests/engines/test_backends.py", *options, f"--basetemp={settings.scratch / f'{backend}-suite'}"], [watcher]
    )
    statuses = [test["status"] for test in watcher.tests.values()]
    if "failed" in statuses:
        raise FailedError(f"{statuses.count('failed')} of its {len(statuses)} tests failed.")
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED):
        raise SystemExit(status)  # the report then shows what pytest printed
    if "passed" not in statuses:
        raise LeftOutError("None of its tests could run.")
