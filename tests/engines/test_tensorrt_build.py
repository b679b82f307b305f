"""`foredraft build` with the real TensorRT-RTX, which needs no GPU. What it compiles is not run."""

import errno
import functools
import json
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from builder_log import cache_copies, kernels_by_profile
from families import EACH_KIND, LONG_CONTEXT, SETTINGS, family_cases, with_a_large_cache
from foredraft import ForedraftError, cli
from foredraft.engines import cuda
from foredraft.engines.bundle import graph_io
from foredraft.engines.bundle.reader import open_bundle
from foredraft.engines.registry import GPU_PRECISIONS
from foredraft.engines.trt import compiler, forms, hints
from foredraft.engines.trt.build import build_engines
from foredraft.engines.trt.forms import read_only
from foredraft.engines.trt.library import CLASSIC, RTX, Target
from foredraft.exporter.dialects.tensorrt import TensorRtDialect
from foredraft.exporter.quantization import quantize
from foredraft.exporter.quantization.tensorrt_matmul import round_twice
from foredraft.runtime.diagnostics.bundle_report import inspect_bundle
from support import CHECKOUT, make_bundle, save_checkpoint, tiny_model

DIALECTS = ["tensorrt", "tensorrt-legacy"]
REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def build_machine(rtx, monkeypatch):
    """One with TensorRT-RTX alone and no GPU."""

    def no_gpu(extra):
        raise ForedraftError("There is no NVIDIA driver on this machine.")

    monkeypatch.setattr(cuda, "find_gpu", no_gpu)
    monkeypatch.setitem(sys.modules, "tensorrt", None)


@pytest.fixture
def unbuilt(gpu_bundles, tmp_path):
    return shutil.copytree(gpu_bundles("tensorrt", "fp16"), tmp_path / "můj model [1] 漢")


@functools.cache
def with_engines(bundle):
    copy = shutil.copytree(bundle, bundle.with_name("built"))
    build_engines(copy, [86])
    return copy


@pytest.fixture
def built(gpu_bundles, tmp_path):
    return shutil.copytree(with_engines(gpu_bundles("tensorrt", "fp16")), tmp_path / "můj model [1] 漢")


def engine_files(bundle):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in (bundle / "engines").iterdir()}


def invoke(*arguments, status=0):
    result = CliRunner().invoke(cli.main, [str(argument) for argument in arguments])
    assert result.exit_code == status, result.output
    return result


def compile_and_read(bundle, caplog, monkeypatch, sm=89):
    """The kernels of each profile as the builder describes them, the tensors that it aliases, and its warnings.

    They are of the in-place form, where that is built at all.
    """
    from stand_in_tensorrt import aliases_in

    aliases, find = {}, hints.attentions
    monkeypatch.setattr(hints, "attentions", lambda trt, net: aliases.update(aliases_in(net)) or find(trt, net))
    with caplog.at_level(logging.DEBUG, "foredraft.tensorrt"):
        planned = forms.plan_engines(open_bundle(bundle).manifest.target, Target(RTX, "", (sm,)))
        build_engines(bundle, [sm], form=planned[-1].form)
    by_profile = kernels_by_profile(caplog.messages)
    assert len(by_profile) == 3
    ours = [record for record in caplog.records if not record.name.startswith("transformers")]
    warnings = [record.message for record in ours if record.levelno >= logging.WARNING]
    return by_profile, aliases, [message for message in warnings if "has Int64 binding" not in message]


def assert_well_compiled(bundle, by_profile, aliases, warnings, ampere=False, sharing=0):
    """`sharing` layers attend to another's KV cache."""
    graph = open_bundle(bundle).manifest.target
    geometry = read_only(graph.geometry) if ampere or graph.precision == "fp32" else graph.geometry
    assert warnings == []
    groups = geometry, geometry.sliding_geometry
    in_place = {
        present.name: past.name
        for group in groups
        for past, present in zip(graph_io.pasts(group), graph_io.presents(group), strict=False)
    }
    assert aliases == in_place and bool(aliases) != geometry.read_only_cache

    nodes = onnx.load(bundle / graph.graph, load_external_data=False).graph.node
    products = sum(node.op_type == "DequantizeLinear" for node in nodes)
    assert products == 0 or products >= 4 * geometry.all_layers + 1
    for kernels in by_profile:
        read = {tensor.name for kernel in kernels for tensor in kernel.inputs}
        for tensor in graph_io.inputs(geometry):
            names = {tensor.name, *(present for present, past in aliases.items() if past == tensor.name)}
            assert names & read, f"{tensor.name} is unused"

        assert cache_copies(kernels) == [], "a kernel copies a cache"

        fused = [kernel for kernel in kernels if "_mha_" in kernel.name]
        assert len(fused) == (0 if geometry.read_only_cache else sum(group.layers for group in groups) + sharing)
        assert all("Int32" in [tensor.dtype for tensor in kernel.inputs] for kernel in fused), "no list of blocks"

        dequantizing = [kernel for kernel in kernels if "DequantizeLinear" in kernel.line]
        multiplying = [
            k
            for k in dequantizing
            if re.search("MatMul|Gather.*ReduceSum|ReduceSum.*Gather", k.line.partition("Metadata")[2])
        ]
        assert all(k in multiplying and "Datatype: Int" in k.line for k in dequantizing), "dequantized apart"
        fused_products = set(
            re.findall(r"ONNX Layer: (\S*DequantizeLinear_\d+)", " ".join(k.line for k in dequantizing))
        )
        assert len(fused_products) == products and bool(products) == graph.precision.startswith("int")


@pytest.mark.matrix(quick="tensorrt-fp16", ci="tensorrt-[^l]|legacy-(fp16|int4)")
@pytest.mark.parametrize("precision", GPU_PRECISIONS)
@pytest.mark.parametrize("backend", DIALECTS)
def test_tiny_engines_are_fused_and_in_place(tmp_path, caplog, monkeypatch, backend, precision):
    checkpoint = save_checkpoint(tmp_path / "in", tiny_model(hidden_size=128))  # int4 fuses from two blocks a row
    bundle = make_bundle(tmp_path / "out", checkpoint, None, precision, backend=backend)
    assert_well_compiled(bundle, *compile_and_read(bundle, caplog, monkeypatch))


@pytest.mark.matrix(ci=f"({EACH_KIND}|gpt2|olmo3|phi3|qwen3)-tensorrt-int4|moe_text-tensorrt-legacy")
@pytest.mark.parametrize(
    ("family", "backend", "precision"),
    family_cases(("tensorrt", "int4"), ("tensorrt-legacy", "fp16"), ("tensorrt", "bf16"), ("tensorrt", "fp16")),
)
@pytest.mark.usefixtures("unchecked_export")  # random weights this wide would be raised from int4
def test_every_family_compiles_fused_and_in_place(tmp_path, caplog, monkeypatch, family, backend, precision):
    """With 8 key heads of 128 and a context of 16,384."""
    checkpoint = save_checkpoint(tmp_path / "in", with_a_large_cache(family))
    bundle = make_bundle(tmp_path / "out", checkpoint, None, precision, backend=backend, context=LONG_CONTEXT)
    sharing = SETTINGS[family].get("num_kv_shared_layers", 0)
    assert_well_compiled(bundle, *compile_and_read(bundle, caplog, monkeypatch), sharing=sharing)
    geometry = open_bundle(bundle).manifest.target.geometry
    assert (geometry.kv_heads, geometry.head_size) == (8, 128)
    if backend == "tensorrt":
        (engine,) = inspect_bundle(bundle).engines
        # A copy of one layer's keys would add 0.5. The delta rule and Gemma 4's further blocks take up to 0.3.
        share = 0.8 if family.startswith(("qwen3_5", "gemma4")) else 0.6
        assert 0 < engine.memory.activations < share * geometry.capacity * 2 * geometry.kv_heads * geometry.row_bytes


@pytest.mark.slow
def test_an_engine_for_ampere_is_of_the_graph_that_only_reads_its_cache(tmp_path, caplog, monkeypatch):
    checkpoint = save_checkpoint(tmp_path / "in", tiny_model(hidden_size=128))
    bundle = make_bundle(tmp_path / "out", checkpoint, None, "int8", backend="tensorrt")
    assert_well_compiled(bundle, *compile_and_read(bundle, caplog, monkeypatch, sm=86), ampere=True)
    graph = open_bundle(bundle).manifest.target
    for target in (Target(RTX, "", (80, 86)), Target(RTX, "", (90,), "H100"), Target(CLASSIC, "", (110,), "Thor")):
        assert forms.plan_engines(graph, target) == [("read-only", target)]

    caplog.clear()
    monkeypatch.setattr(forms, "_OLDEST_IN_PLACE", 80)
    by_profile, _, _ = compile_and_read(bundle, caplog, monkeypatch, sm=80)
    assert len(cache_copies(by_profile[0])) == 4  # the reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("caught_as", "owner", "name"),
    [("copies a cache", hints, "expose_queries"), ("no list of blocks", hints, "make_masks_boolean")],
)
def test_a_lost_hint_would_be_noticed(checkpoints, tmp_path, caplog, monkeypatch, caught_as, owner, name):
    monkeypatch.setattr(owner, name, lambda *arguments: 0)
    bundle = make_bundle(tmp_path / "out", checkpoints[0], None, "fp16", backend="tensorrt")
    with pytest.raises(AssertionError, match=caught_as):
        assert_well_compiled(bundle, *compile_and_read(bundle, caplog, monkeypatch))


def test_where_the_builder_refuses_fused_attention_the_variant_is_built(checkpoints, tmp_path, caplog, monkeypatch):
    """As this one does for a profile with one sequence and few rows."""
    monkeypatch.setattr(compiler, "profiles", lambda geometry: [[graph_io.axes(rows, 64, 1) for rows in (1, 2, 4)]])
    bundle = make_bundle(tmp_path / "out", checkpoints[0], None, "fp16", backend="tensorrt")
    assert [outcome.record.form for outcome in build_engines(bundle, [89])] == ["read-only"]
    assert re.search(r"other form will serve, since .* cannot compile target\.onnx", caplog.text)


@pytest.mark.parametrize("backend", DIALECTS)
def test_int4_has_no_other_quantized_weights_and_ends_in_twice_the_bits(gpu_bundles, backend):
    """Classic TensorRT has a weight-only kernel for int4 alone, in blocks of 64 or 128."""
    graph = onnx.load(gpu_bundles(backend, "int4") / "target.onnx", load_external_data=False).graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    nodes = [node for node in graph.node if node.op_type == "DequantizeLinear"]
    assert {weights[node.input[0]].data_type for node in nodes} == {onnx.TensorProto.INT4}
    assert {onnx.helper.get_node_attr_value(node, "block_size") for node in nodes} == {64}
    assert [weights[node.input[0]].dims[0] for node in nodes] == [64, 64, 64, 192, 64, 128, 128, 384, 128]

    weight = np.random.default_rng(0).normal(size=(50, 192)).astype(np.float32)
    twice, in_int8, in_int4 = (
        (values * np.repeat(scales, values.shape[1] // scales.shape[1], axis=1)).reshape(50, -1, 192).sum(axis=1)
        for values, scales in (round_twice(weight), quantize.blocked(weight, 8, 192), quantize.blocked(weight, 4, 64))
    )
    assert np.std(twice - weight) < min(1.5 * np.std(in_int8 - weight), np.std(in_int4 - weight) / 8)


@pytest.mark.slow
@pytest.mark.usefixtures("unchecked_export")
def test_an_unused_input_and_unfused_dequantization_would_be_noticed(checkpoints, tmp_path, caplog, monkeypatch):
    turing = make_bundle(tmp_path / "turing", checkpoints[0], None, "int8", backend="tensorrt")
    by_profile, aliases, _ = compile_and_read(turing, caplog, monkeypatch, sm=75)
    with pytest.raises(AssertionError, match="dequantized apart"):
        assert_well_compiled(turing, by_profile, aliases, [], ampere=True)
    caplog.clear()
    monkeypatch.setattr(TensorRtDialect, "_rotate", lambda self, x, *angles: x)
    unrotated = make_bundle(tmp_path / "unrotated", checkpoints[0], None, "fp16", backend="tensorrt")
    by_profile, aliases, _ = compile_and_read(unrotated, caplog, monkeypatch)
    with pytest.raises(AssertionError, match="positions is unused"):
        assert_well_compiled(unrotated, by_profile, aliases, [])


@pytest.mark.real
@pytest.mark.parametrize(
    ("backend", "precision"),
    [
        ("tensorrt", "fp16"),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [("tensorrt", "int4"), ("tensorrt-legacy", "fp16")]
        ),
    ],
)
def test_real_engines_are_fused_and_in_place(tmp_path, caplog, monkeypatch, backend, precision):
    bundle = make_bundle(tmp_path / "out", REAL, None, precision, backend=backend)
    assert_well_compiled(bundle, *compile_and_read(bundle, caplog, monkeypatch))
    (engine,) = inspect_bundle(bundle).engines
    # The profiles share the weights, and quantized ones stay so.
    assert engine.memory.weights == pytest.approx((bundle / "target.weights").stat().st_size, rel=0.05)
    shutil.rmtree(bundle)


@pytest.mark.slow
@pytest.mark.parametrize("backend", DIALECTS)
def test_sizes_that_fit_no_fused_kernel_still_build(tmp_path, backend):
    model = tiny_model(hidden_size=40, intermediate_size=51, head_dim=10, attention_bias=True, mlp_bias=True)
    bundle = make_bundle(
        tmp_path / "out", save_checkpoint(tmp_path / "in", model), None, "int4", backend=backend, context=9
    )
    assert {outcome.built for outcome in build_engines(bundle, [89])} == {True}


@pytest.mark.slow
def test_the_command_records_each_engine_and_skips_what_is_up_to_date(unbuilt, rtx):
    manifest = (unbuilt / "manifest.json").read_bytes()
    result = invoke("build", unbuilt, "--sm", "8.6, sm_80")
    assert result.stdout == "" and result.stderr.count("engine is built") == 2 and "100%" in result.stderr
    records = [json.loads(path.read_text()) for path in sorted((unbuilt / "engines").glob("*.json"))]
    assert [record["role"] for record in records] == ["draft", "target"]
    for record in records:
        assert record["target"] == {"library": "tensorrt-rtx", "version": rtx.__version__, "sm": [80, 86], "gpu": None}
        assert record["file"]["size"] == (unbuilt / "engines" / record["engine"]).stat().st_size
    assert (unbuilt / "manifest.json").read_bytes() == manifest

    report = inspect_bundle(unbuilt)
    plan = report.models["target"].memory
    assert records[1]["memory"] == {"weights": plan.weights, "activations": plan.activations}
    assert (
        f"Engine for the draft: tensorrt-rtx {rtx.__version__} for sm 80,86, read-only form"
        in invoke("inspect", unbuilt).stdout
    )

    files = engine_files(unbuilt)
    assert invoke("build", unbuilt, "--sm", "86").stderr.count("up to date") == 2
    assert engine_files(unbuilt) == files
    assert invoke("build", unbuilt, "--sm", "80,86", "--force").stderr.count("engine is built") == 2
    assert len(engine_files(unbuilt)) == 4 and engine_files(unbuilt) != files


@pytest.mark.slow
def test_without_sm_or_a_gpu_it_builds_for_ampere_and_later(checkpoints, tmp_path):
    bundle = make_bundle(tmp_path / "out", checkpoints[0], None, "int8", backend="tensorrt")
    built = [(outcome.record.form, outcome.record.target.sm) for outcome in build_engines(bundle)]
    assert built == [("read-only", (80, 86, 89, 120, 121)), ("in-place", (89, 120, 121))]
    assert build_engines(bundle, [75])[0].built and len(inspect_bundle(bundle).engines) == 3


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["missing", "truncated", "damaged", "record", "graph"])
def test_only_a_bad_engine_is_built_again(built, fault):
    engine, record = (next((built / "engines").glob(f"draft.*.{kind}")) for kind in ("engine", "json"))
    data = engine.read_bytes()
    if fault == "record":
        record.write_text("{")
    elif fault == "graph":
        record.write_text(json.dumps(json.loads(record.read_text()) | {"source": "0" * 64}))
    else:
        engine.unlink()
        if fault != "missing":
            engine.write_bytes(data[:-1] if fault == "truncated" else data[::-1])
    named = record.name if fault in ("record", "graph") else f"{engine.name} is {fault}"
    assert re.search(f"{re.escape(named)}.*foredraft build '", invoke("inspect", built, status=1).stderr)
    assert [outcome.built for outcome in build_engines(built, [86])] == [False, True]
    assert len(inspect_bundle(built).engines) == 2 and len(engine_files(built)) == 4


@pytest.mark.slow
@pytest.mark.parametrize("writes", [0, 1], ids=["the engine", "its record"])
def test_a_full_disk_leaves_the_earlier_engines_whole(built, monkeypatch, writes):
    before = [outcome.record for outcome in build_engines(built, [86])]
    allowed = iter(range(writes))

    def fsync(descriptor):
        if next(allowed, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(ForedraftError, match=r"Cannot write to .*engines: No space left.*disk space"):
        build_engines(built, [86], force=True)
    assert inspect_bundle(built).engines == before[::-1] and not list(built.glob("engines/*.partial"))


@pytest.mark.slow
def test_progress_rises_and_ctrl_c_stops_the_builder(unbuilt, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    shares = []

    @contextmanager
    def progress(stage):
        def report(share):
            shares.append(share)
            if stage.startswith("Draft") and interrupts:
                os.kill(os.getpid(), interrupts.pop())

        yield report

    interrupts = [signal.SIGINT]
    with pytest.raises(KeyboardInterrupt):
        build_engines(unbuilt, [86], progress=progress)
    whole = shares[: shares.index(1.0) + 1]
    assert whole == sorted(whole) and len(set(whole)) > 3 and len(shares) < 2 * len(whole) - 1
    assert [engine.role for engine in inspect_bundle(unbuilt).engines] == ["target"]
    (unbuilt / "engines" / "draft.killed.engine.0123abcd.partial").touch()
    assert [outcome.built for outcome in build_engines(unbuilt, [86])] == [False, True]
    assert len(engine_files(unbuilt)) == 4


@pytest.mark.slow
def test_export_with_force_replaces_engines_and_nothing_else_in_their_folder(built, checkpoints):
    (built / "engines" / "notes.txt").touch()
    with pytest.raises(ForedraftError, match="not part of a bundle, such as engines"):
        make_bundle(built, checkpoints[0], force=True)
    (built / "engines" / "notes.txt").unlink()
    assert not (make_bundle(built, checkpoints[0], force=True) / "engines").exists()


def test_refusals(unbuilt, bundles, monkeypatch):
    assert "such as 86,89" in invoke("build", unbuilt, "--sm", "ampere", status=2).stderr
    assert re.search(r"sm 87: `--sm` takes 75, .*Jetson", invoke("build", unbuilt, "--sm", "86,87", status=1).stderr)
    assert "exported for cpu, which needs no engines" in invoke("build", bundles["int8"], status=1).stderr
    assert "does not exist" in invoke("build", unbuilt / "nowhere", status=1).stderr
    (unbuilt / "engines").touch()
    assert "Cannot write to" in invoke("build", unbuilt, "--sm", "86", status=1).stderr
    (unbuilt / "engines").unlink()
    weights = unbuilt / "target.weights"
    weights.write_bytes(weights.read_bytes()[::-1])
    assert "target.weights is damaged" in invoke("build", unbuilt, "--sm", "86", status=1).stderr
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    assert 'pip install ".[tensorrt-rtx]"' in invoke("build", unbuilt, status=1).stderr


def test_what_the_builder_refuses_is_reported_in_its_words(gpu_bundles, tmp_path):
    bundle = shutil.copytree(gpu_bundles("tensorrt", "bf16"), tmp_path / "out")
    with pytest.raises(ForedraftError, match=r"cannot compile target.read-only.onnx: .+bf16 and int4 need sm 80"):
        build_engines(bundle, [75])
    assert inspect_bundle(bundle).engines == []


@pytest.mark.slow
def test_building_needs_only_tensorrt_and_the_base_install(unbuilt):
    absent = ["cuda", "filelock", "ml_dtypes", "onnx", "onnxruntime", "safetensors", "tensorrt", "torch"]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); from foredraft.cli import main; main()"
    subprocess.run([sys.executable, "-c", script, "build", unbuilt, "--sm", "86"], check=True)
    assert len(inspect_bundle(unbuilt).engines) == 2


UNDER_1_6 = """
import logging, sys
from logging.handlers import BufferingHandler
from pathlib import Path
from builder_log import cache_copies, kernels_by_profile
from foredraft.engines.trt.build import build_engines

log, handler = logging.getLogger("foredraft.tensorrt"), BufferingHandler(1e9)
log.setLevel(logging.DEBUG)
log.addHandler(handler)
for form, sm in (("read-only", 86), ("in-place", 89)):
    handler.buffer.clear()
    (outcome,) = build_engines(Path(sys.argv[1]), [sm], form=form)
    profiles = kernels_by_profile(record.getMessage() for record in handler.buffer)
    print(outcome.record.target.version[:3], form, [len(cache_copies(kernels)) for kernels in profiles])
"""


@pytest.mark.install
def test_tensorrt_rtx_1_6_builds_both_forms_with_no_copy_of_a_cache(checkpoints, tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", tmp_path / "packages"]
    subprocess.run([*pip, "tensorrt-rtx==1.6.*"], check=True, capture_output=True)
    bundle = make_bundle(tmp_path / "out", checkpoints[0], None, "fp16", backend="tensorrt")
    environment = os.environ | {"PYTHONPATH": f"{tmp_path / 'packages'}{os.pathsep}{CHECKOUT / 'tests' / 'support'}"}
    printed = subprocess.check_output([sys.executable, "-c", UNDER_1_6, bundle], env=environment, text=True)
    assert printed.splitlines() == ["1.6 read-only [0, 0, 0]", "1.6 in-place [0, 0, 0]"]
    shutil.rmtree(tmp_path / "packages")
