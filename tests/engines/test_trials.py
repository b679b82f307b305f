"""An engine proves itself on each device, once. The device is a stand-in, with faults planted in it."""

import json
import re
import shutil
import sys
import threading

import numpy as np
import pytest

from foredraft import ForedraftError, Generator
from foredraft.engines.backend import ForwardInput
from foredraft.engines.files import try_lock
from foredraft.engines.gpu import trial_child, trial_results
from foredraft.engines.gpu.row_mover import RowMover
from foredraft.engines.gpu.trial_results import Timing, Trial
from foredraft.engines.trt.build import build_engines
from foredraft.engines.trt.engine import Engine
from foredraft.engines.trt.trial import child, choice
from foredraft.runtime.diagnostics.bundle_report import inspect_bundle
from support import invoke, make_bundle, reference_tokens, run_chain, skip_without_gpu, target_of, together

PROMPT = list(range(3, 43))


@pytest.fixture
def ada(stand_in):
    """A GPU for which both forms are built."""
    return lambda **quirks: stand_in(sm=89, every_form=True, quirks=quirks)


@pytest.fixture(scope="module")
def lone_target(checkpoints, tmp_path_factory):
    return make_bundle(tmp_path_factory.mktemp("trials") / "bundle", checkpoints[0], backend="tensorrt")


@pytest.fixture
def both_forms(ada, lone_target):
    ada()
    assert [outcome.record.form for outcome in build_engines(lone_target)] == ["read-only", "in-place"]
    return lone_target


@pytest.fixture
def in_children(monkeypatch, tmp_path):
    from stand_in_trials import try_in_children

    return lambda world: try_in_children(monkeypatch, world, tmp_path / "engines")


@pytest.fixture
def frozen(monkeypatch):
    """As in PyInstaller's applications. Call it after the stand-in is in place."""
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    monkeypatch.setattr(
        trial_child.subprocess, "run", lambda *_, **__: pytest.fail("the application was started again")
    )
    return lambda: monkeypatch.setattr(choice, "try_in_child", child.try_in_child)


def form_in_use(bundle, model):
    """Loads it, and checks its text."""
    with Generator(bundle) as generator:
        for options in ({"speculate": "off"}, {"draft_tokens": 5}):
            assert generator.generate(PROMPT, max_tokens=9, **options).token_ids == reference_tokens(model, PROMPT, 9)
        return "read-only" if target_of(generator)._geometry.read_only_cache else "in-place"


def outcomes(bundle):
    report = inspect_bundle(bundle)
    return {engine.form: report.trials[engine.engine].outcome for engine in report.engines}


def test_a_crash_is_an_error_with_a_remedy_and_is_not_tried_again(ada, both_forms, in_children):
    world = ada(crashing=(1,))
    in_children(world)
    for _ in range(2):
        with pytest.raises(ForedraftError, match=r"Stand-in GPU.*engine crashes: .*SIGSEGV.*--backend cuda") as error:
            Generator(both_forms)
    assert len(world.trials) == 2 and not world.calls["deserialize_cuda_engine"] and not world.leaks
    assert inspect_bundle(both_forms).backends["tensorrt"].reason == str(error.value)


@pytest.mark.slow
def test_a_form_that_crashes_its_process_gives_way_to_one_that_passes_in_its_own(ada, both_forms, in_children, model):
    world = ada(crashing=("in-place",), slow=(1,))
    in_children(world)
    assert form_in_use(both_forms, model) == "read-only"
    assert outcomes(both_forms) == {"in-place": "crashed", "read-only": "passed"} and (1, 1) not in world.shapes_run


@pytest.mark.matrix(quick="only'$|, 1")
@pytest.mark.parametrize("wrong", ["in-place", "read-only", *[("in-place", rows) for rows in (1, 4, 16, 64)]], ids=repr)
def test_a_wrong_form_gives_way_though_it_is_the_faster(ada, both_forms, model, caplog, wrong):
    right = "in-place" if wrong == "read-only" else "read-only"
    ada(wrong=(wrong,), slow=(right,))
    assert form_in_use(both_forms, model) == right
    assert sorted(outcomes(both_forms).values()) == ["passed", "wrong"]
    assert re.search(f"Using the {right} target engine, since .* did not pass", caplog.text)


@pytest.mark.parametrize("slow", ["in-place", "read-only"])
def test_a_slow_form_gives_way_and_a_second_load_repeats_no_trial(ada, both_forms, model, slow):
    first = ada(slow=(slow,))
    chosen = form_in_use(both_forms, model)
    assert chosen != slow and len(first.trials) == 2
    second = ada()
    assert form_in_use(both_forms, model) == chosen and second.trials == []


def test_where_every_form_is_wrong_nothing_is_loaded(ada, both_forms):
    world = ada(wrong=("in-place", "read-only"))
    with pytest.raises(ForedraftError, match=r"is wrong: .*mean KL.*; and .*is wrong.*finer `--precision`"):
        Generator(both_forms)
    assert not world.calls["deserialize_cuda_engine"]


def test_a_tree_whose_rows_are_not_moved_is_wrong(ada, both_forms, monkeypatch):
    ada(compile_seconds=0.01)  # a machine that no other test has tried these engines on
    monkeypatch.setattr(RowMover, "move", lambda *arguments: None)
    with pytest.raises(ForedraftError, match="gives other logits than a wide pass does"):
        Generator(both_forms)


@pytest.mark.matrix(quick="-1-")
@pytest.mark.parametrize(("slow", "rows_run"), [(1, [4, 4, 16]), (4, [1, 16, 16]), (16, [1, 4, 16])])
@pytest.mark.parametrize(("backend", "classic"), [("tensorrt", None), ("tensorrt-legacy", "10.3.0")])
def test_a_pass_runs_in_the_fastest_bucket_that_holds_it(
    stand_in, built_bundles, model, backend, classic, slow, rows_run
):
    world = stand_in(classic, quirks={"slow": (slow,)})
    with Generator(built_bundles(backend), max_batch=3) as generator:
        assert generator.generate(PROMPT, max_tokens=9, draft_tokens=2).token_ids == reference_tokens(model, PROMPT, 9)
        target = target_of(generator)
        world.shapes_run.clear()
        for rows in (1, 3, 9):
            run_chain(target, 0, PROMPT[:rows], rows)
            target.forward({sequence: ForwardInput.chain(0, PROMPT[:rows], rows) for sequence in range(2)})
    assert world.shapes_run == [(lanes, rows) for rows in rows_run for lanes in (1, 2)]


@pytest.mark.parametrize("seed", range(5))
def test_the_buckets_that_are_kept_hold_every_pass_at_about_its_least_time(seed):
    random = np.random.default_rng(seed)
    for _ in range(50):
        seconds = dict(zip((1, 4, 16), random.uniform(1, 1.2, 3), strict=True))
        (kept,) = Trial("passed", "", tuple(Timing(1, rows, 9, each) for rows, each in seconds.items())).widths.values()
        for rows in range(1, 17):
            used = min(width for width in kept if width >= rows)
            assert 0.97 * seconds[used] <= min(each for width, each in seconds.items() if width >= rows)


def test_build_tries_engines_where_their_gpu_is_and_inspect_shows_it(ada, both_forms, model, tmp_path):
    world = ada(slow=(1, "in-place"))
    built = invoke("build", both_forms, "-o", tmp_path / "ship", "--json")
    assert "Trying the in-place target engine on Stand-in GPU" in built.stderr and len(world.trials) == 2
    assert sorted(trial["chosen"] for trial in json.loads(built.stdout)["trials"].values()) == [False, True]
    shown = invoke("inspect", tmp_path / "ship").stdout
    assert re.search(
        r"read-only form.*\n.*Stand-in GPU: passed, and chosen: mean KL.*\n.* 1: \S+ ms \(unused\), 4:", shown
    )
    assert form_in_use(tmp_path / "ship", model) == "read-only" and len(world.trials) == 2


def test_engines_that_fail_their_trial_are_not_shipped_and_build_tries_them_again(ada, both_forms, tmp_path):
    ada(crashing=(4,))
    assert "crashes" in invoke("build", both_forms, "-o", tmp_path / "ship", status=1).stderr
    assert not (tmp_path / "ship").exists()
    ada()  # as after a mend of the driver
    invoke("build", both_forms)
    assert outcomes(both_forms) == {"in-place": "passed", "read-only": "passed"}


def test_a_gpu_with_no_room_proves_nothing(stand_in, ada, both_forms, model, tmp_path):
    stand_in(sm=89, every_form=True, memory=100_000)
    assert "out of memory" in invoke("build", both_forms, "-o", tmp_path / "ship").stderr
    assert set(outcomes(both_forms).values()) == {"failed"}
    ada()
    form_in_use(tmp_path / "ship", model)


@pytest.mark.parametrize("change", ["gpu", "driver", "empty file", "no timings"])
def test_a_result_serves_only_its_own_device_and_only_whole(ada, both_forms, tmp_path, change):
    ada()
    Generator(both_forms).close()
    world = ada()
    world.driver.name = "Another GPU" if change == "gpu" else world.driver.name
    world.driver.version += change == "driver"
    for path in (tmp_path / "cache" / "trials").glob("*.json") if " " in change else ():
        path.write_text('{"outcome": "passed", "detail": ""}' if change == "no timings" else "")
    Generator(both_forms).close()
    assert len(world.trials) == 2


@pytest.mark.parametrize("home", ["read-only", "missing"])
def test_without_a_cache_folder_it_loads_and_tries_once_a_process(
    ada, both_forms, model, tmp_path, monkeypatch, caplog, home
):
    def no_home():
        raise RuntimeError("Could not determine home directory.")

    if home == "missing":
        monkeypatch.setattr(trial_results, "cache_folder", no_home)
    (tmp_path / "cache").touch()  # root ignores a folder's mode
    world = ada(wrong=("in-place",))
    assert [form_in_use(both_forms, model) for _ in range(2)] == ["read-only"] * 2
    assert len(world.trials) == 2 and "Set FOREDRAFT_CACHE" in caplog.text


def test_a_frozen_application_tries_engines_itself_and_outlives_one_that_kills_it(
    ada, both_forms, model, frozen, monkeypatch
):
    from stand_in_trials import Crash

    def die():
        monkeypatch.setattr(choice, "forget_trial", lambda *arguments: None)  # a dead process tidies nothing
        raise Crash

    ada(crashing=("in-place",)).crash = die
    frozen()
    with pytest.raises(Crash):
        Generator(both_forms)
    ada(crashing=("in-place",))
    frozen()
    assert [form_in_use(both_forms, model) for _ in range(2)] == ["read-only"] * 2
    assert outcomes(both_forms) == {"in-place": "failed", "read-only": "passed"}


@pytest.mark.parametrize("program", ["uwsgi", "python-that-is-not-there", "python"])
def test_where_no_child_starts_the_trial_runs_in_place(tmp_path, monkeypatch, program):
    if program != "python-that-is-not-there":
        (tmp_path / program).write_text(f"#!/bin/sh\ntouch '{tmp_path}/started'\nexit 1\n")
        (tmp_path / program).chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / program))
    assert child.try_in_child(tmp_path, "target", {}) is None
    assert (tmp_path / "started").exists() == (program == "python")


@pytest.mark.parametrize(
    ("ending", "outcome", "detail"),
    [
        ("os.abort()", "crashed", "SIGABRT"),
        ("os.kill(os.getpid(), 9)", "failed", "status -9. Check the free memory"),
        ("1 / 0", "failed", "ZeroDivisionError"),
        ("time.sleep(60)", "failed", "had not ended"),
    ],
)
def test_each_way_that_a_child_ends(tmp_path, monkeypatch, ending, outcome, detail):
    script = f"import os, time; os.write(1, b'noise' + {trial_child._STARTED!r}); {ending}"
    monkeypatch.setattr(trial_child, "_BOOTSTRAP", script)
    monkeypatch.setattr(trial_child, "_PATIENCE", 0.2 if "sleep" in ending else 60)
    monkeypatch.chdir(tmp_path)  # for any core file
    trial = child.try_in_child(tmp_path, "target", {})
    assert trial.outcome == outcome and detail in trial.detail


def test_a_real_child_finds_the_package_and_reports_an_error(tmp_path):
    assert child.try_in_child(tmp_path / "můj 漢", "target", {}).detail.startswith(f"{tmp_path}/můj 漢 does not exist")


def test_a_process_waits_for_anothers_trial_and_takes_its_result(ada, both_forms, tmp_path, monkeypatch):
    ada()
    Generator(both_forms).close()
    folder = tmp_path / "cache" / "trials"
    finished = folder.rename(tmp_path / "finished")
    folder.mkdir()
    world, waiting = ada(), threading.Event()
    monkeypatch.setattr(trial_results, "try_lock", lambda file: try_lock(file) or waiting.set())
    with (folder / "lock").open("ab") as lock:
        assert try_lock(lock)
        loading = threading.Thread(target=lambda: Generator(both_forms).close())
        loading.start()
        assert waiting.wait(60)
        shutil.copytree(finished, folder, dirs_exist_ok=True)
    loading.join()
    assert world.trials == [] and world.calls["deserialize_cuda_engine"] == 1


@pytest.mark.parametrize("command", ["build", "run"])
def test_a_gpu_that_rtx_would_not_load_on_is_refused_before_any_work(stand_in, lone_target, checkpoints, command):
    world = stand_in(name="NVIDIA H100", sm=90, version="1.7.1.116")
    arguments = [lone_target] if command == "build" else [checkpoints[0], "Hi", "--backend", "tensorrt"]
    said = invoke(command, *arguments, status=1).stderr
    assert re.search(r"cannot load an engine.*NVIDIA H100 \(sm 90\).*\[tensorrt\].*tensorrt-rtx==1\.6", said)
    assert "exporting" not in said and not world.calls["parse_from_file"] and not world.leaks


def test_rtx_1_6_runs_on_a_gpu_that_it_has_no_name_for(stand_in, lone_target, model, tmp_path):
    bundle = shutil.copytree(lone_target, tmp_path / "bundle", ignore=shutil.ignore_patterns("engines"))
    world = stand_in(name="NVIDIA H100", sm=90, version="1.6.1.120", every_form=True)
    with pytest.raises(ForedraftError, match=r"for NVIDIA H100 \(sm 90\).*` here\.$"):  # and not elsewhere with --sm
        Generator(bundle)
    assert "on the device itself, without `--sm`" in invoke("build", bundle, "--sm", "89,90", status=1).stderr
    assert "for NVIDIA H100 (sm 90)" in invoke("build", bundle).stderr
    assert ("ComputeCapability", "CURRENT") in world.touched and (
        "BuilderFlag",
        "REQUIRE_USER_ALLOCATION",
    ) not in world.touched
    assert [outcome.built for outcome in build_engines(bundle, [90])] == [False]
    assert form_in_use(bundle, model) == "read-only"
    stand_in(version="1.5.0.1")
    with pytest.raises(ForedraftError, match=r"needs tensorrt-rtx 1\.6 or later"):
        Generator(bundle)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["tensorrt", "tensorrt-legacy"])
def test_on_a_real_gpu_every_form_passes_once_and_no_request_makes_a_context(
    gpu_bundles, tmp_path, monkeypatch, backend
):
    skip_without_gpu(backend)
    bundle = shutil.copytree(gpu_bundles(backend, "fp16"), tmp_path / "bundle")
    built = json.loads(invoke("build", bundle, "--json").stdout)
    assert [trial["outcome"] for trial in built["trials"].values()] == ["passed"] * len(built["engines"])
    monkeypatch.setattr(choice, "try_in_child", lambda *arguments: pytest.fail("a trial was repeated"))
    with Generator(bundle, max_batch=8) as generator:
        monkeypatch.setattr(Engine, "add_context", lambda *_, **__: pytest.fail("a request made a context"))
        calls = [(PROMPT[index:], {"max_tokens": 9 + index, "draft_tokens": index}) for index in range(8)]
        assert [result.stats.new_tokens for result in together(generator, calls)] == list(range(9, 17))
        generator.generate(PROMPT, max_tokens=9, speculate="off")
        assert target_of(generator).last_pass().captured
