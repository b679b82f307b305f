"""How the trial of an engine reaches a stand-in GPU, since a child process has none of a test's patches."""

import os
import pickle
import signal

import pytest

from foredraft.engines.bundle.reader import open_bundle
from foredraft.engines.gpu import trial_child
from foredraft.engines.gpu.trial_results import Trial
from foredraft.engines.trt.store import find_site
from foredraft.engines.trt.trial import child, choice, passes
from stand_in_driver import StandInDriver
from stand_in_tensorrt import StandInTensorRt

_PASSED = {}  # by the kind of engine and the machine, since many tests load alike ones


class Crash(BaseException):
    """A segmentation fault, in a process that has tests left to run."""


def _crash_here():
    raise Crash


def _install(patch, machine):
    gpu, library = machine
    patch.setattr(passes, "_REPEATS", 1)  # its clock has no noise
    return StandInTensorRt(patch, StandInDriver(patch, **gpu), **library)


def try_in_a_twin(monkeypatch, world):
    """Trials run in this process, on a second stand-in like `world`, whose counts and planted faults are its own."""

    def try_in_child(folder, role, records):
        world.trials.append(records[role])
        bundle = open_bundle(folder)
        key = repr([role, records[role].form, bundle.manifest.graphs[role].geometry, world.machine])
        if key in _PASSED:
            return _PASSED[key]
        with pytest.MonkeyPatch.context() as patch:
            twin = _install(patch, world.machine)
            twin.crash = _crash_here
            try:
                trial = passes.try_engine(find_site(bundle), role, records)
            except Crash:
                return Trial("crashed", "it ended its process with SIGSEGV")
            assert not twin.leaks
        if trial.passed:
            _PASSED[key] = trial
        return trial

    monkeypatch.setattr(choice, "try_in_child", try_in_child)


def try_in_children(monkeypatch, world, folder):
    """Trials run in real child processes, each of which first installs a stand-in like `world` from `folder`."""
    folder.mkdir(exist_ok=True)
    world.share_engines(folder)

    def try_in_child(bundle, role, records):
        world.trials.append(records[role])
        (folder / "machine").write_bytes(pickle.dumps(world.machine))
        return child.try_in_child(bundle, role, records)

    prelude = f"import pathlib, stand_in_trials; stand_in_trials.resume(pathlib.Path({str(folder)!r})); from "
    monkeypatch.setattr(trial_child, "_BOOTSTRAP", _BOOTSTRAP.replace("from ", prelude))
    monkeypatch.setattr(choice, "try_in_child", try_in_child)


def resume(folder):
    world = _install(pytest.MonkeyPatch(), pickle.loads((folder / "machine").read_bytes()))
    world.share_engines(folder)
    world.crash = lambda: os.kill(os.getpid(), signal.SIGSEGV)


_BOOTSTRAP = trial_child._BOOTSTRAP
