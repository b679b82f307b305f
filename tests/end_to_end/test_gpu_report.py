"""`make gpu-report`, on the stand-ins and the software adapter, and with steps that crash or hang."""

import getpass
import json
import os
import platform
import re
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
import transformers

from families import tiny_family
from gpu_report import page, peer, steps, worker
from gpu_report.bandwidth import weight_bytes
from gpu_report.checkpoints import widen, write_checkpoints
from gpu_report.findings import Findings, LeftOutError
from gpu_report.report import Report
from gpu_report.schedule import run_all
from gpu_report.settings import AGREEMENT, BACKENDS, CHECKOUT, PAIRS, PEER, Settings
from servers import wait_until
from support import reference_logits, save_checkpoint, tiny_model


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "scratch").mkdir()
    return Settings(tmp_path / "scratch", BACKENDS, None, None, 1, None, "int8", 8, 1, "", sys.executable, False)


def read(path):
    """A report's text, and its data."""
    text, data = path.read_text("utf-8").split("```json\n")
    return text, json.loads(data.removesuffix("```\n"))


def states(data, subject):
    return {name: step["state"] for name, step in data["steps"][subject].items()}


@pytest.mark.matrix(ci="cuda$")
@pytest.mark.parametrize("backends", [("tensorrt", "cuda"), ("tensorrt", "cuda", "webgpu")], ids="-".join)
def test_the_command_tests_and_times_each_simulated_backend(rtx, software_webgpu, tmp_path, backends):
    output = tmp_path / "report.md"
    flags = f"--simulate --tokens 8 --rounds 1 --suite-filter thread -o {output}"
    flags += "".join(f" --backend {backend}" for backend in backends)
    subprocess.run(["make", "gpu-report", f"PYTHON={sys.executable}", f"ARGS={flags}"], cwd=CHECKOUT, check=True)
    text, data = read(output)
    assert list(tmp_path.iterdir()) == [output] and data["finished"]
    for backend in backends:
        assert set(states(data, backend).values()) == {"done"} and f"SIMULATED: {backend} ran on" in text
        found = {name: step["found"] for name, step in data["steps"][backend].items()}
        assert [check["status"] for check in found["suite"]["checks"]] == ["passed"] * (1 + (backend == "cuda"))
        assert len(found["verify"]["checks"]) > 10
        timing = found["timing"]
        assert timing["bandwidth"]["bytes_a_second"] > 0
        assert {(each["role"], each["cached"]) for each in timing["passes"]} >= {("target", 128), ("draft", 176)}
        assert timing["load_seconds"] > 0 and timing["slowest_pass"] > 0 and min(timing["first_answer"].values()) > 0
        (pair,) = found["clients"]["pairs"]
        assert found["clients"]["together"] == 8 and [pair[way]["changed"] for way in ("off", "auto")] == [0, 0]
        assert [played["mode"] for played in timing["rounds"]] == ["greedy", "sampled"]
        greedy = timing["rounds"][0]["answers"]
        assert {way: answer["same"] for way, answer in greedy.items()} == {"off": True, "auto": True, "model": True}
        assert greedy["model"]["steps"] < greedy["off"]["steps"] == 7
    assert text.count("| not measured " * len(backends) + "|\n") == 3  # the goals that need the peer
    assert len(re.findall(rf"(\| [\d.]+(x| s), simulated ){{{len(backends)}}}\|", text)) == 8
    assert "| target, on standard operators | 128 |" in text and text.count("The first load, with") == len(backends)
    assert "| the read-only target engine | passed, chosen | mean KL" in text
    assert states(data, PEER) == {"probe": "left out"} and "says nothing of a real pair" in text


# In the place of the worker: `tensorrt` crashes, `cuda` hangs beside a process of its own, and `webgpu` works.
FAULTY_WORKER = """
import getpass, os, pathlib, pickle, platform, signal, subprocess, sys, time
from gpu_report.findings import Findings
settings, subject, name = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
findings = Findings(pathlib.Path(sys.argv[2]))
findings.add(compiled=subject.startswith("tensorrt"), simulated=None, reached=True)
if (subject, name) == ("tensorrt", "build"):
    print(f"\\x1b[2J{getpass.getuser()}@{platform.node()}", end=" ")
    print(f"{settings.scratch}/a '/mnt/secret/b.so' C:\\\\secret\\\\c.dll")
    sys.stdout.flush()
    os.kill(os.getpid(), signal.SIGKILL)
if (subject, name) == ("cuda", "verify"):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    (settings.scratch.parent / "child").write_text(str(child.pid))
    time.sleep(600)
findings.add(ending=("left out", "Not here.") if subject in ("onnxruntime-genai", "tensorrt-legacy") else ("done", ""))
"""


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_a_crash_and_a_hang_cost_only_their_own_steps(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "WORKER", [sys.executable, "-c", FAULTY_WORKER])
    report = Report(tmp_path / "report.md", settings, minutes=1)
    with steps.Runner(settings, report) as runner:
        run_all(runner, 32)
    text, data = read(tmp_path / "report.md")
    done = dict.fromkeys(["probe", "suite", "export", "trial", "verify", "timing", "clients"], "done")
    left_out = dict.fromkeys(["trial", "verify", "timing", "clients"], "left out")
    assert states(data, "tensorrt") == done | {"build": "failed"} | left_out
    assert (
        states(data, "cuda") == done | {"verify": "cut short"} and data["steps"]["cuda"]["verify"]["found"]["reached"]
    )
    assert states(data, "webgpu") == done and states(data, "tensorrt-legacy") == {"probe": "left out"}
    assert "tensorrt, build" in report.fault() and "more `--minutes`" in text
    assert runner.settings.shape == "1b"
    wait_until(lambda: has_ended(int((tmp_path / "child").read_text())))

    assert "<user>@<host> <scratch>/a '.../b.so' .../c.dll" in text
    whole = (tmp_path / "report.md").read_text("utf-8")
    private = [str(tmp_path), "secret", "u001b", rf"\b{getpass.getuser()}@", rf"@{re.escape(platform.node())}\b"]
    assert [word for word in private if re.search(word, whole)] == []


def test_ctrl_c_ends_the_steps_and_leaves_what_was_found(tmp_path):
    script = f"from gpu_report import __main__, steps; steps.WORKER[1:] = ['-c', {FAULTY_WORKER!r}]; __main__.main()"
    command = [sys.executable, "-c", script, "-o", tmp_path / "report.md"]
    with subprocess.Popen(command, cwd=CHECKOUT / "benchmarks", stderr=subprocess.PIPE, text=True) as process:
        child = int(wait_until(lambda: (tmp_path / "child").exists() and (tmp_path / "child").read_text()))
        process.send_signal(signal.SIGTERM)
        assert "has what was found so far" in process.stderr.read()
    text, data = read(tmp_path / "report.md")
    assert "**Unfinished**" in text and states(data, "cuda")["verify"] == "cut short"
    assert states(data, "webgpu")["timing"] == "left out" and not list(tmp_path.glob(".gpu-report-*"))
    wait_until(lambda: has_ended(child))


def test_a_python_with_no_packages_gets_a_report_that_says_so(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = ["make", "gpu-report", f"PYTHON={tmp_path}/bare/bin/python", f"ARGS=-o {tmp_path}/report.md"]
    done = subprocess.run(command, cwd=CHECKOUT, env=environment, capture_output=True, text=True)
    assert done.returncode and "No backend could be timed" in done.stderr and "Traceback" not in done.stderr
    assert re.search(
        r"webgpu \| probe \| left out .* has no (numpy|msgspec).*pip install", read(tmp_path / "report.md")[0]
    )


def test_without_torch_the_suite_is_left_out(settings, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(LeftOutError, match="needs torch"):
        worker.suite(settings, "cuda", Findings(tmp_path / "findings"))


def test_the_goals_are_judged_on_geometric_means_of_interleaved_rounds():
    def played(task, **rates):
        answers = {way: {"tokens": 10, "decode": 10 / rate, "steps": 10, "same": True} for way, rate in rates.items()}
        return {"task": task, "mode": "greedy", "answers": answers}

    rounds = [played("a", off=rate, auto=100, peer=100) for rate in (10, 45, 400)]
    rounds += [played("b", off=18, auto=90, peer=10), played("b", off=1, auto=1)]  # by then the peer had failed
    timing = {"rounds": rounds, "passes": [{"role": "target", "seconds": {"1": 0.004, "4": 0.002, "16": 0.005}}]}
    timing["passes"] += [{"role": "target", "seconds": {"1": 0.0048}}, {"role": "draft", "seconds": {"1": 0.1}}]
    timing |= {"prompts": [{"seconds": {"off": 2, "peer": peer}} for peer in (6, 1)], "load_seconds": 2}
    timing |= {"first_answer": {"first": 100, "warm": 600}, "slowest_pass": 0.1}
    pairs = [{"auto": {"tokens_per_second": rate}, "off": {"tokens_per_second": 100}} for rate in (50, 98, 99)]
    backend = {"probe": {"found": {"simulated": None}}, "verify": {"state": "done"}, "timing": {"found": timing}}
    backend["clients"] = {"found": {"pairs": pairs, "slowest_pass": 0.5}}
    assert page._goals(backend, random_weights=False) == [
        *("0.90x, missed", "1.25x, met", "3.00x, met", "2.00x, missed"),
        *("2.58x, met", "0.98x, met", "0.17x, missed", "0.50 s, missed"),
        *("1.20x, met", "0.50x, missed", "2.00 s, met"),
    ]
    backend["verify"]["state"] = "failed"
    assert page._goals(backend, random_weights=True)[2] == "3.00x, met, at a made-up acceptance, unverified"


# In the place of the peer's worker: it is slow without a CUDA graph, and refuses tensor cores.
FAKE_PEER = """
import json, pathlib, sys
session = json.loads(pathlib.Path(sys.argv[1], "genai_config.json").read_text())["model"]["decoder"]["session_options"]
if session["ep.cuda.fpa_intb_gemm"] == "1":
    sys.exit("no such kernel")
for line in sys.stdin:
    seconds = 1 if session["provider_options"][0]["cuda"]["enable_cuda_graph"] == "1" else 2
    print("noise\\n" + json.dumps({"ids": [5] * json.loads(line)["max_tokens"], "decode": seconds}), flush=True)
"""


def test_the_peer_gets_the_fastest_settings_that_it_runs_with(settings, tmp_path, monkeypatch):
    (tmp_path / "peer.py").write_text(FAKE_PEER)
    monkeypatch.setattr(peer, "_WORKER", tmp_path / "peer.py")
    settings.folder_of(PEER).mkdir()
    config = {"model": {"decoder": {"session_options": {"provider_options": [{"cuda": {}}]}}}}
    (settings.folder_of(PEER) / "genai_config.json").write_text(json.dumps(config))
    assert peer.chosen_options(settings) is None
    peer.trial(settings, Findings(tmp_path / "findings"))
    assert peer.chosen_options(settings) == {"cuda_graph": True, "tensor_cores": False}
    tried = json.loads((tmp_path / "findings").read_text().splitlines()[-1])["tried"]
    assert [each.get("tokens_per_second") for each in tried] == [7, None, 3.5] and "no such kernel" in tried[1][
        "message"
    ]


def test_the_random_pair_is_peaked_and_agrees_as_stated(settings):
    settings = replace(settings, shape="tiny")
    write_checkpoints(settings)
    ids = np.random.default_rng(0).permutation(PAIRS["tiny"].target.vocabulary)[:190].tolist()
    target, draft = (
        reference_logits(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), ids)
        for folder in (settings.target_folder, settings.draft_folder)
    )
    assert np.mean(target.argmax(1) == draft.argmax(1)) == pytest.approx(AGREEMENT, abs=0.15)
    assert torch.tensor(target).softmax(1).topk(2).values.sum(1).mean() > 0.95


@pytest.mark.parametrize("family", ["tied", "llama", "mistral", "qwen2", "qwen3"])
def test_a_widened_checkpoint_computes_the_same(tmp_path, family):
    model = tiny_model(tie_word_embeddings=True) if family == "tied" else tiny_family(family)
    widen(save_checkpoint(tmp_path / "narrow", model), 2, tmp_path / "wide")
    wide = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "wide")
    assert wide.config.hidden_size == 2 * model.config.hidden_size
    np.testing.assert_allclose(reference_logits(wide, [5, 6, 7]), reference_logits(model, [5, 6, 7]), atol=1e-3)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_floor_counts_every_matrix_and_not_the_embedding(gpu_bundles, model, backend):
    matrices = sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, torch.nn.Linear))
    assert weight_bytes(gpu_bundles(backend, "fp32") / "target.onnx") == pytest.approx(4 * matrices, rel=0.02)
