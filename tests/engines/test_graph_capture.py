"""Buckets and captured graphs: for real on WebGPU's software adapter, and for CUDA on a stand-in."""

import itertools
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import onnx
import onnxruntime
import pytest
from scipy.special import logsumexp

from families import EACH_KIND, from_config, tiny_config, tiny_family
from foredraft import ForedraftError, Generator
from foredraft.engines.backend import Execution, ForwardInput
from foredraft.engines.bundle import auxiliary_io, graph_io
from foredraft.engines.bundle.geometry import TOP_K
from foredraft.engines.bundle.reader import open_bundle
from foredraft.engines.ort.gpu_backend import OrtGpuBackend
from foredraft.engines.ort.gpu_runs import span_bucket
from foredraft.exporter.families import FAMILIES
from heads import KINDS, check_head
from stand_in_cuda_provider import host_copies
from support import (
    BOUNDS,
    FP16,
    VOCABULARY,
    backends_of,
    check_tree_passes,
    interrupted,
    make_bundle,
    path_to,
    reference_logits,
    reference_tokens,
    rounded,
    run_chain,
    save_checkpoint,
    tiny_model,
)

IDS = np.random.default_rng(0).integers(VOCABULARY, size=700).tolist()
CAPTURED = Execution(captured=True)


@pytest.fixture
def cuda(stand_in_cuda):
    return stand_in_cuda


@pytest.fixture(params=["cuda", "webgpu"])
def provider(request):
    request.getfixturevalue("cuda" if request.param == "cuda" else "software_webgpu")
    return request.param


@pytest.fixture
def opened():
    def open_backend(bundle, provider, sequences=1):
        graph = open_bundle(bundle).manifest.target
        return stack.enter_context(closing(OrtGpuBackend(bundle, graph, provider, sequences, batched=True)))

    with ExitStack() as stack:
        yield open_backend


@pytest.fixture(scope="module")
def long_bundle(tmp_path_factory):
    """With its model, whose context takes several buckets."""
    folder, model = tmp_path_factory.mktemp("long"), tiny_model(max_position_embeddings=704)
    return make_bundle(folder / "bundle", save_checkpoint(folder / "checkpoint", model), backend="cuda"), model


def warnings_in(caplog):
    return [r.getMessage() for r in caplog.records if (r.name, r.levelno) == ("foredraft", logging.WARNING)]


def test_a_bucket_holds_its_span_and_wastes_under_a_third():
    buckets = {span: span_bucket(span, 40_000) for span in range(256, 40_001, 64)}
    assert all(span <= bucket <= min(1.5 * span, 40_000) for span, bucket in buckets.items())
    assert len(set(buckets.values())) == 16 and span_bucket(64, 40_000) == 256


@pytest.mark.parametrize("precision", ["fp32", "fp16"])  # which CUDA attends to in different forms
def test_batches_of_trees_and_their_commits_match_transformers(provider, opened, gpu_bundles, model, precision):
    """Sequences join and rest at random, so a resting one must lose nothing."""
    backend, random = opened(gpu_bundles("cuda", precision), provider, 3), np.random.default_rng(1)
    committed = {0: IDS[:9], 1: IDS[10:250], 2: IDS[300:303]}
    for sequence in (1, 2):
        backend.open(sequence)
    backend.forward({sequence: ForwardInput.chain(0, tokens) for sequence, tokens in committed.items()})
    assert backend.last_pass() == Execution()  # too wide to gain from capture
    for sequences in ([0, 1, 2], [2, 0], [1], [2], [2, 0], [0, 1], [0, 1, 2]):
        passes = {}
        for sequence in sequences:
            count = int(random.integers(5, 9))
            parents = [int(random.integers(-1, node)) for node in range(count)]
            tokens = random.integers(VOCABULARY, size=count).tolist()
            passes[sequence] = ForwardInput(len(committed[sequence]), tokens, parents, 4)
        for sequence, scores in backend.forward(passes).items():
            start, tokens, parents, *_ = passes[sequence]
            for row, node in enumerate(range(len(tokens) - 4, len(tokens))):
                path = path_to(node, parents)
                expected = reference_logits(model, committed[sequence] + [tokens[n] for n in path])[-1]
                logits = scores.logits(row)
                assert np.abs(logits - expected).max() < BOUNDS[precision]
                assert scores.top_logits[row].tolist() == sorted(logits, reverse=True)[:TOP_K]
                assert logits[scores.top_ids[row]].tolist() == scores.top_logits[row].tolist()
                assert scores.logsumexp[row] == pytest.approx(logsumexp(logits), abs=1e-4)
            backend.commit(sequence, start, path)
            committed[sequence] += [tokens[n] for n in path]
        assert backend.last_pass() == CAPTURED


@pytest.mark.matrix(quick=EACH_KIND)
@pytest.mark.parametrize("family", FAMILIES)
def test_cudas_own_graph_matches_transformers(cuda, opened, family_bundles, family):
    bundle = family_bundles(family, "cuda", "fp16", ties=False)
    backend, bound = opened(bundle, "cuda"), BOUNDS["fp16"]
    model = tiny_family(family, ties=False)
    assert check_tree_passes(backend, model, np.random.default_rng(3), 11, 2, bound, prompt=58) < bound
    assert backend.last_pass() == CAPTURED
    assert cuda.sessions[0].path.name == open_bundle(bundle).manifest.target.auxiliaries.get("cuda", "target.onnx")


@pytest.mark.parametrize("precision", ["fp16", "int8", "int4"])
def test_qwen3s_head_norms_match_inside_and_outside_the_attention_node(cuda, tmp_path, precision):
    model = from_config(tiny_config("qwen3", head_dim=32))
    bundle = make_bundle(tmp_path / "out", save_checkpoint(tmp_path / "in", model), None, precision, backend="cuda")
    reference, random = rounded(model, "cuda", precision), np.random.default_rng(3)
    for backend in ("cuda", "cpu"):
        with Generator(bundle, backend) as generator:
            assert check_tree_passes(backends_of(generator)[0], reference, random, 11, 2, FP16, prompt=58) < FP16


@pytest.mark.matrix(quick="dflash")
@pytest.mark.parametrize("kind", KINDS)
def test_a_head_is_captured_on_cuda(cuda, head_bundles, kind):
    bundle, reference = head_bundles(kind, "cuda", "fp32")
    with Generator(bundle) as generator:
        assert check_head(generator, reference) < 1e-3
        generator.generate([5, 6, 7], max_tokens=4, speculate="head")
        assert [backend.last_pass() for backend in backends_of(generator)] == [CAPTURED] * 2


@pytest.mark.parametrize("kept", [range(100), range(0, VOCABULARY, 2)], ids=["one run", "scattered"])
def test_a_replay_returns_the_logits_of_a_trimmed_vocabulary(provider, checkpoints, tmp_path, monkeypatch, kept):
    monkeypatch.setattr("foredraft.exporter.native.likely_tokens", lambda *_: np.array(kept))
    bundle = make_bundle(tmp_path / "out", checkpoints[0], checkpoints[0], backend="cuda")
    with Generator(bundle, provider) as generator:
        target, draft = backends_of(generator)
        for start in range(3):
            expected, scores = (run_chain(backend, start, [IDS[start]]) for backend in (target, draft))
            np.testing.assert_allclose(scores.logits(0)[kept], expected.logits(0)[kept], atol=1e-4)
            assert np.delete(scores.logits(0), kept).max() < -1e3
            assert scores.top_ids[0, 0] == scores.logits(0).argmax()
        assert draft.last_pass() == CAPTURED


@pytest.mark.parametrize(("vocabulary", "likely"), [(4096, 3000), (70_001, 4096)])
def test_on_webgpu_the_top_of_a_large_vocabulary_is_found_by_chunks(software_webgpu, tmp_path, vocabulary, likely):
    model = tiny_model(vocab_size=vocabulary, num_hidden_layers=1, hidden_size=16)
    model.lm_head.weight.data[-900:] = model.lm_head.weight.data[:900]  # so that there are ties across chunks
    checkpoint = save_checkpoint(tmp_path / "in", model)
    bundle = make_bundle(tmp_path / "out", checkpoint, checkpoint, backend="webgpu", draft_vocabulary=likely)
    with Generator(bundle) as generator:
        for backend, start in itertools.product(backends_of(generator), (0, 2)):
            scores = backend.forward({0: ForwardInput.chain(start, IDS[start : start + 2], 2)})[0]
            for row in (0, 1):
                best = np.argsort(-scores.logits(row), kind="stable")[:TOP_K]
                assert scores.top_ids[row].tolist() == best.tolist()
                assert scores.top_logits[row].tolist() == scores.logits(row)[best].tolist()
            assert backend.last_pass() == CAPTURED


def test_a_shape_is_captured_once_for_the_main_thread_and_once_for_all_others(cuda, opened, gpu_bundles):
    backend, cold = opened(gpu_bundles("cuda", "fp16"), "cuda"), []
    for rows in (1, 3, 4, 1, 3, 100, 4):
        thread = threading.Thread(target=lambda rows=rows: cold.append(run_chain(backend, 0, IDS[:rows]).cold))
        thread.start()
        thread.join()
    assert cold == [True, True, False, False, False, True, False]
    session = cuda.session("target.cuda.onnx")
    assert [graph_id for graph_id, _ in session.runs] == [1, 2, 2, 1, 2, -1, 2] and len(session.graphs) == 2
    assert [run_chain(backend, 0, IDS[:4]).cold for _ in range(2)] == [True, False] and len(session.graphs) == 3


def test_accepted_rows_move_in_one_run_that_is_not_captured(cuda, opened, gpu_bundles):
    backend = opened(gpu_bundles("cuda", "fp16"), "cuda")
    backend.forward({0: ForwardInput(0, IDS[:6], [-1, 0, 0, 2, 2, 4], 6)})
    backend.commit(0, 0, [0, 1])
    backend.commit(0, 0, [0, 2, 4, 5])
    [(graph_id, shapes)] = cuda.session("target.mover.onnx").runs
    assert (graph_id, shapes[auxiliary_io.FROM_SLOTS]) == (-1, (1, 3))


def test_on_cuda_a_lone_sequence_runs_alone_and_over_its_own_length(cuda, opened, gpu_bundles):
    backend = opened(gpu_bundles("cuda", "fp16"), "cuda", 4)
    backend.forward({0: ForwardInput.chain(0, IDS[:256]), 1: ForwardInput.chain(0, IDS[:3])})
    backend.forward({1: ForwardInput.chain(3, [5])})
    masks = [shapes[graph_io.MASK] for _, shapes in cuda.session("target.cuda.onnx").runs]
    assert masks == [(2, 1, 256, 384), (1, 1, 1, 256)]


def test_on_cuda_a_replay_has_one_upload_and_one_download(cuda, opened, gpu_bundles, monkeypatch):
    backend, uploads, copy = opened(gpu_bundles("cuda", "fp16"), "cuda"), [], onnxruntime.OrtValue.update_inplace
    run_chain(backend, 0, IDS[:4])

    def recording_copy(place, source):
        uploads.append(cuda.holds(place.data_ptr()))
        copy(place, source)

    monkeypatch.setattr(onnxruntime.OrtValue, "update_inplace", recording_copy)
    run_chain(backend, 4, IDS[:4])
    assert uploads == [True, False]


def test_a_pass_downloads_its_summaries_once_and_only_the_rows_that_are_read(
    software_webgpu, opened, gpu_bundles, monkeypatch
):
    backend, downloads = opened(gpu_bundles("webgpu", "fp32"), "webgpu"), []
    copy, bind = onnxruntime.copy_tensors, onnxruntime.IOBinding.bind_ortvalue_output

    def recording_copy(sources, places):
        downloads.extend(value.shape() for value in places if value.device_name() == "cpu")
        copy(sources, places)

    def recording_bind(binding, name, value):
        downloads.extend([value.shape()] * (value.device_name() == "cpu"))
        bind(binding, name, value)

    monkeypatch.setattr(onnxruntime, "copy_tensors", recording_copy)
    monkeypatch.setattr(onnxruntime.IOBinding, "bind_ortvalue_output", recording_bind)
    scores = backend.forward({0: ForwardInput(0, IDS[:4], [-1, 0, 0, 2], 4)})[0]
    backend.commit(0, 0, [0, 2, 3])
    assert scores.logits(2).argmax() == scores.logits(2).argmax() == scores.top_ids[2, 0]
    assert downloads == [[4, 2 * TOP_K + 2], [1, VOCABULARY]]


def test_on_webgpu_the_cache_follows_the_sequences_length(software_webgpu, opened, long_bundle):
    bundle, model = long_bundle
    backend, expected, slots = opened(bundle, "webgpu"), reference_logits(model, IDS), []
    for start, end in ((0, 250), (250, 251), (251, 259), (251, 252), (252, 500), (500, 700), (100, 101), (101, 102)):
        np.testing.assert_allclose(run_chain(backend, start, IDS[start:end]).logits(0), expected[end - 1], atol=1e-3)
        slots.append(backend._batches[0].cache.buffers[0].shape()[2])
    assert slots == [256, 256, 384, 384, 512, 768, 256, 256]


def test_on_webgpu_an_interrupted_resize_loses_nothing(software_webgpu, opened, long_bundle):
    bundle, model = long_bundle
    backend, expected = opened(bundle, "webgpu"), reference_logits(model, IDS[:11])[-1]
    run_chain(backend, 0, IDS[:10])
    for nth in range(1, 100, 6):
        stopped = interrupted(lambda: run_chain(backend, 600, [5]), ("engines/ort/gpu_buffers.py",), nth)
        np.testing.assert_allclose(run_chain(backend, 10, IDS[10:11]).logits(0), expected, atol=1e-3)
        if not stopped:
            break
    assert nth > 30


@pytest.mark.parametrize(
    ("failing", "reason"), [("load", "cannot use the graph capture"), ("capture", "error during capture")]
)
def test_where_cuda_cannot_capture_it_says_so_once_and_goes_on(cuda, family_bundles, caplog, failing, reason):
    cuda.failing = failing
    with Generator(family_bundles("qwen3", "cuda")) as generator:
        assert generator.generate(IDS[:9], max_tokens=9).token_ids == reference_tokens(tiny_family("qwen3"), IDS[:9], 9)
        execution = backends_of(generator)[0].last_pass()
    assert not execution.captured and reason in execution.fallback
    assert warnings_in(caplog) == [f"checkpoint runs on cuda without graph capture: {execution.fallback}."]


def test_where_webgpu_refuses_to_capture_it_says_so_and_goes_on(
    software_webgpu, opened, checkpoints, model, tmp_path, monkeypatch, caplog
):
    def counted_by_range(graph, axis, most):  # which WebGPU does by way of the host
        count = graph.op("Range", graph.constant(0), graph.size(graph_io.MASK, axis), graph.constant(1))
        return graph.op("Cast", count, to=onnx.TensorProto.FLOAT)

    monkeypatch.setattr("foredraft.exporter.graph.kv_cache_ops.count_along_mask", counted_by_range)
    backend = opened(make_bundle(tmp_path / "out", checkpoints[0], backend="webgpu"), "webgpu")
    assert check_tree_passes(backend, model, np.random.default_rng(0), 5, 2, 1e-3, prompt=250) < 1e-3
    assert not backend.last_pass().captured and "graph capture" in backend.last_pass().fallback
    assert len(warnings_in(caplog)) == 1


def test_a_failure_that_is_not_of_capture_is_an_error(cuda, opened, gpu_bundles, caplog):
    backend = opened(gpu_bundles("cuda", "fp32"), "cuda")
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(ForedraftError, match=r"cannot run .* on cuda"):
            pool.submit(run_chain, backend, 0, [VOCABULARY]).result()
        assert pool.submit(run_chain, backend, 0, [5]).result().finite and backend.last_pass() == CAPTURED
    assert warnings_in(caplog) == []


def test_the_stand_in_finds_a_copy_between_host_and_device():
    def copies(*nodes):
        made = [onnx.helper.make_node(kind, inputs, [output]) for output, kind, *inputs in nodes]
        return host_copies(onnx.helper.make_graph(made, "graph", [], []))

    assert (
        copies(("shape", "Shape", "x"), ("doubled", "Add", "shape", "shape"), ("y", "Expand", "x", "doubled")) == set()
    )
    assert copies(("shape", "Shape", "x"), ("y", "Add", "x", "shape")) == {"shape"}
    assert copies(("y", "Expand", "x", "counts")) == {"counts"}
