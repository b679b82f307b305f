"""onnxruntime's GPU providers: what stays on the device, what CUDA has kernels for, and what happens without a GPU."""

import json
import mmap
import os
import platform
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import onnxruntime
import pytest

from families import EACH_KIND, NEWER_KINDS, tiny_family
from foredraft import ForedraftError, Generator
from foredraft.engines.backend import Execution
from foredraft.engines.bundle import auxiliary_io, cuda_nodes
from foredraft.engines.bundle.geometry import TOP_K
from foredraft.engines.bundle.manifest import PAGED
from foredraft.engines.bundle.reader import open_bundle
from foredraft.engines.ort import providers as ort_providers
from foredraft.exporter.families import FAMILIES
from foredraft.exporter.graph.writer import onnx_type
from foredraft.exporter.settings import EXPORT_BACKENDS
from foredraft.runtime.diagnostics.bundle_report import inspect_bundle
from heads import KINDS, assistant
from placeholder_libraries import write_placeholders
from stand_in_cuda_provider import StandInCudaProvider, host_copies
from support import CHECKOUT, backends_of, make_bundle, reference_tokens, save_checkpoint, tiny_model

REGISTRY = """
import json
from onnxruntime.capi import _pybind_state as state

kernels = [k for k in state.get_all_opkernel_def() if k.provider == "CUDAExecutionProvider"]
schemas = [s for s in state.get_all_operator_schema() if s.domain == "com.microsoft"]
print(json.dumps([
    [(k.domain, k.op_name, k.version_range, k.type_constraints) for k in kernels],
    {s.name: ([i.typeStr for i in s.inputs], [o.typeStr for o in s.outputs], list(s.attributes)) for s in schemas},
]))
"""


@pytest.fixture
def placed(monkeypatch):
    """The name and the object of each session that is opened on a GPU."""
    sessions, session = {}, onnxruntime.InferenceSession

    def recording_session(path, options, **keywords):
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        opened = session(path, options, **keywords)
        if opened.get_providers() != ["CPUExecutionProvider"]:  # as export's check is
            sessions[Path(path).name] = opened
        return opened

    monkeypatch.setattr(onnxruntime, "InferenceSession", recording_session)
    return sessions


def assert_all_on_webgpu(generator, sessions):
    """It captures only a graph that copies nothing to or from the host. The small graphs count their slots there."""
    assert {backend.last_pass() for backend in backends_of(generator)} == {Execution(captured=True)}
    for name, session in sessions.items():
        parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name.startswith("CPU")]
        on_host = {node.op_type for part in parts for node in part.get_nodes()}
        assert on_host <= ({"Unsqueeze", "Cast"} if "mover" in name else set()), name


@pytest.mark.parametrize("precision", EXPORT_BACKENDS["webgpu"])
def test_on_webgpu_everything_is_computed_on_the_device_and_only_summaries_come_back(
    software_webgpu, gpu_bundles, monkeypatch, placed, precision
):
    downloads, copy = [], onnxruntime.copy_tensors

    def recording_copy(sources, places):
        downloads.extend(value.shape()[1] for value in sources if value.device_name() != "cpu")
        copy(sources, places)

    monkeypatch.setattr(onnxruntime, "copy_tensors", recording_copy)
    with Generator(gpu_bundles("webgpu", precision)) as generator:
        assert generator.generate([5, 6, 7], max_tokens=8, draft_tokens=2).stats.target_steps
        assert set(downloads) == {2 * TOP_K + 2}
        assert_all_on_webgpu(generator, placed)
    assert {"target.webgpu.onnx", "draft.webgpu.onnx", "target.mover.onnx"} <= placed.keys()


@pytest.mark.matrix(quick=EACH_KIND)
@pytest.mark.parametrize("family", FAMILIES)
def test_on_webgpu_every_family_stays_on_the_device(software_webgpu, family_bundles, placed, family):
    with Generator(family_bundles(family, "webgpu", "int4")) as generator:
        generator.generate([5], max_tokens=1)
        assert_all_on_webgpu(generator, placed)


@pytest.mark.parametrize("kind", KINDS)
def test_on_webgpu_a_head_reads_the_targets_states_on_the_device(software_webgpu, head_bundles, placed, kind):
    with Generator(head_bundles(kind, "webgpu", "int4")[0]) as generator:
        assert generator.generate([5, 6, 7], max_tokens=6, speculate="head").stats.drafted
        assert_all_on_webgpu(generator, placed)


@pytest.mark.slow
def test_webgpu_generators_may_run_on_several_threads_at_once(software_webgpu, gpu_bundles, model):
    def answer(token):
        with Generator(bundle) as generator:
            return generator.generate([token], max_tokens=20, draft_tokens=3, logprobs=0).token_ids

    bundle = gpu_bundles("webgpu", "fp32")
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(answer, range(5, 11))) == [reference_tokens(model, [t], 20) for t in range(5, 11)]


def tensor_types(model):
    """onnx can't see through onnxruntime's own operators. Those in use give results of one input's type."""

    def like_result(node):
        return node.input[2 if node.op_type == "GatherBlockQuantized" else 0]  # its scales

    while True:
        graph = onnx.shape_inference.infer_shapes(model).graph
        values = (*graph.input, *graph.output, *graph.value_info)
        numbers = {value.name: value.type.tensor_type.elem_type for value in values}
        numbers |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        unknown = [
            (name, numbers[like_result(node)])
            for node in graph.node
            for name in filter(None, node.output)
            if node.domain and numbers.get(like_result(node)) and not numbers.get(name)
        ]
        if not unknown:
            return {name: f"tensor({onnx.TensorProto.DataType.Name(n).lower()})" for name, n in numbers.items()}
        for name, number in unknown:
            model.graph.value_info.append(onnx.helper.make_tensor_value_info(name, number, None))


def with_our_types(model, working_type):
    for node in model.graph.node:
        types = getattr(cuda_nodes, node.op_type).OUTPUTS.values() if node.domain == "foredraft" else ()
        for name, dtype in zip(node.output, types, strict=False):
            if name and name not in {output.name for output in model.graph.output}:
                number = onnx_type(working_type if dtype == cuda_nodes.WORKING_TYPE else dtype)
                model.graph.value_info.append(onnx.helper.make_tensor_value_info(name, number, None))
    return model


def without_cuda_kernel(path, kernels, schemas):
    graph = open_bundle(path.parent).manifest.graphs[path.name.partition(".")[0]]
    model = with_our_types(onnx.load(path), graph.geometry.cache_type)
    types, opsets = tensor_types(model), {opset.domain: opset.version for opset in model.opset_import}
    lacking = set()
    for node in model.graph.node:
        if node.domain == "foredraft":
            continue
        if node.domain:
            version, (*formal, attributes) = opsets[node.domain], schemas[node.op_type]
            assert {attribute.name for attribute in node.attribute} <= set(attributes)
            assert len(node.input) <= len(formal[0]) and len(node.output) <= len(formal[1])
        else:
            schema = onnx.defs.get_schema(node.op_type, opsets[""])
            version = schema.since_version
            formal = [[each.type_str for each in side] for side in (schema.inputs, schema.outputs)]
        used = [
            (constraints[min(index, len(constraints) - 1)], name)
            for constraints, names in zip(formal, (node.input, node.output), strict=True)
            for index, name in enumerate(names)
            if name
        ]
        if not any(
            (domain, name) == (node.domain, node.op_type)
            and first <= version <= last
            and all(types[tensor] in allowed.get(constraint, [types[tensor]]) for constraint, tensor in used)
            for domain, name, (first, last), allowed in kernels
        ):
            lacking.add((node.op_type, types[node.input[0]]))
    return lacking


def run_by_cuda(bundle):
    """Its files: each model's graphs, mover and picker."""
    others = auxiliary_io.PICKER, PAGED
    return [
        bundle / name
        for graph in open_bundle(bundle).manifest.graphs.values()
        for name in (graph.auxiliaries.get("cuda", graph.graph), graph.mover, *map(graph.auxiliaries.get, others))
        if name
    ]


@pytest.fixture(scope="module")
def cuda_environment(tmp_path_factory):
    """A fresh environment with the `cuda` extra, less NVIDIA's gigabyte of libraries. It reads Foredraft in place."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("needs onnxruntime-gpu for x86-64 Linux")
    folder = tmp_path_factory.mktemp("cuda") / "environment"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python", "install", "--quiet", "--no-compile"]
    (extra,) = [line for line in (CHECKOUT / "pyproject.toml").read_text().splitlines() if line.startswith("cuda = ")]
    packages = json.loads(extra.removeprefix("cuda = ").replace("[cuda,cudnn]", ""))
    subprocess.run([*pip, "--editable", CHECKOUT, *packages], check=True, capture_output=True)
    return folder


@pytest.mark.install
def test_cuda_has_a_kernel_for_every_operator_and_type(
    cuda_environment, gpu_bundles, family_bundles, head_bundles, tmp_path
):
    """From the registry of onnxruntime-gpu's own binary."""
    providers = [
        path for name in ("cuda", "tensorrt") for path in cuda_environment.glob(f"lib/**/*providers_{name}.so")
    ]
    environment = {"LD_LIBRARY_PATH": str(write_placeholders(tmp_path / "libraries", providers))}
    listing = subprocess.check_output([cuda_environment / "bin" / "python", "-c", REGISTRY], env=environment)
    kernels, schemas = json.loads(listing)

    odd = save_checkpoint(tmp_path / "odd", tiny_model(hidden_size=40, intermediate_size=51, mlp_bias=True))
    bundles = [gpu_bundles("cuda", precision) for precision in EXPORT_BACKENDS["cuda"]]
    bundles += [make_bundle(tmp_path / p, odd, odd, p, backend="cuda", draft_vocabulary=200) for p in ("int4", "bf16")]
    bundles += [
        family_bundles(f, "cuda", p) for f in FAMILIES for p in ("bf16", "fp32")
    ]  # which have the fewest kernels
    bundles += [family_bundles(family, "cuda", p) for family in NEWER_KINDS for p in ("fp16", "int4")]
    bundles += [
        head_bundles(kind, "cuda", p)[0]
        for kind in [*KINDS, "dflash, second", "dspark, gated"]
        for p in ("fp32", "bf16", "int4")
    ]
    assistant(tmp_path / "head", gemma := tiny_family("gemma4_text"))
    gemma = save_checkpoint(tmp_path / "gemma", gemma)
    bundles += [
        make_bundle(tmp_path / f"{p} gemma", gemma, tmp_path / "head", p, backend="cuda") for p in ("fp16", "bf16")
    ]
    graphs = [path for bundle in bundles for path in run_by_cuda(bundle)]
    assert {path.name for path in graphs} >= {"target.cuda.onnx", "target.onnx", "draft.paged.onnx", "draft.mover.onnx"}
    assert set().union(*(without_cuda_kernel(path, kernels, schemas) for path in graphs)) == set()
    assert [path for path in graphs if host_copies(onnx.load(path, load_external_data=False).graph)] == []

    no_bf16 = [
        (*kernel[:3], {c: [t for t in types if "bfloat" not in t] for c, types in kernel[3].items()})
        for kernel in kernels
    ]
    lacking = without_cuda_kernel(gpu_bundles("cuda", "bf16") / "target.cuda.onnx", no_bf16, schemas)
    assert {name for name, _ in lacking} >= {"MatMul", "GroupQueryAttention", "SwiGLU"}


@pytest.mark.install
def test_onnxruntime_gpu_knows_every_key_that_it_is_given(cuda_environment, gpu_bundles, monkeypatch):
    """It ignores a session key that it doesn't know, so each must be a string in its binaries."""
    keys = {ort_providers.GRAPH_ID_KEY, "disable_synchronize_execution_providers"}
    add = onnxruntime.SessionOptions.add_session_config_entry
    monkeypatch.setattr(
        onnxruntime.SessionOptions, "add_session_config_entry", lambda *given: (keys.add(given[1]), add(*given))
    )
    world = StandInCudaProvider(monkeypatch)
    for kernels in ("", "off"):
        monkeypatch.setenv("FOREDRAFT_KERNELS", kernels)
        Generator(gpu_bundles("cuda", "int4")).close()
    keys.update(*(session.settings for session in world.sessions))
    assert keys >= {
        "ep.cuda.fpa_intb_gemm",
        "ep.cuda.gemm_tactic_cache_dir",
        "enable_cuda_graph",
        "user_compute_stream",
    }

    unknown = keys | {"ep.cuda.fpa_intb"}  # which shows that a part of a key doesn't count
    for pattern in ("*providers_cuda.so", "*pybind11_state*.so"):
        path = next(cuda_environment.glob(f"lib/**/{pattern}"))
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as binary:
            unknown = {key for key in unknown if binary.find(key.encode() + b"\0") < 0}
    assert unknown == {"ep.cuda.fpa_intb"}


def test_onnxruntimes_own_switch_can_turn_tensor_cores_off(stand_in_cuda, gpu_bundles, monkeypatch):
    world = stand_in_cuda
    Generator(gpu_bundles("cuda", "int4")).close()
    assert world.session("target.cuda.onnx").options.get_session_config_entry("ep.cuda.fpa_intb_gemm") == "1"
    monkeypatch.setenv("ORT_FPA_INTB_GEMM", "0")
    Generator(gpu_bundles("cuda", "int4")).close()
    with pytest.raises(RuntimeError, match="fpa_intb_gemm"):
        world.session("target.cuda.onnx").options.get_session_config_entry("ep.cuda.fpa_intb_gemm")


@pytest.mark.install
def test_with_the_cuda_extra_and_no_gpu_asking_for_cuda_is_an_error(cuda_environment, gpu_bundles, model):
    bundle, environment = gpu_bundles("cuda", "fp32"), os.environ | {"CUDA_VISIBLE_DEVICES": ""}

    def run(*command):
        program = cuda_environment / "bin" / command[0]
        return subprocess.run([program, *command[1:]], env=environment, capture_output=True, text=True)

    refused = run("foredraft", "run", bundle, "Hello")
    assert (refused.returncode, refused.stdout) == (1, "")
    assert re.fullmatch(r"Error: .*(no NVIDIA driver|no GPU).*nvidia-smi.*`--backend cpu`\.\n", refused.stderr)

    # Past that check, onnxruntime would hand back a session on the CPU.
    script = "import sys, foredraft.engines.ort.providers as p; p.open_session(sys.argv[1], 'cuda', None)"
    failed = run("python", "-c", script, bundle / "target.onnx")
    assert re.search(r"ForedraftError: onnxruntime cannot load .* on cuda: .*cuDNN", failed.stderr)

    on_cpu = run("foredraft", "run", bundle, "a", "--raw", "--json", "--max-tokens", "6", "--backend", "cpu")
    assert json.loads(on_cpu.stdout)["token_ids"] == reference_tokens(model, [0, 67], 6)


@pytest.mark.parametrize(
    ("backend", "absent", "message"),
    [
        ("cuda", ["onnxruntime"], r'needs onnxruntime-gpu .*pip install "\.\[cuda\]"'),
        ("cuda", [], r'needs onnxruntime-gpu.*pip uninstall onnxruntime .*pip install "\.\[cuda\]"'),
        ("webgpu", ["onnxruntime_ep_webgpu"], r'needs onnxruntime-ep-webgpu .*pip install "\.\[webgpu\]"'),
        ("tensorrt", ["tensorrt", "tensorrt_rtx"], r'TensorRT is not installed.*pip install "\.\[tensorrt-rtx\]"'),
        ("tensorrt-legacy", ["tensorrt", "cuda.bindings"], r'cuda-bindings .*pip install "\.\[tensorrt-rtx\]"'),
    ],
)
def test_a_missing_gpu_backend_names_what_to_install(rtx, gpu_bundles, bundles, monkeypatch, backend, absent, message):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    bundle = gpu_bundles(backend, "fp16")
    for module in absent:
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ForedraftError, match=message) as error:
        Generator(bundle)
    assert inspect_bundle(bundle).backends[backend].reason == str(error.value)
    with pytest.raises(ForedraftError, match=f"{message}.*exported for cpu.*`--backend {backend}`"):
        Generator(bundles["int8"], backend)


def test_a_graph_for_another_backend_is_refused(software_webgpu, gpu_bundles):
    with pytest.raises(ForedraftError, match=r"^The bundle was exported for tensorrt\..*`--backend webgpu`"):
        Generator(gpu_bundles("tensorrt", "fp16"), "webgpu")


@pytest.mark.parametrize("unset", [["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"], []], ids=["no device", "no adapter"])
def test_webgpu_without_a_gpu_is_an_error(software_webgpu, gpu_bundles, unset):
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    command = [sys.executable, "-m", "foredraft", "run", gpu_bundles("webgpu", "fp32"), "Hello"]
    done = subprocess.run(command, env=environment | {"VK_DRIVER_FILES": "none"}, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "") and "Traceback" not in done.stderr
    assert re.search(r"Error: .*webgpu.*libvulkan1.*--backend cpu", done.stderr)
