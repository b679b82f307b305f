"""What loading on `cuda` settles beforehand, and what its errors say. The provider is a stand-in."""

import re
import threading

import numpy as np
import onnx
import pytest

from families import tiny_family
from foredraft import ForedraftError, Generator
from foredraft.engines.bundle.reader import open_bundle
from foredraft.engines.ort import gpu_backend
from foredraft.exporter.quantization import gpu_matmul
from foredraft.runtime.diagnostics.bundle_report import inspect_bundle
from support import (
    BOUNDS,
    VOCABULARY,
    assert_right,
    make_bundle,
    reference_logits,
    rounded,
    run_chain,
    save_checkpoint,
    target_of,
    tiny_model,
    together,
)

IDS = np.random.default_rng(0).integers(VOCABULARY, size=1400).tolist()


@pytest.fixture
def cuda(stand_in_cuda):
    return stand_in_cuda


def graphs_captured(cuda):
    return sum(len(session.graphs) for session in cuda.sessions)


@pytest.mark.matrix(quick="None")
@pytest.mark.parametrize("family", [None, "qwen3_5_text", "gemma3_text"])
def test_a_first_answer_captures_nothing_on_any_thread(cuda, gpu_bundles, family_bundles, model, family):
    def answer(prompt):
        chunks = generator.stream(prompt, max_tokens=30, draft_tokens=3, logprobs=0)
        next(chunks)  # a short prompt's prefill may be captured, before the first token
        before = graphs_captured(cuda)
        list(chunks)
        captures.append(graphs_captured(cuda) - before)

    captures = []
    with Generator(family_bundles(family, "cuda") if family else gpu_bundles("cuda", "fp32")) as generator:
        answer(IDS[:240])
        thread = threading.Thread(target=answer, args=[IDS[250:590]])
        thread.start()
        thread.join()
        result = generator.generate(IDS[:250], max_tokens=12, draft_tokens=3, logprobs=0)
    assert captures == [0, 0]
    assert_right(tiny_family(family) if family else model, IDS[:250], result)


def test_a_shape_that_keeps_being_wanted_gets_a_graph_of_its_own(cuda, gpu_bundles, monkeypatch):
    monkeypatch.setattr(gpu_backend, "_WORTH_CAPTURING", 3)
    with Generator(gpu_bundles("cuda", "fp16")) as generator:
        cold = [run_chain(target_of(generator), 260, [5]).cold for _ in range(5)]
    spans = [shapes["mask"][3] for _, shapes in cuda.session("target.cuda.onnx").runs[-5:]]
    assert cold == [False, False, False, True, False] and spans == [512, 512, 512, 384, 384]


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("padded", [True, False], ids=["today's", "as released"])
def test_a_product_of_96_or_160_inputs_runs_in_a_prefill(cuda, tmp_path, monkeypatch, caplog, precision, padded):
    if not padded:
        monkeypatch.setattr(gpu_matmul, "CUDA_TILE", 32)
    model = tiny_model(hidden_size=96)
    bundle = make_bundle(tmp_path / "out", save_checkpoint(tmp_path / "in", model), None, precision, backend="cuda")
    with Generator(bundle) as generator:
        expected = reference_logits(rounded(model, "cuda", precision), IDS[:100])
        np.testing.assert_allclose(generator.logits(IDS[:100]), expected, atol=BOUNDS[precision], rtol=0)
    tensor_cores = cuda.session("target.cuda.onnx").options.get_session_config_entry("ep.cuda.fpa_intb_gemm")
    assert (tensor_cores, "without tensor cores" in caplog.text) == (("1", False) if padded else ("0", True))


@pytest.mark.parametrize("clients", [1, 3])
def test_all_memory_is_taken_at_load_and_is_within_the_plan(cuda, tmp_path, clients):
    checkpoint = save_checkpoint(tmp_path / "in", tiny_model(max_position_embeddings=1400))
    bundle = make_bundle(tmp_path / "out", checkpoint, checkpoint, "fp16", backend="cuda")
    with Generator(bundle, max_batch=clients) as generator:
        sessions = [cuda.session(f"{role}.cuda.onnx") for role in ("target", "draft")]
        regions = [list(session.regions) for session in sessions]
        cache_shape = [2, open_bundle(bundle).manifest.target.geometry.capacity, 16]
        caches = sum(buffer.shape()[1:] == cache_shape for buffer in cuda.buffers)
        calls = [(IDS[index:1390], {"max_tokens": 3, "draft_tokens": 2}) for index in range(clients)]
        assert [result.stats.new_tokens for result in together(generator, calls)] == [3] * clients
        assert [session.regions for session in sessions] == regions
        assert sum(buffer.shape()[1:] == cache_shape for buffer in cuda.buffers) == caches > 0
    plans = [model.memory.activations for model in inspect_bundle(bundle).models.values()]
    assert 1.2 * sum(regions[0]) <= clients * plans[0] and 1.2 * sum(regions[1]) <= plans[1]


def test_padded_lanes_that_do_not_fit_are_refused_with_the_batch_that_does(cuda, gpu_bundles):
    bundle = gpu_bundles("cuda", "fp16")
    report = inspect_bundle(bundle)
    cuda.driver.memory = report.memory_total + 2 * report.models["target"].memory.total
    with pytest.raises(ForedraftError, match=r"room for 3 in all, not 4\. Lower `max_batch`"):
        Generator(bundle, max_batch=4)
    assert cuda.sessions == []
    Generator(bundle, max_batch=3).close()


REMEDIES = {"GPU": r"no kernels for Stand-in GPU \(sm 86\)", "memory": "Free some memory", "libraries": "cuDNN 9"}


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        ("CUDA error cudaErrorNoKernelImageForDevice:no kernel image is available for execution on the device", "GPU"),
        ("CUBLAS failure 8: CUBLAS_STATUS_ARCH_MISMATCH", "GPU"),
        ("CUDA failure 2: out of memory ; GPU=0", "memory"),
        ("BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer of size 9", "memory"),
        ("libcudnn.so.9: cannot open shared object file: No such file or directory", "libraries"),
        ("Non-zero status code returned while running Gather node", None),
    ],
)
def test_an_error_names_the_remedy_for_its_own_cause_alone(cuda, gpu_bundles, said, cause):
    cuda.error = said
    with pytest.raises(ForedraftError, match=re.escape(said)) as error:
        Generator(gpu_bundles("cuda", "fp16"))
    remedy = str(error.value).partition(said)[2]
    assert [name for name, pattern in REMEDIES.items() if re.search(pattern, remedy)] == [cause] * bool(cause)


def test_no_exported_product_has_inputs_that_tensor_cores_refuse(gpu_bundles, head_bundles, family_bundles):
    bundles = [gpu_bundles("cuda", "int8"), head_bundles("eagle3", "cuda", "int4")[0]]
    for bundle in (*bundles, family_bundles("qwen3_5_moe_text", "cuda", "int4")):
        nodes = [
            node for path in bundle.glob("*.onnx") for node in onnx.load(path, load_external_data=False).graph.node
        ]
        inputs = {onnx.helper.get_node_attr_value(node, "K") for node in nodes if node.op_type == "MatMulNBits"}
        assert inputs and all(count % 64 == 0 for count in inputs)


def test_it_loads_for_a_user_that_has_no_home_folder(cuda, gpu_bundles, monkeypatch):
    def no_home():
        raise RuntimeError("Could not determine home directory.")

    monkeypatch.setattr("foredraft.engines.ort.providers.cache_folder", no_home)
    with Generator(gpu_bundles("cuda", "fp16")) as generator:
        assert generator.generate([5], max_tokens=3).stats.new_tokens == 3
