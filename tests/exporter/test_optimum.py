"""Graphs from the real Optimum. It runs in an environment of its own, and its bundles run in this one."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig

import numpy as np
import onnx
import pytest
import tomllib
from click.testing import CliRunner
from safetensors.numpy import load_file, save_file

from families import WINDOW, from_config, tiny_config
from foredraft import ForedraftError, Generator, cli
from foredraft.engines.bundle.reader import open_bundle
from foredraft.exporter.via_optimum import tracing
from foredraft.exporter.via_optimum.reader import ForeignGraph
from foredraft.runtime.diagnostics.verify.run import verify_bundle
from support import (
    CHECKOUT,
    VOCABULARY,
    SimulatedClock,
    edit_json,
    invoke,
    make_bundle,
    reference_logits,
    reference_tokens,
    save_checkpoint,
    tiny_model,
)

IDS = np.random.default_rng(0).integers(VOCABULARY, size=150).tolist()
ROPE = {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.5}
MODELS = {
    "gpt_neox": {"rope_parameters": ROPE},  # which Optimum's transformers doesn't read by itself
    "gemma2": {"head_dim": 16, "sliding_window": WINDOW, "attn_logit_softcapping": 2.0},
    "bloom": {},  # takes no positions
    "gpt_bigcode": {},  # has one key-value head
}
# Runs each list of arguments in one process, since the imports take seconds.
COMMANDS = """
import json, sys
from click.testing import CliRunner
from foredraft import cli
results = [CliRunner().invoke(cli.main, arguments, catch_exceptions=False) for arguments in json.loads(sys.argv[1])]
print(json.dumps([(result.exit_code, result.stderr) for result in results]))
"""


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """With the `optimum` extra. This environment's packages follow its own on the path, which saves a second torch."""
    folder = tmp_path_factory.mktemp("optimum") / "environment"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    outer = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
    next(folder.glob("lib/*/site-packages")).joinpath("outer.pth").write_text(outer)
    pip = [folder / "bin" / "python", "-m", "pip", "install", "--quiet", "--no-compile"]
    extras = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    subprocess.run([*pip, *extras["optimum"]], check=True, capture_output=True)
    return folder / "bin"


@pytest.fixture(scope="module")
def traced(environment, tmp_path_factory, checkpoints):
    """The folder of the bundles, and by name the status and messages of the commands that wrote them."""
    folder = tmp_path_factory.mktemp("traced")
    saved = {name: save_checkpoint(folder / "in" / name, reference(name)) for name in MODELS}

    def altered(name, **config):
        edit_json(shutil.copytree(saved["gpt_neox"], folder / "in" / name) / "config.json", **config)
        return folder / "in" / name

    incomplete, remote = altered("incomplete"), altered("remote", model_type="own", auto_map={"AutoConfig": "own.Own"})
    tensors = load_file(incomplete / "model.safetensors")
    save_file(
        {n: t for n, t in tensors.items() if "final" not in n}, incomplete / "model.safetensors", {"format": "pt"}
    )
    (remote / "own.py").write_text("raise SystemExit('Remote code was run.')")
    jobs = {name: [checkpoint, "--draft", checkpoint] for name, checkpoint in saved.items()} | {
        "native target": [checkpoints[0], "--draft", saved["bloom"], "--precision", "int8"],
        "native draft": [saved["bloom"], "--draft", checkpoints[0]],
        "both native": [checkpoints[0], "--draft", checkpoints[1]],
        "webgpu": [saved["gpt_neox"], "--backend", "webgpu"],
        "incomplete": [incomplete],
        "remote": [remote],
        "unknown": [altered("unknown", model_type="starcoder2")],
    }
    lines = [["export", *map(str, job), "--via", "optimum", "-o", str(folder / name)] for name, job in jobs.items()]
    output = subprocess.check_output([environment / "python", "-c", COMMANDS, json.dumps(lines)], cwd=folder)
    return folder, dict(zip(jobs, json.loads(output), strict=True))


@pytest.fixture(scope="module")
def by_optimum(environment, tmp_path_factory):
    """What `optimum-cli` writes for a Llama."""
    folder = tmp_path_factory.mktemp("by_optimum")
    source = save_checkpoint(folder / "in", tiny_model())
    command = ["export", "onnx", "--model", source, "--task", "text-generation-with-past", folder / "out"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    subprocess.run([environment / "optimum-cli", *command], check=True, capture_output=True, env=offline)
    return folder / "out"


@pytest.fixture
def exported(by_optimum, tmp_path):
    """A copy that a test may alter."""
    return shutil.copytree(by_optimum, tmp_path / "exported")


def reference(name):
    return from_config(tiny_config(name, **MODELS[name]))


def assert_matches(bundle, model, backend=None):
    with Generator(bundle, backend) as generator:
        np.testing.assert_allclose(generator.logits(IDS), reference_logits(model, IDS), atol=1e-3, rtol=0)
        clock = SimulatedClock(generator, lambda rows: 1, lambda rows: 0.01)  # a tree would pay
        expected = reference_tokens(model, IDS[:70], 40)
        for speculate in ("off", "auto", "recycle"):
            assert generator.generate(IDS[:70], max_tokens=40, speculate=speculate).token_ids == expected
    assert max(clock.widths) > 2 and not clock.trees


def edit_graph(folder, change, **saving):
    model = onnx.load(folder / "model.onnx")
    change(model)
    onnx.save(model, folder / "model.onnx", **saving)


@pytest.mark.install
@pytest.mark.parametrize("name", MODELS)
def test_an_architecture_with_no_family_matches_transformers_in_chains(traced, name):
    folder, results = traced
    assert results[name][0] == 0, results[name][1]
    assert_matches(folder / name, reference(name))
    with Generator(folder / name) as generator:
        options = {"max_tokens": 21, "temperature": 1, "top_k": 10, "seed": 2, "draft_tokens": 4}
        drafted, plain = (generator.generate("the", speculate=source, **options) for source in ("model", "off"))
    assert drafted.token_ids == plain.token_ids and drafted.stats.accepted == 16
    assert not any(bytes(folder) in path.read_bytes() for path in (folder / name).iterdir())


@pytest.mark.install
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("native target", [(False, "int8"), (True, "fp32")]),
        ("native draft", [(True, "fp32"), (False, "int4")]),
        ("both native", [(True, "fp32"), (False, "int4")]),
    ],
)
def test_optimum_takes_only_the_model_that_needs_it_or_else_the_target(traced, name, expected):
    graphs = open_bundle(traced[0] / name).manifest.graphs.values()
    assert [(graph.traced, graph.precision) for graph in graphs] == expected
    with Generator(traced[0] / name) as generator:
        drafted, plain = (generator.generate("the", max_tokens=30, speculate=source) for source in ("model", "off"))
    assert drafted.token_ids == plain.token_ids and drafted.stats.drafted


@pytest.mark.install
def test_a_traced_target_is_verified_against_transformers_logits(traced):
    checks = {check.name: check for check in verify_bundle(traced[0] / "gpt_neox").checks}
    assert checks["reference"].figures["mean_kl"] < 1e-6 and not any(check.cause for check in checks.values())


@pytest.mark.install
def test_a_traced_draft_is_tuned_in_its_own_precision(checkpoints, by_optimum, tmp_path):
    found = json.loads(
        invoke(
            "tune", checkpoints[0], "--draft", by_optimum, "-o", tmp_path / "out", "--max-tokens", 4, "--json"
        ).stdout
    )
    assert {candidate["precision"] for candidate in found["candidates"]} == {None, "fp32"}


@pytest.mark.install
def test_a_traced_graph_runs_on_webgpu(software_webgpu, traced):
    assert_matches(traced[0] / "webgpu", reference("gpt_neox"), "webgpu")


@pytest.mark.install
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("incomplete", "no tensor gpt_neox.final_layer_norm"),
        ("remote", "needs remote code"),
        ("unknown", "Optimum can't export the architecture 'starcoder2'"),
    ],
)
def test_what_optimum_cannot_export_is_refused(traced, name, message):
    folder, results = traced
    assert results[name][0] == 1 and message in results[name][1] and not (folder / name).exists()


@pytest.mark.install
@pytest.mark.parametrize("layout", ["as written", "external", "in onnx/ by a link"])
def test_a_folder_that_optimum_exported_needs_no_optimum(exported, model, tmp_path, layout):
    if layout != "as written":
        external = {"location": "model.onnx_data", "size_threshold": 0, "convert_attribute": True}
        edit_graph(exported, lambda model: None, save_as_external_data=True, **external)
    if layout == "in onnx/ by a link":  # as in the Hub's cache
        (exported / "onnx").mkdir()
        for path in exported.glob("model.onnx*"):
            (exported / "onnx" / path.name).symlink_to(path.rename(tmp_path / f"blob-{path.name}"))
    result = CliRunner().invoke(cli.main, ["export", str(exported), "-o", str(tmp_path / "out")])
    assert result.exit_code == 0, result.output
    shutil.rmtree(exported)
    assert_matches(tmp_path / "out", model)


def add_input(model):
    model.graph.input.append(onnx.helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1]))


def drop_pasts(model):
    del model.graph.input[3:]


def quantize(model):
    next(node for node in model.graph.node if node.op_type == "MatMul").op_type = "MatMulInteger"


def widen_values(model):
    model.graph.input[-1].type.tensor_type.shape.dim[3].dim_value += 1


def see_the_future(model):
    """Every softmax gets the scores from before the mask was added."""
    makers = {node.output[0]: node for node in model.graph.node}
    for node in model.graph.node:
        if node.op_type == "Softmax":
            node.input[0] = makers[node.input[0]].input[0]


def point_outside(model):
    tensor = model.graph.initializer[0]
    onnx.external_data_helper.set_external_data(tensor, "../elsewhere")
    tensor.ClearField("raw_data")


@pytest.mark.install
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (add_input, "input that Foredraft can't supply, use_cache_branch"),
        (drop_pasts, "no past key values.*text-generation-with-past"),
        (quantize, r"pre-quantized \(MatMulInteger\)"),
        (widen_values, "16.*17.*one shape"),
        (see_the_future, "scores a token differently beside others"),
        (point_outside, "outside its folder"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_graph_that_could_not_be_run_exactly_is_refused(exported, tmp_path, change, message):
    edit_graph(exported, change)
    with pytest.raises(ForedraftError, match=message):
        make_bundle(tmp_path / "out", exported)
    assert list(tmp_path.iterdir()) == [exported]


@pytest.mark.install
@pytest.mark.parametrize("name", ["model.onnx", "model.onnx_data"])
def test_a_truncated_file_is_named(exported, tmp_path, name):
    edit_graph(exported, lambda model: None, save_as_external_data=True, location="model.onnx_data")
    (exported / name).write_bytes((exported / name).read_bytes()[:-999])
    with pytest.raises(ForedraftError, match=f"{name} is (truncated|not a readable)"):
        make_bundle(tmp_path / "out", exported)


@pytest.mark.install
@pytest.mark.parametrize(
    ("settings", "message"),
    [({"precision": "int8"}, "own fp32.*Leave out `--precision`"), ({"backend": "tensorrt"}, "onnxruntime only")],
)
def test_a_traced_graph_keeps_its_precision_and_its_runtime(by_optimum, tmp_path, settings, message):
    with pytest.raises(ForedraftError, match=message):
        make_bundle(tmp_path / "out", by_optimum, **settings)


@pytest.mark.install
def test_a_folder_whose_rope_optimum_misread_is_refused(exported, tmp_path):
    edit_json(exported / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 300.0})
    with pytest.raises(ForedraftError, match=r"rope_theta=10000.0, where its `rope_parameters` say 300"):
        make_bundle(tmp_path / "out", exported)


@pytest.mark.install
def test_a_trace_that_differs_from_transformers_is_refused(by_optimum, checkpoints, tmp_path, monkeypatch):
    def trace(checkpoint, folder, sample):
        shutil.copy(by_optimum / "model.onnx", folder)
        return reference_logits(tiny_model(noise=0.002), sample)

    monkeypatch.setattr(tracing, "require_support", lambda checkpoint: None)
    monkeypatch.setattr(tracing, "trace", trace)
    with pytest.raises(ForedraftError, match="doesn't give the logits that transformers does"):
        make_bundle(tmp_path / "out", checkpoints[0], via="optimum")


@pytest.mark.install
def test_a_branch_may_use_the_tensors_around_it(exported, model, tmp_path):
    def branch(model):
        last = next(node for node in model.graph.node if "logits" in node.output)
        last.output[0] = "tokens"  # a name that our own graph has too
        nodes = [onnx.helper.make_node("Identity", ["tokens"], ["mask"])]
        body = onnx.helper.make_graph(nodes, "body", [], [onnx.helper.make_tensor_value_info("mask", 1, None)])
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(True), "always"))
        model.graph.node.append(onnx.helper.make_node("If", ["always"], ["logits"], then_branch=body, else_branch=body))

    edit_graph(exported, branch)
    assert ForeignGraph(exported / "model.onnx").vocabulary == VOCABULARY
    assert_matches(make_bundle(tmp_path / "out", exported), model)


def test_without_the_extra_its_name_is_given(checkpoints, tmp_path, monkeypatch):
    monkeypatch.setattr(tracing, "find_spec", lambda name: None)
    with pytest.raises(ForedraftError, match=r'pip install "\.\[optimum\]"'):
        make_bundle(tmp_path / "out", checkpoints[0], via="optimum")
