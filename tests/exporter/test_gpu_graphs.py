"""The graphs for GPUs, as the files that TensorRT compiles and CUDA loads, run on onnxruntime's CPU provider."""

from contextlib import closing

import numpy as np
import onnx
import onnxruntime
import pytest

from families import EACH_KIND, family_cases, from_config, tiny_config
from foredraft import ForedraftError, Generator
from foredraft.engines.bundle import graph_io
from foredraft.engines.bundle.reader import open_bundle
from foredraft.engines.registry import GPU_PRECISIONS
from support import (
    FP16,
    VOCABULARY,
    check_tree_passes,
    make_bundle,
    open_target,
    reference_logits,
    rounded,
    save_checkpoint,
    tiny_model,
)

DIALECTS = ["tensorrt", "tensorrt-legacy", "cuda"]
IDS = np.random.default_rng(0).integers(VOCABULARY, size=150).tolist()


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8", "int4"])
@pytest.mark.parametrize("backend", DIALECTS)
def test_prefill_a_tree_a_commit_and_another_tree_match_transformers(gpu_bundles, model, backend, precision):
    bound = 1e-3 if precision == "fp32" else FP16
    reference, random = rounded(model, backend, precision), np.random.default_rng(3)
    with closing(open_target(gpu_bundles(backend, precision))) as target:
        assert check_tree_passes(target, reference, random, nodes=11, rounds=3, tie=bound, prompt=58) < bound


@pytest.mark.matrix(quick="tensorrt-legacy")
@pytest.mark.parametrize(
    "config",
    [
        {"num_key_value_heads": 4, "tie_word_embeddings": True},
        {"num_key_value_heads": 1, "head_dim": 20, "attention_bias": True},
        {"hidden_size": 40, "intermediate_size": 51, "mlp_bias": True, "rms_norm_eps": 1e-2},
        {"rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}},
    ],
    ids=str,
)
@pytest.mark.parametrize("backend", DIALECTS)
def test_variants_of_the_family(tmp_path, backend, config):
    model = tiny_model(**config)
    checkpoint = save_checkpoint(tmp_path / "checkpoint", model)
    for precision, bound in (("fp32", 1e-3), ("int4", FP16)):
        with Generator(
            make_bundle(tmp_path / precision, checkpoint, None, precision, backend=backend), "cpu"
        ) as opened:
            expected = reference_logits(rounded(model, backend, precision), IDS)
            np.testing.assert_allclose(opened.logits(IDS), expected, atol=bound, rtol=0)


@pytest.mark.parametrize("precision", GPU_PRECISIONS)
@pytest.mark.parametrize(("backend", "opset"), [("tensorrt", 24), ("tensorrt-legacy", 21), ("cuda", 23)])
def test_graphs_are_valid_and_tensorrts_are_standard(gpu_bundles, backend, opset, precision):
    bundle = gpu_bundles(backend, precision)
    for path in bundle.glob("*.onnx"):
        onnx.checker.check_model(str(path), full_check=True)
        model = onnx.load(path, load_external_data=False)
        if backend == "cuda":  # whose small graphs need less, and whose float32 attention needs more
            assert model.opset_import[0].version in (21, opset, 24)
        else:
            assert model.opset_import[0].version == opset
        domains = {""} if backend != "cuda" else {"", "com.microsoft", *["foredraft"] * (".paged." in path.name)}
        assert {node.domain for node in model.graph.node} <= domains


def test_cuda_and_webgpu_get_the_same_files(gpu_bundles):
    cuda, webgpu = (open_bundle(gpu_bundles(backend, "int4")).manifest for backend in ("cuda", "webgpu"))
    assert cuda.files == webgpu.files and "target.mover.onnx" in cuda.files


def graphs_of(bundle):
    """The target's, by the provider that runs it."""
    target = open_bundle(bundle).manifest.target
    files = {provider: target.auxiliaries.get(provider, target.graph) for provider in ("cpu", "cuda", "webgpu")}
    return {provider: onnx.load(bundle / file, load_external_data=False).graph for provider, file in files.items()}


@pytest.mark.parametrize(
    ("precision", "head_size", "on_cuda"),
    [("fp32", 128, 21), ("fp16", 128, 8), ("bf16", 128, 12), ("int8", 128, 8), ("int4", 128, 10), ("int4", 24, 24)],
)
def test_a_layer_of_qwen3_has_few_nodes(tmp_path, precision, head_size, on_cuda):
    def count(layers):
        model = from_config(tiny_config("qwen3", num_hidden_layers=layers, head_dim=head_size, intermediate_size=192))
        checkpoint = save_checkpoint(tmp_path / f"checkpoint{layers}", model)
        graphs = graphs_of(make_bundle(tmp_path / f"out{layers}", checkpoint, None, precision, backend="cuda"))
        return np.array([len(graphs[provider].node) for provider in ("cuda", "cpu")])

    fused, portable = count(3) - count(2)
    assert fused == on_cuda and portable <= 26


@pytest.mark.matrix(quick=EACH_KIND)
@pytest.mark.parametrize(("family", "precision"), family_cases(["fp16"], ["fp32"]))
def test_onnxruntimes_graphs_only_append_to_the_cache_and_attend_to_it(family_bundles, family, precision):
    for graph in graphs_of(family_bundles(family, "cuda", precision)).values():
        readers = {
            (name.partition(".")[0], node.op_type)
            for node in graph.node
            for name in node.input
            if name.endswith((".key", ".value"))
        }
        assert readers in (
            {("past", "GroupQueryAttention")},
            {("past", "TensorScatter"), ("present", "Attention")},
            {("past", "ScatterElements"), ("present", "MatMul")},
        )


@pytest.mark.parametrize("backend", DIALECTS)
def test_norms_are_computed_in_float32(request, tmp_path, backend):
    model = tiny_model()
    model.model.embed_tokens.weight.data *= 4096  # its squares are far beyond float16
    bundle = make_bundle(
        tmp_path / "out", save_checkpoint(tmp_path / "checkpoint", model), None, "fp16", backend=backend
    )
    if backend != "cuda":  # whose fused kernels take float16, and accumulate in float32
        graph = onnx.shape_inference.infer_shapes(onnx.load(bundle / "target.onnx")).graph
        types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
        norms = [node for node in graph.node if node.op_type in ("RMSNormalization", "ReduceMean")]
        assert [types[node.input[0]] for node in norms] == [onnx.TensorProto.FLOAT] * 5
    with Generator(bundle, "cpu") as generator:
        np.testing.assert_allclose(generator.logits(IDS), reference_logits(model, IDS), atol=FP16, rtol=0)
    if backend == "cuda":
        request.getfixturevalue("software_webgpu")
        with Generator(bundle, "webgpu") as generator:
            np.testing.assert_allclose(generator.logits(IDS), reference_logits(model, IDS), atol=FP16, rtol=0)


@pytest.mark.parametrize("backend", DIALECTS)
def test_the_batch_axis_gives_each_request_its_own_cache_row(gpu_bundles, model, backend):
    bundle = gpu_bundles(backend, "fp32")
    geometry = open_bundle(bundle).manifest.target.geometry
    session = onnxruntime.InferenceSession(str(bundle / "target.onnx"))
    cache = np.zeros((2 * geometry.layers, 2, geometry.kv_heads, geometry.capacity, geometry.head_size), np.float32)
    sequences = [[5, 6, 7, 8], [9, 10, 11]]
    for starts in ([0, 0], [2, 1]):  # two rows each, and the second request falls a token behind
        positions = np.array(starts)[:, None] + [0, 1]
        feed = {
            graph_io.TOKENS: np.array([np.take(*pair) for pair in zip(sequences, positions, strict=True)]),
            graph_io.POSITIONS: positions,
            graph_io.MASK: np.where(np.arange(64) <= positions[:, None, :, None], 0, graph_io.HIDDEN).astype("f"),
            graph_io.WRITE_INDEX: np.array(starts),
            graph_io.LOGIT_ROWS: np.array([1, 3]),
        }
        if geometry.tree_mask:
            del feed[graph_io.MASK]
            feed[graph_io.TREE_MASK] = np.array([[[[0, graph_io.HIDDEN], [0, 0]]]] * 2, np.float32)
        whole = {graph_io.BATCH: 2, graph_io.SPAN: geometry.capacity}
        feed |= {t.name: cache[i].reshape(t.sized(whole)) for i, t in enumerate(graph_io.pasts(geometry))}
        logits, _, _, _, _, *rest = session.run(None, feed)
        if geometry.read_only_cache:
            for request, start in enumerate(starts):
                cache[:, request, :, start : start + 2] = rest[0][:, request]
        else:
            cache = np.array(rest[: len(cache)])
    np.testing.assert_allclose(logits, [reference_logits(model, s)[-1] for s in sequences], atol=1e-3, rtol=0)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_drafts_weight_beyond_float16_is_refused(checkpoints, tmp_path, precision):
    model = tiny_model()
    model.model.layers[1].mlp.up_proj.weight.data[3, 3] = 1e9
    draft = save_checkpoint(tmp_path / "checkpoint", model)
    with pytest.raises(ForedraftError, match=r"layer\.1 is too large for float16.*--draft-precision bf16"):
        make_bundle(tmp_path / "out", checkpoints[0], draft, precision, backend="tensorrt")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("backend", "precision"), [("cpu", "fp16"), ("cpu", "bf16"), ("webgpu", "bf16")])
def test_a_precision_that_the_backend_lacks_is_refused(checkpoints, tmp_path, backend, precision):
    for settings in ({"precision": precision}, {"draft_precision": precision}):
        with pytest.raises(ForedraftError, match=f"{backend} backend has no {precision} kernels.*int8.*tensorrt"):
            make_bundle(tmp_path / "out", *checkpoints, backend=backend, **settings)


def test_a_bf16_bundle_is_refused_on_the_cpu(gpu_bundles):
    with pytest.raises(ForedraftError, match=r"cpu backend has no bf16 kernels.*--precision"):
        Generator(gpu_bundles("tensorrt", "bf16"), backend="cpu")
