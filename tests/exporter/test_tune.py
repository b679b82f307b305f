"""`foredraft tune`, on a simulated clock."""

import json
import os
import shutil
from types import SimpleNamespace

import pytest

from foredraft.console.flags import Size
from foredraft.engines import registry
from foredraft.engines.bundle.reader import open_bundle
from foredraft.exporter import trained_prompts
from foredraft.exporter.native import NativeModel
from foredraft.exporter.tune import run as tuning
from foredraft.exporter.tune.ranking import Candidate, choose
from foredraft.runtime import pipeline
from foredraft.runtime.decoding import request
from foredraft.runtime.diagnostics.bench.metrics import Spread
from foredraft.runtime.diagnostics.bundle_report import needed_memory
from foredraft.runtime.text.questions import Question
from support import edit_json, invoke, make_bundle, save_checkpoint, tiny_model


@pytest.fixture(scope="module")
def useless(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("tune") / "useless", tiny_model(seed=9))


@pytest.fixture
def guess_costs(monkeypatch):
    """A draft's pass by its precision, where the target's takes 1 and a little for each row."""
    costs, now = {"int4": 0.4, "int8": 0.02, "fp32": 0.3}, [0.0]
    open_backend = registry.host_backend

    def timed_backend(folder, graph, *rest):
        backend = open_backend(folder, graph, *rest)
        forward, cost = backend.forward, costs[graph.precision] if graph.graph.startswith("draft.") else None

        def timed(passes):
            now[0] += cost or 1 + 0.05 * len(passes[0].tokens)
            return forward(passes)

        backend.forward = timed
        return backend

    monkeypatch.setattr(registry, "host_backend", timed_backend)
    for module in (pipeline, request):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    return costs


def tune(target, out, *flags, status=0):
    return invoke("tune", target, "-o", out, "--max-tokens", 48, "--threads", 1, *flags, status=status)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_fastest_draft_and_precision_win_and_are_written_as_export_would(
    checkpoints, useless, guess_costs, tmp_path, monkeypatch
):
    written, write = [], NativeModel.write
    monkeypatch.setattr(
        NativeModel, "write", lambda self, files, *rest: written.append(files.role) or write(self, files, *rest)
    )
    target, good = checkpoints
    found = json.loads(
        tune(target, tmp_path / "out", "--draft", useless, "--draft", good, "--draft", good, "--json").stdout
    )
    assert written == ["target"] + ["draft"] * 6
    tried = [(candidate["draft"], candidate["precision"]) for candidate in found["candidates"]]
    assert set(tried) == {(None, None), *((str(draft), name) for draft in (good, useless) for name in guess_costs)}
    assert tried[0] == (str(good), "int8") and found["winner"] == found["candidates"][0]
    assert [candidate["final"] is not None for candidate in found["candidates"]] == [True] * 3 + [False] * 4
    assert (None, None) in tried[:3] and os.listdir(tmp_path) == ["out"]  # noqa: PTH208
    assert files(tmp_path / "out") == files(make_bundle(tmp_path / "same", target, good, None, draft_precision="int8"))


@pytest.mark.slow
@pytest.mark.parametrize("why", ["wrong", "slow"])
def test_it_says_when_no_draft_is_worth_its_memory(checkpoints, useless, guess_costs, tmp_path, why):
    guess_costs["int8"] = 1.0 if why == "slow" else 0.02
    draft = useless if why == "wrong" else checkpoints[1]
    shown = tune(checkpoints[0], tmp_path / "out", "--draft", draft, "--draft-precision", "int8").stdout
    assert "No draft is worth its memory" in shown and f"{draft} in int8" in shown and "no draft model" in shown
    assert open_bundle(tmp_path / "out").manifest.draft is None and not list((tmp_path / "out").glob("draft*"))


@pytest.mark.slow
def test_nothing_over_the_memory_limit_is_chosen(checkpoints, bundles, guess_costs, tmp_path):
    guess_costs.update(int4=0.05, int8=0.02, fp32=0.01)
    target, draft = checkpoints
    limit, out = (
        needed_memory(open_bundle(make_bundle(tmp_path / "a", target, draft, None, draft_precision="int8"))),
        tmp_path / "out",
    )
    shown = tune(target, out, "--draft", draft, "--memory", f"{limit}B").stdout
    assert "left out: more than" in next(line for line in shown.splitlines() if "in fp32" in line)
    assert open_bundle(out).manifest.draft and needed_memory(open_bundle(out)) <= limit

    alone = needed_memory(open_bundle(make_bundle(tmp_path / "b", target, None, None)))
    assert "No draft fits" in tune(target, out, "--draft", draft, "--memory", f"{alone}B", "--force").stdout
    before = files(out)
    refused = tune(target, out, "--draft", draft, "--memory", f"{alone - 1}B", "--force", status=1).stderr
    assert "`--memory` allows" in refused and "`--context 320`" in refused and files(out) == before


def test_a_gain_within_the_noise_or_not_from_the_drafts_guesses_does_not_count():
    def candidate(name, speedup, from_model):
        return Candidate(name, "int8", 10, None, None, Spread(speedup, speedup, speedup, 6), from_model)

    alone, lucky, slight, real = (
        candidate(None, 1.2, 0),
        candidate("a", 1.5, 0.01),
        candidate("b", 1.25, 0.5),
        candidate("c", 1.27, 0.5),
    )
    assert choose(alone, [lucky, slight])[0] is alone and choose(alone, [lucky, slight, real])[0] is real


def test_what_can_be_refused_is_refused_before_any_export(checkpoints, checkpoint, tmp_path, monkeypatch):
    monkeypatch.delattr(NativeModel, "write")
    target, draft = checkpoints
    edit_json(checkpoint / "config.json", model_type="mamba")
    out = tmp_path / "out"
    assert "recurrent" in tune(target, out, "--draft", draft, "--draft", checkpoint, status=1).stderr
    assert "not part of a bundle" in tune(target, checkpoint, "--draft", draft, status=1).stderr
    assert "Cannot read" in tune(target, out, "--draft", draft, "--prompts", tmp_path / "absent", status=1).stderr
    assert "no fp16 kernels" in tune(target, out, "--draft", draft, "--draft-precision", "fp16", status=2).stderr
    for size in ("4", "-1GB", "GB", "4 gigs", "1e9B"):
        assert "such as 4GB" in tune(target, out, "--draft", draft, "--memory", size, status=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint"]


@pytest.mark.parametrize(
    ("text", "size"), [("4GB", 4e9), ("4g", 4e9), (" 1.5 GiB", 1.5 * 2**30), ("800MB", 8e8), ("9B", 9)]
)
def test_sizes(text, size):
    assert Size().convert(text, None, None) == size


def test_without_hard_links_the_target_is_copied(checkpoints, guess_costs, tmp_path, monkeypatch):
    def refusing(*arguments):
        raise PermissionError

    monkeypatch.setattr(os, "link", refusing)
    tune(checkpoints[0], tmp_path / "out", "--draft", checkpoints[1], "--draft-precision", "int8")
    assert json.loads(invoke("inspect", tmp_path / "out", "--json").stdout)["models"]["draft"]["precision"] == "int8"


@pytest.mark.slow
def test_for_tensorrt_the_targets_engine_is_built_once_and_the_winner_runs(checkpoints, stand_in, tmp_path):
    stand_in()
    flags = ["--backend", "tensorrt", "--precision", "fp32", "--draft-precision", "fp32", "--max-tokens", 4]
    tuned = tune(checkpoints[0], tmp_path / "out", "--draft", checkpoints[1], *flags)
    assert (tuned.stderr.count("Target: "), tuned.stderr.count("Draft: ")) == (2, 2)  # a graph and an engine each
    assert "5 tokens" in invoke("run", tmp_path / "out", "Hi", "--max-tokens", 5).stderr


def test_a_draft_is_not_scored_on_the_prompts_that_it_was_trained_on(checkpoints, guess_costs, tmp_path, monkeypatch):
    draft, asked, encode = shutil.copytree(checkpoints[1], tmp_path / "draft"), set(), tuning.encode_case
    seen = [Question("a", [{"role": "user", "content": "the  cat"}]), Question("a", "an ant")]
    (draft / trained_prompts.FILE).write_bytes(trained_prompts.encode(seen))
    monkeypatch.setattr(tuning, "encode_case", lambda loaded, one: asked.add(one.content) or encode(loaded, one))
    monkeypatch.setattr(tuning, "_MOST_FINAL_ROUNDS", 1)
    flags = [
        "--draft",
        draft,
        "--draft-precision",
        "int8",
        "--prompts",
        tmp_path / "p.txt",
        "--max-tokens",
        4,
        "--force",
    ]
    (tmp_path / "p.txt").write_text("the cat\nin a hat\n")
    shown = tune(checkpoints[0], tmp_path / "out", *flags).stdout
    assert (
        asked == {"in a hat"}
        and "trained on 1 of the 2 prompts, which were left out" in shown
        and "6 answers)" in shown
    )
    (tmp_path / "p.txt").write_text("an ant\n")
    assert "trained on all 1 prompts" in tune(checkpoints[0], tmp_path / "out", *flags).stdout
